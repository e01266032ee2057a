import runpy
from pathlib import Path

import pytest


def test_the_example_finds_a_cropped_copy(photos, drawing, tmp_path, capsys):
    pytest.importorskip("torch", reason="run .ci/torch")
    pytest.importorskip("transformers", reason="run .ci/torch")
    drawing(4).crop((8, 6, 152, 114)).save(tmp_path / "query.png")
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples" / "own_extractor.py"))
    example["main"](photos, tmp_path / "query.png")
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 5
    assert lines[0].endswith("'a/4.jpg'")
