"""Vectors, strings, sets and categories, from the formats that hold them."""

import io

import numpy as np
import pytest

from testkit.oracle import DATA
from veilsearch.client.errors import InvalidInput
from veilsearch.client.files import read_baskets, read_objects

VECTORS = np.arange(6, dtype=np.float32).reshape(2, 3) / 3
BASKETS = [["milk", "rye bread"], ["tea"], ["milk", "tea", "jam"], ["jam"]]


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def fvecs(rows):
    return b"".join(np.int32(len(row)).tobytes() + row.tobytes() for row in rows)


@pytest.mark.parametrize("gz", ["", ".gz"])
@pytest.mark.parametrize(("suffix", "encode"), [(".npy", npy), (".fvecs", fvecs)])
def test_arrays_keep_their_type(saved, suffix, encode, gz):
    objects = read_objects(saved(encode(VECTORS), f"v{suffix}{gz}"), metric="l2").objects
    assert objects.dtype == np.float32
    assert np.array_equal(objects, VECTORS)
    assert isinstance(objects, np.memmap) == (not gz)


@pytest.mark.parametrize(
    ("content", "name"),
    [
        (npy(np.array([{}], object)), "pickle.npy"),
        (npy(np.array([{}], object)), "pickle.npy.gz"),
        (npy(np.zeros((2, 2, 2))), "cube.npy"),
        (npy(VECTORS)[:-4], "cut.npy"),
        (b"", "empty.npy"),
        (fvecs(VECTORS)[:-4], "cut.fvecs"),
        (fvecs([VECTORS[0], VECTORS[0, :1], VECTORS[0, :1]]), "ragged.fvecs"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_refused(saved, content, name):
    with pytest.raises(InvalidInput, match=name):
        read_objects(saved(content, name), metric="l2")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("\ufeffcafé \r\n\r\nyes, 001\r\n", "w.txt"),
        ('word\ncafé\n"yes, 001"\n', "w.csv"),
        ("id\tterm\n1\tcafé\n2\tyes, 001\n", "w.txt"),
        ('id,term\n1,café\n2,"yes, 001"\n', "w.txt"),
        ("\ufeffcafé\n\ufeffyes, 001\n", "joined.txt"),
        ('"café"\n"yes, 001"\n', "w.jsonl"),
    ],
)
def test_strings(saved, content, name):
    assert read_objects(saved(content, name), metric="edit").objects == ["café", "yes, 001"]


def test_a_first_word_is_not_lost_as_a_header(saved):
    with pytest.raises(InvalidInput, match="line 1: this row may be a header or a record"):
        read_objects(saved("apple\npear\n"), metric="edit")
    assert read_objects(saved("apple\npear\n"), metric="edit", header=False).objects == ["apple", "pear"]
    assert read_objects(saved("fruit\npear\n", "w.txt"), metric="edit", header=True).objects == ["pear"]


def test_fastq_is_not_a_word_list(saved):
    with pytest.raises(InvalidInput, match="FASTQ"):
        read_objects(saved("@r1\nACGT\n+\nIIII\n", "reads.fq"), metric="edit")


def test_fasta(saved):
    dataset = read_objects(saved(">p1 first one\nMKV\nlaa\n\n>p2\nGG\n", "p.fa.gz"), metric="edit")
    assert (dataset.objects, dataset.ids) == (["MKVLAA", "GG"], ["p1", "p2"])
    assert dataset.metadata == [{"description": "first one"}, {}]
    with pytest.raises(InvalidInput, match="line 2: character 4"):
        read_objects(saved(">p1\nMKV>p2\nGG\n", "joined.fa"), metric="edit")


@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("milk,rye bread\ntea\nmilk,tea,jam,tea\njam\n", "b.csv"),
        ("milk; rye bread;\ntea;;\n;;\nmilk;tea;jam\njam;;\n", "b.csv"),
        ("milk|rye bread\ntea\nmilk|tea|jam\njam\n", "b.txt"),
        ("# Exported today\nmilk\trye bread\ntea\nmilk\ttea\tjam\njam\n", "b.txt"),
        ("Item 1,Item 2,Item 3\nmilk,rye bread,\ntea,,\nmilk,tea,jam\njam,,\n", "b.csv"),
        ("".join(f'{{"items": {basket}}}\n' for basket in BASKETS).replace("'", '"'), "b.jsonl"),
    ],
)
def test_baskets(saved, content, name):
    assert read_baskets(saved(content, name)) == BASKETS
    assert read_objects(saved(content, name), metric="jaccard").objects == list(map(set, BASKETS))


