"""The checker passes a release that is written out here, and fails each way of spoiling it."""

import pytest

from veilsearch.anonymize.check import check_release
from veilsearch.client.errors import IntegrityError

BASKETS = [["b", "a", "HIV"], ["a"], ["hiv"], ["c"]]
SPELLINGS = {"hiv": "hiv", "HIV": "hiv"}
ROWS = "group,row,item\n1,1,a\n1,2,a\n1,2,b\n2,3,\n2,4,c\n"
GROUPS = "group,item,count,size\n1,hiv,1,2\n2,hiv,1,2\n"


def check(folder, rows=ROWS, groups=GROUPS, origins=(1, 0, 2, 3), p=2, withheld=()):
    (folder / "rows.csv").write_text(rows)
    (folder / "groups.csv").write_text(groups)
    return check_release(folder, BASKETS, SPELLINGS, origins, p, withheld)


def test_a_true_release_passes(tmp_path):
    assert check(tmp_path) == 2


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        ({"rows": ROWS.replace("1,2,a", "1,2,HIV\n1,2,a")}, "holds a sensitive item"),
        ({"rows": ROWS.replace("1,2,b\n", "")}, "not its basket's public items"),
        ({"rows": ROWS.replace("2,4,c\n", "")}, "lacks rows"),
        ({"rows": ROWS + "2,5,c\n"}, "not numbered"),
        ({"rows": ROWS.replace("1,2,b", "2,2,b")}, "not its basket's public items"),
        ({"rows": ROWS.partition("\n")[2]}, "lacks its header"),
        ({"origins": (1, 0, 2, 2)}, "published twice"),
        ({"groups": GROUPS.replace("1,hiv,1,2", "1,hiv,1,3")}, "true counts"),
        ({"groups": GROUPS.replace("2,hiv,1,2\n", "")}, "true counts"),
        ({"p": 3}, "fewer than 3 rows"),
        (
            {
                "rows": "group,row,item\n1,1,a\n1,1,b\n1,2,\n2,3,a\n2,4,c\n",
                "groups": "group,item,count,size\n1,hiv,2,2\n",
                "origins": (0, 2, 1, 3),
            },
            "degree is 1.00",
        ),
    ],
)
def test_a_spoiled_release_fails(change, fault, tmp_path):
    with pytest.raises(IntegrityError, match=fault):
        check(tmp_path, **change)


def test_a_withheld_item_must_be_in_neither_file(tmp_path):
    with pytest.raises(IntegrityError, match="a withheld one"):
        check(tmp_path, withheld={"c"})
    assert check(tmp_path, rows=ROWS.replace("2,4,c", "2,4,"), withheld={"c"}) == 2
