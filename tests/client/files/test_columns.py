"""Which columns become the id, the object and the metadata, and how a later file is matched."""

import numpy as np
import pytest

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import read_objects


@pytest.mark.parametrize(
    ("content", "column"),
    [
        ("gene,x,y\na,1,2\nb,3,4\n", "gene"),
        ("a,1,2\nb,3,4\n", "column1"),
        (",x,y\n0,1,2\n1,3,4\n", "column1"),
        (",0,1\n0,1,2\n1,3,4\n", "column1"),
        ("Unnamed: 0,x,y\n0,1,2\n1,3,4\n", "Unnamed: 0"),
        ("x,y,Customer ID\n1,2,77\n3,4,12\n", "Customer ID"),
        ("userId,x,y\n77,1,2\n12,3,4\n", "userId"),
        ("patient,x,y\n" + "".join(f"{n},{2 * n - 1},{2 * n}\n" for n in range(1, 7)), "patient"),
    ],
)
def test_a_label_or_an_index_is_never_dropped_or_made_a_coordinate(saved, content, column):
    with pytest.raises(InvalidInput, match=f"'{column}'.*--id-column.*--metadata-columns.*--columns"):
        read_objects(saved(content), metric="l1")
    dataset = read_objects(saved(content), metric="l1", id_column=column)
    assert dataset.objects[:2].tolist() == [[1, 2], [3, 4]]
    assert len(dataset.ids) == len(dataset)


def test_chosen_columns_are_taken_as_they_are(saved):
    dataset = read_objects(saved("id,x,y,note\n7,1,2,hi\n"), metric="l1", columns=["id:y"])
    assert (dataset.objects.tolist(), dataset.ids) == ([[7, 1, 2]], None)
    assert "ignoring 'note'" in dataset.summary


def test_metadata_keeps_codes_as_text(saved):
    path = saved("x;zip;age;size;ok;note\n1;01234;30;1,5;TRUE;\n2;99999;;2;false;7 up\n")
    assert read_objects(path, metric="l1", metadata_columns=["zip:note"]).metadata == [
        {"zip": "01234", "age": 30, "size": 1.5, "ok": True},
        {"zip": "99999", "size": 2, "ok": False, "note": "7 up"},
    ]


@pytest.mark.parametrize(
    "content", ["air temp,mass\n1,2\n", " MASS ,note,Air_Temp\n2,hi,1\n", "1,2\n", 'v\n"[1, 2]"\n']
)
def test_a_query_file_is_matched_to_the_collection(saved, content):
    dataset = read_objects(saved(content), metric="l1", match_columns=["air temp", "mass"])
    assert (dataset.objects.tolist(), dataset.columns) == ([[1, 2]], ["air temp", "mass"])


@pytest.mark.parametrize(
    ("content", "message"),
    [("x,z\n1,2\n", "lacks the collection's 'y'"), ("a,b\n1,2\n", "'x', 'y'"), ("1,2,3\n", "by position")],
)
def test_a_query_file_that_does_not_match(saved, content, message):
    with pytest.raises(InvalidInput, match=message):
        read_objects(saved(content), metric="l1", match_columns=["x", "y"])


def test_columns_stand_in_for_the_collections(saved):
    dataset = read_objects(saved("a,b\n1,2\n"), metric="l1", columns=["b", "a"], match_columns=["x", "y"])
    assert dataset.objects.tolist() == [[2, 1]]


@pytest.mark.parametrize(
    ("content", "name"),
    [("01\nb\n", "i.txt"), ("id\n01\nb\n", "i.txt"), ("01\nb\n", "i.csv"), ("n,ID\n1,01\n2,b\n", "i.csv")],
)
def test_ids_and_metadata_from_other_files(saved, tmp_path, content, name):
    np.save(tmp_path / "v.npy", np.eye(2))
    files = {"ids_file": saved(content, name), "metadata_file": saved("site,n\na,1\nb,2\n", "m.csv")}
    dataset = read_objects(tmp_path / "v.npy", metric="l1", **files)
    assert dataset.ids == ["01", "b"]
    assert dataset.metadata == [{"site": "a", "n": 1}, {"site": "b", "n": 2}]
    chosen = read_objects(tmp_path / "v.npy", metric="l1", metadata_columns=["n"], **files)
    assert chosen.metadata == [{"n": 1}, {"n": 2}]


@pytest.mark.parametrize("flag", ["ids_file", "metadata_file"])
def test_another_length_is_an_error(saved, flag):
    with pytest.raises(InvalidInput, match=r"3 rows of .* for 2 objects"):
        read_objects(saved("1,2\n3,4\n"), metric="l1", **{flag: saved("name\na\nb\nc\n", "other.csv")})


def test_a_header_is_not_taken_for_a_missing_id(saved):
    bare = saved("YAL001C\nYAL002W\n", "bare.csv")
    assert read_objects(saved("1,2\n3,4\n"), metric="l1", ids_file=bare).ids == ["YAL001C", "YAL002W"]
    with pytest.raises(InvalidInput, match="first row is either a header"):
        read_objects(saved("1,2\n3,4\n"), metric="l1", ids_file=saved("gene\nYAL001C\n", "ids.csv"))
