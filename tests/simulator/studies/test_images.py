"""The image study: its data, its settings, and its guesses on cases worked out on paper."""

import numpy as np
import pytest

from testkit.samples import write_pictures
from veilsearch.client import InvalidInput
from veilsearch.simulator.studies.images import ImageSettings
from veilsearch.simulator.studies.images_corpus import Corpus
from veilsearch.simulator.studies.images_guesses import CuriousServer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_pictures(root := tmp_path_factory.mktemp("pictures"))
    return root


def bits(*rows):
    return np.array([[digit == "1" for digit in row] for row in rows])


def test_collages_are_repeatable_distinct_and_of_their_category(folder):
    corpus = Corpus(folder, seed=1)
    hashes = corpus.features("hash", 120)
    assert (hashes[:60] == Corpus(folder, seed=1).features("hash", 60)).all()
    assert (hashes[:60] != Corpus(folder, seed=2).features("hash", 60)).any()
    assert len(np.unique(hashes, axis=0)) == 120
    brightest = [np.asarray(corpus.image(number)).mean(axis=(0, 1)).argmax() for number in range(120)]
    assert (2 - corpus.categories(120) == brightest).all()  # blue, green, red


def test_the_three_guesses():
    hashes = bits("000000", "000111", "001000", "001111", "111110")
    masks, query = bits("110000", "000110"), bits("001001")[0]
    # The first four match the first piece, and records 0 and 2 the second as well.
    outcome = CuriousServer(hashes, np.arange(5), np.array([0, 1, 1, 1, 0])).watch(query, masks, 0, 2)
    assert outcome == (4, True, [1 / 4, 1 / 2, 1 / 2], [1, 1, 1 / 2])
    duplicated = CuriousServer(hashes, np.array([0, 1, 2, 2, 4]), np.zeros(5, int))
    assert duplicated.watch(query, masks, 0, 2).image == [1, 1, 1 / 2]
    assert duplicated.watch(query, masks, 0, 4)[1:3] == (False, [0, 0, 0])
    assert duplicated.watch(bits("100100")[0], masks, 0, 2) == (0, False, [0, 0, 0], [0, 0, 0])


@pytest.mark.parametrize(
    ("change", "message"),
    [({"parts": ["speed"]}, "parts are"), ({"sizes": [5]}, "at least 40"), ({"points": [300]}, "1 to 256")],
)
def test_bad_settings_are_refused(change, message):
    good = {
        "parts": ["growth"],
        "sizes": [50],
        "points": [4],
        "links": {},
        "queries": 1,
        "seed": 0,
        "repeats": 1,
    }
    with pytest.raises(InvalidInput, match=message):
        ImageSettings(**good | change)


def test_too_few_pictures_are_refused(folder):
    with pytest.raises(InvalidInput, match="holds 15 images"):
        Corpus(folder / "red", seed=0)
