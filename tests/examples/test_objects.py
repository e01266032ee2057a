"""The examples for the papers' other objects, on real data, each beside a plain scan."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from rapidfuzz import process
from rapidfuzz.distance import Levenshtein

from testkit.oracle import DATA, needs_data, real
from veilsearch.client.files import read_objects

pytestmark = needs_data


def run(example, *arguments):
    script = Path(__file__).parents[2] / "examples" / example
    return [
        line.split("\t")
        for line in subprocess.check_output([sys.executable, script, *arguments], text=True).splitlines()
    ]


@pytest.mark.slow
def test_time_series():
    series = real("temps")[1].ravel()
    windows = np.lib.stride_tricks.sliding_window_view(series[:-16], 16)[::8]
    distances = np.abs(windows - series[-16:]).sum(axis=1)
    hits = run("time_series.py", DATA / "temps/temps.csv.gz")
    assert [float(distance) for _, distance in hits] == pytest.approx(np.sort(distances)[:3])
    assert [distances[int(start) // 8] for start, _ in hits] == pytest.approx(np.sort(distances)[:3])


@pytest.mark.slow
def test_proteins():
    files = DATA / "strings/proteins.fasta.gz", DATA / "strings/proteins_queries.fasta.gz"
    database, queries = (read_objects(file, metric="edit") for file in files)
    table = process.cdist(queries.objects[:3], database.objects, scorer=Levenshtein.distance)
    nearest = [min(zip(row.tolist(), database.ids, strict=True)) for row in table]
    assert [(int(distance), id) for _, id, distance in run("proteins.py", *files)] == nearest


def test_molecules():
    [[line]] = run("molecules.py", DATA / "graphs/MUTAG")
    labels = [each["label"] for each in read_objects(DATA / "graphs/MUTAG", metric="graph").metadata[::5]]
    assert int(line.split()[0]) > max(map(labels.count, labels))  # better than always guessing the majority


def test_fingerprints():
    pytest.importorskip("rdkit")
    from rdkit import Chem, DataStructs
    from rdkit.Chem import rdFingerprintGenerator

    file, aspirin = DATA / "graphs/nci_first_5K.smi", "CC(=O)Oc1ccccc1C(=O)O"
    fingerprint = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=1024).GetFingerprint
    molecules = filter(None, (Chem.MolFromSmiles(line.split()[0]) for line in file.read_text().splitlines()))
    similarities = DataStructs.BulkTanimotoSimilarity(
        fingerprint(Chem.MolFromSmiles(aspirin)), list(map(fingerprint, molecules))
    )
    found = [float(similarity) for _, similarity, _ in run("fingerprints.py", file, aspirin)]
    assert found == pytest.approx(sorted(similarities, reverse=True)[:3], abs=1e-4)