@pytest.mark.parametrize(("mark", "name"), [(",", "b.csv"), ("\t", "b.txt"), (" ", "b.dat")])
@pytest.mark.parametrize("repeats", [1, 2000])
def test_items_may_hold_bars(saved, mark, name, repeats):
    baskets = [["sp|P1|A", "sp|P2|B"], ["sp|P1|A"], ["sp|P1|A", "tr|Q3", "sp|P2|B"]] * repeats
    path = saved("".join(mark.join(basket) + "\n" for basket in baskets), name)
    assert read_objects(path, metric="jaccard").objects == list(map(set, baskets))


def test_items_between_bars_may_hold_commas(saved):
    path = saved("milk|tea, green|jam\nmilk|jam\njam|milk\n", "b.txt")
    assert read_baskets(path)[0] == ["milk", "tea, green", "jam"]


def test_fimi_and_long_tables(saved):
    assert read_baskets(saved("1 2 \n3\n", "b.dat.gz")) == [["1", "2"], ["3"]]
    long = saved("Order,Item,n\n1,milk,2\n2,tea,1\n1,jam,1\n1,milk,1\n")
    assert read_baskets(long, pairs=("order", "item")) == [["milk", "jam"], ["tea"]]


def test_sets_from_a_column_of_lists(saved):
    path = saved("""items\n"['milk', 'tea']"\n"[""jam""]"\n""")
    assert read_objects(path, metric="jaccard").objects == [{"milk", "tea"}, {"jam"}]
    with pytest.raises(InvalidInput, match="does not hold lists"):
        read_objects(saved('id,items\n1,"milk,tea"\n'), metric="jaccard")


@pytest.mark.parametrize("metric", ["jaccard", "hamming"])
@pytest.mark.parametrize("row", ["0,1,1,0", "x,y,x,y"])
def test_a_label_is_not_made_a_category(saved, metric, row):
    path = saved("name,a,b,c,d\n" + "".join(f"n{n},{row}\n" for n in range(20)))
    with pytest.raises(InvalidInput, match=r"'name' look more like labels.*--id-column"):
        read_objects(path, metric=metric)


@pytest.mark.parametrize(
    ("title", "body", "name"),
    [
        ("Sales in May\n\n", "milk,tea\ntea\n", "b.csv"),
        ("Sales in May\n", "milk,tea\ntea\n" * 3, "b.csv"),
        ("Sales, May,\n", "milk,tea\ntea\n" * 3, "b.csv"),
        ("Shop 1\n", "1 2 3\n4 5\n", "b.dat"),
    ],
)
def test_a_title_is_not_made_a_basket(saved, title, body, name):
    clean = read_baskets(saved(body, name))
    path = saved(title + body, name)
    with pytest.raises(InvalidInput, match="line 1: this may be a basket or a title"):
        read_baskets(path)
    assert read_baskets(path, header=True) == clean
    assert read_baskets(path, header=False)[1:] == clean


def test_a_lone_header_is_not_made_a_basket(saved):
    path, basket = saved("cap,ring,odor\n"), {"cap", "ring", "odor"}
    with pytest.raises(InvalidInput, match="a header or a basket"):
        read_objects(path, metric="jaccard")
    assert len(read_objects(path, metric="jaccard", header=True)) == 0
    assert read_objects(path, metric="jaccard", header=False).objects == [basket]
    assert read_objects(path, metric="jaccard", kind="set").objects == [basket]
    assert read_objects(saved("cap,ring,odor\n", "b.basket"), metric="jaccard").objects == [basket]
    assert read_objects(saved("3,7\n"), metric="jaccard").objects == [{"3", "7"}]


def test_a_first_basket_may_be_like_no_other_if_most_are(saved):
    assert len(read_baskets(saved("".join(f"a{n},b{n}\n" for n in range(9))))) == 9


