"""Releases that reach their degree and would still expose people: by absence, by inference or by name."""

import csv
import random

import numpy as np
import pytest

from testkit.oracle import DATA
from veilsearch.anonymize import DEFAULT_METHOD, METHODS, anonymize, read_transactions
from veilsearch.anonymize.exposure import measure_exposure
from veilsearch.anonymize.transactions import Transactions
from veilsearch.client.errors import InvalidInput


def published(folder):
    with (folder / "rows.csv").open(encoding="utf-8", newline="") as file:
        return {line["item"] for line in csv.DictReader(file)}


def patients(size, *, agreement, kinds=6):
    """Each has one illness, and with the chance `agreement` is on that illness's ward."""
    rng = random.Random(0)
    illnesses = [rng.randrange(kinds) for _ in range(size)]
    wards = [ill if rng.random() < agreement else rng.randrange(kinds) for ill in illnesses]
    baskets = [
        [f"illness={ill}", f"ward={ward}", f"age={rng.randrange(30)}", f"sex={rng.randrange(2)}"]
        for ill, ward in zip(illnesses, wards, strict=True)
    ]
    return baskets, [f"illness={kind}" for kind in range(kinds)]


def shoppers(size, sensitive_share, tell_share):
    """Some of those with the sensitive item also buy one that few others do."""
    rng = random.Random(0)
    baskets = [[f"item {number}" for number in rng.sample(range(40), 3)] for _ in range(size)]
    for basket in baskets:
        is_ill = rng.random() < sensitive_share
        if rng.random() < (tell_share if is_ill else 0.002):
            basket[0] = "syringes"
        basket += ["insulin"] * is_ill
    return baskets


@pytest.mark.parametrize(
    ("yes", "others"),
    [
        ("income=>50K", ["income=<=50K"]),
        ("hiv=yes", ["hiv=no", "HIV=untested"]),
        ("bmi>=30=yes", ["bmi>=30=no"]),
    ],
)
def test_nothing_shows_that_a_row_lacks_a_columns_sensitive_value(yes, others, tmp_path):
    baskets = [[f"bmi>=18={row % 7}", others[row % len(others)] if row % 5 else yes] for row in range(100)]
    report = anonymize(baskets, [yes], tmp_path, p=4, seed=0)
    assert published(tmp_path) == {f"bmi>=18={value}" for value in range(7)}
    assert set(report.withheld_columns) == {item.rpartition("=")[0].removesuffix("=<") for item in others}


def test_a_row_with_two_values_does_not_unhide_a_column(tmp_path):
    baskets = [[f"age={row % 7}", "hiv=no" if row % 5 else "hiv=yes"] for row in range(100)]
    baskets[0].append("hiv=no")
    anonymize(baskets, ["hiv=yes"], tmp_path, p=4, seed=0)
    assert "hiv=no" not in published(tmp_path)


def test_tags_are_not_a_column(tmp_path):
    baskets = [[f"tag=a{row % 3}", f"tag=b{row % 7}", *["tag=hiv"] * (row % 10 == 0)] for row in range(100)]
    anonymize(baskets, ["tag=hiv"], tmp_path, p=4, seed=0)
    assert len(published(tmp_path)) == 10


@pytest.mark.parametrize("marks", [("on treatment", "tea"), ("tea", "tested negative")])
def test_an_item_that_repeats_or_negates_a_sensitive_one_is_refused(marks, tmp_path):
    # p is so tight that the rows form one group, from which the guesser can learn nothing.
    baskets = [["tea", marks[0], "hiv"]] * 10 + [["tea", marks[1]]] * 10
    [mark] = set(marks) - {"tea"}
    with pytest.raises(InvalidInput, match=f"given away by '{mark}'"):
        anonymize(baskets, ["hiv"], tmp_path, p=2, seed=0)


@pytest.mark.parametrize("method", [DEFAULT_METHOD, "gray-cahd", "random"])
def test_a_column_that_predicts_the_sensitive_one_is_named(method, tmp_path):
    baskets, sensitive = patients(3000, agreement=0.9)
    with pytest.raises(InvalidInput, match=r"guesses at 'illness' .* bound is 0.67\. .* by 'ward'\. "):
        anonymize(baskets, sensitive, tmp_path / "out", p=3, method=method, seed=0)
    assert not (tmp_path / "out").exists()
    report = anonymize(baskets, sensitive, tmp_path / "out", p=3, method=method, max_guess=1, seed=0)
    assert report.guesser.overall == pytest.approx(0.9 + 0.1 / 6, abs=0.05)


def test_the_guesser_is_no_better_than_chance_where_there_is_nothing_to_learn(tmp_path):
    report = anonymize(*patients(3000, agreement=0), tmp_path, p=3, seed=0)
    assert (report.guesser.guesses, report.merged) == (3000, 1)
    assert report.guesser.overall <= 1 / 3 + 0.02


