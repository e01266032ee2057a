"""The manual's code, for the tests that run it and check it."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)

STUDY, BENCHMARK = "veilsearch study ", "python benchmarks/"


def blocks(name, python=False):
    """A page's Python blocks, or else its shell blocks: the others that are not marked `text` or `nginx`."""
    found = FENCE.findall(PAGES[name].read_text())
    return [
        code
        for language, code in found
        if language not in ("text", "nginx") and (language == "python") == python
    ]


def spans(name):
    """The code in a page's prose."""
    prose = FENCE.sub("", PAGES[name].read_text())
    return [span.replace("\n", " ") for span in re.findall(r"`([^`]+)`", prose)]


def lines(name):
    return "".join(blocks(name)).splitlines()


def commands(start, prose=False):
    """The different commands in the whole manual that begin in this way."""
    every = (line for name in PAGES for line in lines(name) + (spans(name) if prose else []))
    return list(dict.fromkeys(line for line in every if line.startswith(start)))


def environment():
    """This install's programs come first, and no setting leads to a server of the developer's own."""
    kept = {
        name: value
        for name, value in os.environ.items()
        if name == "VEILSEARCH_STATE_DIR" or not name.startswith(("VEILSEARCH_", "AWS_", "PG"))
    }
    return kept | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}


def run(script, folder, **settings):
    """Return what it prints, having checked that every command succeeded."""
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=environment() | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def localised(block, replacements):
    """Put the test's own addresses in a block, and refuse one that would still reach any other."""
    for old, new in replacements.items():
        assert old in block
        block = block.replace(old, new)
    assert set(
        re.findall(r"(?:(?:grpcs?|https?|postgresql)://(?:\S*@)?|--host |--to )([^\s:/]+)", block)
    ) <= {"127.0.0.1"}
    assert not re.search(r"\b7[45]00\b", block)
    return block


@contextmanager
def serving(block, folder):
    """Run a block whose last command serves until SIGTERM, and writes a note when it has started."""
    *setup, last = block.splitlines()
    command = ["bash", "-ec", "\n".join([*setup, f"exec {last}"])]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, cwd=folder, env=environment(), **pipes) as process:
        try:
            notes = []
            for line in process.stderr:
                if line.startswith(("serving ", "forwarding ")):
                    break
                notes.append(line)
            else:
                raise AssertionError("".join(notes))
            yield process
        finally:
            process.terminate()
            process.printed, notes = process.communicate()
    assert process.returncode == 0, notes
