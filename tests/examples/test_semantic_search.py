import subprocess
import sys
from pathlib import Path

import pytest

for library in ("faiss", "huggingface_hub", "onnxruntime", "tokenizers"):
    pytest.importorskip(library)

EXAMPLE = Path(__file__).resolve().parents[2] / "examples" / "semantic_search.py"


def test_it_finds_a_passage_by_meaning_and_stores_no_plaintext(tmp_path, key):
    notes, vault = tmp_path / "notes", tmp_path / "vault"
    (notes / "home").mkdir(parents=True)
    (notes / "home" / "jobs.md").write_bytes(
        b"\xef\xbb\xbfThe tomatoes need water.\r\n\r\nA plumber services the\r\nboiler each October.\r\n"
    )
    (notes / "work.txt").write_text("Invoices are due within thirty days.\n\nThe train leaves at noon.")
    key.save(tmp_path / "owner.key")

    def run(*arguments):
        command = [sys.executable, EXAMPLE, vault, tmp_path / "owner.key", *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()

    question = "when does someone check the heating?"
    lines = run("--index", notes, "--ask", question)
    assert len(lines) == 3
    assert lines[0].endswith("home/jobs.md#2  A plumber services the boiler each October.")
    assert not any(b"boiler" in file.read_bytes() for file in vault.rglob("*") if file.is_file())

    (notes / "home" / "jobs.md").unlink()
    assert {line.split()[1] for line in run("--index", notes, "--ask", question)} == {
        "work.txt#1",
        "work.txt#2",
    }
