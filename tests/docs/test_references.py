"""The commands, flags and files that the manual mentions exist, and its links lead somewhere."""

import re
import shlex

import pytest
import typer

from testkit.manual import FENCE, PAGES, ROOT, blocks, spans
from veilsearch.cli.main import app


def parse(words):
    """Raise unless the command and its flags exist. Values may be placeholders, so they go unchecked."""
    command = typer.main.get_command(app)
    while words and hasattr(command, "commands"):
        command = command.commands[words.pop(0)]
    command.make_parser(typer.Context(command)).parse_args(words)


@pytest.mark.parametrize("line", ["find x", "study speed", "query points --nearest 3", "query points -k"])
def test_parsing_can_fail(line):
    with pytest.raises(Exception, match=r"find|speed|--nearest|-k"):
        parse(line.split())


@pytest.mark.parametrize("name", [name for name in PAGES if name != "format.md"])
def test_commands_and_scripts_exist(name):
    """In blocks and in prose. format.md is left out because its `veilsearch ...` spans are stored bytes."""
    code = "\n".join(blocks(name) + spans(name))
    for line in re.findall(r"(?:^|bin/)veilsearch ([a-z][^\n\\]*)$", code, re.MULTILINE):
        parse(shlex.split(line, comments=True))
    paths = re.findall(r"(?<![\w/])(?:benchmarks|examples|tests|\.ci)/[\w./-]+", code)
    assert [path for path in paths if not (ROOT / path).exists()] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES.values(), ids=PAGES)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors(target)
