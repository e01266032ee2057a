"""Releases are read back here with the csv module alone, and compared with their input."""

import csv
import gzip
import random
from collections import Counter, defaultdict

import numpy as np
import pytest

from testkit.oracle import DATA
from veilsearch.anonymize import METHODS, anonymize, read_transactions, release
from veilsearch.client.errors import AlreadyExists, IntegrityError, InvalidInput


def lines(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def assert_true_release(folder, baskets, sensitive, p):
    rows, members = defaultdict(list), defaultdict(set)
    for line in lines(folder / "rows.csv"):
        rows[line["row"]] += filter(None, [line["item"]])
        members[line["group"]].add(line["row"])
    assert sum(map(len, members.values())) == len(baskets)
    assert sorted(rows.values()) == sorted(sorted(set(basket) - set(sensitive)) for basket in baskets)
    totals = Counter()
    for line in lines(folder / "groups.csv"):
        assert int(line["size"]) == len(members[line["group"]]) >= p * int(line["count"])
        totals[line["item"]] += int(line["count"])
    assert totals == {item: sum(item in basket for basket in baskets) for item in sensitive}


def tight_case(seed):
    """Each sensitive item is about as common as p allows, and keeps to rows that look alike."""
    rng = random.Random(seed)
    p = rng.randint(2, 6)
    size = rng.randint(p, 12 * p)
    baskets = sorted(rng.sample("abcdefg", rng.randint(0, seed % 5)) for _ in range(size))
    sensitive = [f"s{number}" for number in range(rng.randint(1, 7))]
    for item in sensitive:
        count = max(1, size // p - rng.choice([0, 0, 0, 1]))
        for row in rng.sample(range(rng.choice([count, size, size])), count):
            baskets[row].append(item)
    return baskets, sensitive, p


def shop(size=200):
    return [[f"q{row % 7}", f"r{row // 10}", *["hiv"] * (row % 20 == 0)] for row in range(size)]


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_tight_inputs_reach_the_degree(method, tmp_path):
    for seed in range(60):
        baskets, sensitive, p = tight_case(seed)
        report = anonymize(
            baskets, sensitive, tmp_path / str(seed), p=p, method=method, max_guess=1, seed=seed
        )
        assert report.degree >= p
        assert_true_release(tmp_path / str(seed), baskets, sensitive, p)


def test_a_row_with_no_public_item_appears(tmp_path):
    anonymize([["hiv"], ["milk"]], ["hiv"], tmp_path, p=2)
    assert sorted(line["item"] for line in lines(tmp_path / "rows.csv")) == ["", "milk"]


def test_an_infeasible_p_names_the_item_and_the_largest_p(tmp_path):
    with pytest.raises(InvalidInput, match=r"'hiv' is in 10 of 200 rows, so the largest feasible p is 20"):
        anonymize(shop(), ["hiv", "r3"], tmp_path / "out", p=21)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("sensitive", "options", "message"),
    [
        (["hiv", "hivv"], {}, "'hivv' is in no row; did you mean 'hiv'"),
        ([], {}, "no sensitive item"),
        ("hiv", {}, "as a list"),
        (["hiv"], {"p": 1}, "hides nothing"),
        ([17], {}, "must be strings"),
        (None, {}, "as a list"),
        (["hiv"], {"p": 2.5}, "whole number"),
        (["hiv"], {"max_guess": 60}, "a rate from"),
        (["hiv"], {"max_guess": float("nan")}, "a rate from"),
        (["hiv"], {"keep": ["nmae"]}, "--keep names 'nmae'"),
        (["hiv"], {"method": "best"}, "choose from length-blocks"),
    ],
)
def test_bad_arguments_are_refused(sensitive, options, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        anonymize(shop(), sensitive, tmp_path, **options)


@pytest.mark.parametrize(
    "baskets", [None, "hiv", ["tea hiv"], [["hiv"], None], [["hiv", float("nan")]], np.eye(4), np.array(1)]
)
def test_bad_baskets_are_refused(baskets, tmp_path):
    with pytest.raises(InvalidInput, match="basket"):
        anonymize(baskets, ["hiv"], tmp_path)


def test_arrays_and_generators_are_baskets(tmp_path):
    anonymize(map(np.array, shop()), np.array(["hiv"]), tmp_path, p=np.int64(10), seed=np.int64(0))
    assert_true_release(tmp_path, shop(), ["hiv"], 10)


def test_a_folder_that_holds_a_report_is_refused(tmp_path):
    (tmp_path / "report.txt").touch()
    with pytest.raises(AlreadyExists, match="would be published"):
        anonymize(shop(), ["hiv"], tmp_path)


def test_every_spelling_is_hidden_and_counted_as_one_item(tmp_path):
    spellings = ["HIV test", " hiv  test", "Hiv\xa0Test", "\ufeffhiv test", '"hiv test"', "ＨＩＶ test."]
    baskets = [["tea", spelling] for spelling in spellings] + [["tea"]] * 6
    anonymize(baskets, ["HIV test"], tmp_path, p=2)
    assert_true_release(tmp_path, [["tea", "HIV test"]] * 6 + [["tea"]] * 6, ["HIV test"], 2)


@pytest.mark.parametrize(
    "item", ["q1;hiv", "q1 | HIV", "5 17 9", "<b>hiv</b>&nbsp;", "**hiv**", "\x1b[32mhiv\x1b[0m", "H-I-V"]
)
def test_a_sensitive_item_inside_another_is_refused(item, tmp_path):
    with pytest.raises(InvalidInput, match="would be public, but it seems to hold"):
        anonymize([*shop(), ["17"], [item]], ["hiv", "17"], tmp_path)


def test_lines_that_were_not_split_at_spaces_are_refused(tmp_path):
    with pytest.raises(InvalidInput, match="seems to hold 'hiv'"):
        anonymize([["hiv"], *([" ".join(basket)] for basket in shop())], ["hiv"], tmp_path)


def test_a_name_may_contain_a_sensitive_word(tmp_path):
    baskets = [*shop(), ["butter"], ["butter milk"]]
    anonymize(baskets, ["butter"], tmp_path)
    assert_true_release(tmp_path, baskets, ["butter"], 10)


def test_formulas_are_written_as_text(tmp_path):
    anonymize([["=1+1", "@secret"], ["'=1+1"]], ["@secret"], tmp_path, p=2)
    assert sorted(line["item"] for line in lines(tmp_path / "rows.csv")) == ["''=1+1", "'=1+1"]
    assert lines(tmp_path / "groups.csv")[0]["item"] == "'@secret"


def test_only_a_seed_repeats_a_release(tmp_path):
    for name, seed in enumerate([1, 1, None, None]):
        anonymize(shop(), ["hiv"], tmp_path / str(name), seed=seed)
    texts = [(tmp_path / str(name) / "rows.csv").read_text() for name in range(4)]
    assert texts[0] == texts[1]
    assert len(set(texts)) == 3


@pytest.mark.parametrize("method", ["length-blocks", "gray-cahd", "lsh"])
def test_places_in_the_files_tell_nothing(method, tmp_path):
    # A row's public item names it. The sensitive rows come early, both in the input and in sort order.
    baskets = [[f"{row:04}", *["hiv"] * (row < 1000 and row % 5 == 0)] for row in range(2000)]
    anonymize(baskets, ["hiv"], tmp_path, p=5, method=method, seed=0)
    groups = defaultdict(list)
    for line in lines(tmp_path / "rows.csv"):
        groups[int(line["group"])].append("hiv" in baskets[int(line["item"])])
    places = Counter(rows.index(True) for rows in groups.values() if len(rows) == 5 and any(rows))
    assert max(places.values()) < 0.35 * places.total()
    numbers = [number / len(groups) for number, rows in groups.items() if any(rows)]
    assert 0.4 < sum(numbers) / len(numbers) < 0.6


def test_an_earlier_release_is_not_overwritten(tmp_path):
    anonymize(shop(), ["hiv"], tmp_path)
    before = (tmp_path / "rows.csv").read_bytes()
    with pytest.raises(AlreadyExists):
        anonymize(shop(), ["hiv"], tmp_path)
    assert (tmp_path / "rows.csv").read_bytes() == before


def test_a_release_that_fails_its_check_is_not_kept(tmp_path, monkeypatch):
    count_lines = release._count_lines
    monkeypatch.setattr(release, "_count_lines", lambda *args: list(count_lines(*args))[1:])
    with pytest.raises(IntegrityError):
        anonymize(shop(), ["hiv"], tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the real data sets")
@pytest.mark.parametrize("name", ["bms1.dat", "bms2.dat.gz", "retail.dat.gz", "groceries.csv"])
def test_real_baskets(name, tmp_path):
    path = DATA / "transactions" / name
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt") as file:
        baskets = [list(map(str.strip, line.split("," if path.suffix == ".csv" else None))) for line in file]
    counts = Counter(item for basket in baskets for item in basket)
    hardest = [item for item, count in counts.most_common() if count * 10 <= len(baskets)][:10]
    anonymize(read_transactions(path).baskets, hardest, tmp_path, seed=0)
    assert_true_release(tmp_path, baskets, hardest, 10)


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the real data sets")
def test_adult(tmp_path):
    reading = read_transactions(DATA / "adult" / "adult.csv.gz", sensitive_columns=["occupation"])
    report = anonymize(reading.baskets, reading.sensitive, tmp_path, p=5, seed=0)
    assert 0.3 < report.guesser.overall < report.guesser.surest_tenth <= 0.6
    assert (len(reading.baskets), len(reading.sensitive)) == (32_561, 15)
    assert_true_release(tmp_path, reading.baskets, reading.sensitive, 5)