def test_a_few_who_are_sure_to_be_found_are_enough_to_refuse(tmp_path):
    baskets = shoppers(1900, 0.04, 0.3)
    rates = anonymize(baskets, ["insulin"], tmp_path / "a", method="random", max_guess=1, seed=0).guesser
    assert rates.overall < 0.55 < rates.surest_tenth
    with pytest.raises(InvalidInput, match="given away by 'syringes'"):
        anonymize(baskets, ["insulin"], tmp_path / "b", method="random", seed=0)


def test_a_safe_column_does_not_mask_an_exposed_one(tmp_path):
    baskets, sensitive = patients(3000, agreement=0)
    for row, basket in enumerate(baskets):
        basket += ["hiv=yes"] * (row % 100 == 0) + ["drug=art"] * (row % 100 == 0 or row == 1)
    with pytest.raises(InvalidInput, match=r"at 'hiv' .* by 'drug'"):
        anonymize(baskets, [*sensitive, "hiv=yes"], tmp_path, p=3, seed=0)


def test_groups_are_merged_until_the_guesser_is_within_the_bound(tmp_path):
    baskets, sensitive = patients(6000, agreement=0.4)
    options = {"p": 3, "method": "random", "seed": 0}
    unmerged = anonymize(baskets, sensitive, tmp_path / "a", max_guess=1, **options)
    merged = anonymize(baskets, sensitive, tmp_path / "b", **options)
    assert merged.guesser.surest_tenth <= 2 / 3 < unmerged.guesser.surest_tenth
    assert merged.groups == -(-unmerged.groups // merged.merged) < unmerged.groups


def test_one_lucky_guess_is_not_a_refusal(tmp_path):
    baskets = [["tea", "hiv"], ["tea"]]
    reports = [anonymize(baskets, ["hiv"], tmp_path / str(seed), p=2, seed=seed) for seed in range(8)]
    assert {(report.guesser.overall, "luck" in str(report)) for report in reports} == {(0, False), (1, True)}


def test_a_column_of_many_values_is_guessed_in_parts():
    data = Transactions.from_baskets(*patients(4000, agreement=1, kinds=40))
    groups, _ = METHODS["random"].group(data, 5, np.random.default_rng(0))
    rates = measure_exposure(data, groups, np.random.default_rng(0)).rates
    assert rates.guesses == 4000
    assert rates.overall > 0.99


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *((name, "{}".format) for name in ("name", "LastName", "E-Mail", "patient", "userId", "Phone 2")),
        ("contact", "Write to p{}@example.org".format),
        ("contact", "+44 20 7946 00{:02}".format),
        ("origin", "192.0.2.{}".format),
        ("ref", "900-00-00{:02}".format),
        ("ref", "{:08x}-0000-4000-8000-000000000000".format),
        ("ref", "P{:05}".format),
        ("who", lambda person: f"Émile {chr(65 + person)}ton"),
    ],
)
def test_identifiers_are_refused_though_people_have_many_rows(column, value, tmp_path):
    baskets = [[f"{column}={value(row % 23)}", *["hiv"] * (row % 20 == 0)] for row in range(460)]
    with pytest.raises(InvalidInput, match=f"'{column}' .* --drop, .* --keep"):
        anonymize(baskets, ["hiv"], tmp_path)
    anonymize(baskets, ["hiv"], tmp_path, keep=[column], seed=0)
    assert len(published(tmp_path)) == 23


@pytest.mark.parametrize(
    ("item", "sign"),
    [
        (lambda row: f"who=x{row // 3}", "few rows for each value"),
        (lambda row: f"who={row}", "differs in every row"),
        (lambda row: "tea" if row else "ann@example.org", "'item' holds e-mail addresses"),
    ],
)
def test_values_alone_can_show_an_identifier(item, sign, tmp_path):
    with pytest.raises(InvalidInput, match=sign):
        anonymize([[item(row), *["hiv"] * (row % 20 == 0)] for row in range(100)], ["hiv"], tmp_path)


def test_measurements_and_categories_are_not_identifiers(tmp_path):
    baskets = [
        [f"weight={50 + row / 10}", f"paid={row % 40}", f"city=New Town{'s' * (row % 3)}", f"hotel={row % 2}"]
        + ["hiv"] * (row % 19 == 0)
        for row in range(100)
    ]
    assert anonymize(baskets, ["hiv"], tmp_path, seed=0).public_items == 145


@pytest.mark.slow
@pytest.mark.skipif(not DATA.exists(), reason="needs the real data sets")
def test_adults_education_is_given_away_by_its_number(tmp_path):
    reading = read_transactions(DATA / "adult" / "adult.csv.gz", sensitive_columns=["education"])
    with pytest.raises(InvalidInput, match=r"right in (0\.9\d|1\.00) .* by 'education-num'\. "):
        anonymize(reading.baskets, reading.sensitive, tmp_path, p=3, seed=0)