def test_columns_of_items_beside_another_are_baskets(saved):
    path = saved("Item(s),Item 1,Item 2\n2,milk,tea\n1,tea,\n")
    with pytest.raises(InvalidInput, match=r"beside the items there is 'Item\(s\)'"):
        read_objects(path, metric="jaccard")
    dataset = read_objects(path, metric="jaccard", columns=["Item 1:Item 2"])
    assert (dataset.objects, dataset.columns) == ([{"milk", "tea"}, {"tea"}], None)


@pytest.mark.parametrize("metric", ["jaccard", "hamming"])
@pytest.mark.parametrize("title", ["", "Mushrooms\n\n"])
def test_categories(saved, metric, title):
    dataset = read_objects(saved(title + "cap,ring,odor\nx,1,?\nb,2,n\n"), metric=metric)
    assert (dataset.objects, dataset.columns) == ([["x", "1", "?"], ["b", "2", "n"]], ["cap", "ring", "odor"])


def test_what_the_collection_holds_settles_a_short_file(saved):
    path = saved("milk,tea\nmilk,jam\nmilk,tea\n")
    with pytest.raises(InvalidInput, match="baskets or categories"):
        read_objects(path, metric="jaccard")
    assert read_objects(path, metric="jaccard", kind="set").objects[1] == {"milk", "jam"}
    assert read_objects(path, metric="jaccard", match_columns=["a", "b"]).objects[1] == ["milk", "jam"]
    assert read_objects(saved("a,b\n0,1\n"), metric="jaccard", kind="categories").objects == [["0", "1"]]


@pytest.mark.parametrize("kind", [None, "vector"])
@pytest.mark.parametrize(
    ("content", "name"),
    [
        ("a,b,c,d,e,f,g,h\n0,1,1,0,0,0,0,0\nTrue,False,False,False,False,False,False,True\n", "f.csv"),
        ("0 1 1 0 0 0 0 0\n1 0 0 0 0 0 0 1\n", "f.txt"),
        ("0E+00,1.00,1,0,0,0,0,0\n1E+00,0.00,0,0,0,0,0,1\n", "f.csv"),
        ("01100000\n10000001\n", "f.txt"),
        ("id,fp\na,01100000\nb,10000001\n", "f.csv"),
        ("[0,1,1,0,0,0,0,0]\n[1,0,0,0,0,0,0,1]\n", "f.jsonl"),
    ],
)
def test_fingerprints(saved, content, name, kind):
    objects = read_objects(saved(content, name), metric="jaccard", kind=kind).objects
    assert objects.tolist() == [[0, 1, 1, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0, 0, 1]]


def test_objects_that_the_metric_cannot_take(saved):
    with pytest.raises(InvalidInput, match="0 and 1 only"):
        read_objects(saved(npy(VECTORS), "v.npy"), metric="jaccard")
    with pytest.raises(InvalidInput, match="edit needs"):
        read_objects(saved(npy(VECTORS), "v.npy"), metric="edit")
    with pytest.raises(InvalidInput, match=r"record 2: .* equal lengths"):
        read_objects(saved("0110\n011\n", "w.txt"), metric="hamming")


@pytest.mark.skipif(not DATA.exists(), reason="needs the real data sets")
@pytest.mark.parametrize(
    ("file", "metric", "kind", "rows"),
    [
        ("yeast/yeast.csv", "l1", "vector", 2_884),
        ("temps/temps.csv.gz", "l1", "vector", 86_984),
        ("mush/mush.csv", "jaccard", "categories", 8_124),
        ("transactions/groceries.csv", "jaccard", "set", 9_835),
        ("transactions/bms1.dat", "jaccard", "set", 59_601),
        ("strings/proteins.fasta.gz", "edit", "text", 20_000),
        ("strings/words.txt", "edit", "text", 104_334),
    ],
)
def test_real_data_has_its_published_size(file, metric, kind, rows):
    dataset = read_objects(DATA / file, metric=metric)
    assert (dataset.kind, len(dataset)) == (kind, rows)


def test_no_header_keeps_a_basket_that_looks_like_one(saved):
    path = saved("Item 1,Item 2\nmilk,tea\ntea\n")
    assert read_baskets(path) == [["milk", "tea"], ["tea"]]
    assert read_baskets(path, header=False)[0] == ["Item 1", "Item 2"]
