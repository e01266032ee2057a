import itertools
import random
from collections import Counter

import pytest

from testkit.oracle import DATA, needs_data, pairs
from veilsearch.client import Graph, InvalidInput
from veilsearch.client.files import read_objects, write_records


def star_distance(a, b):
    """By trying every matching, with the smaller graph padded."""

    def stars(graph, size):
        around = [Counter() for _ in range(size)]
        for u, v, label in graph.edges:
            around[u][label, graph.nodes[v]] += 1
            around[v][label, graph.nodes[u]] += 1
        return list(itertools.zip_longest(graph.nodes, around, fillvalue="none"))

    def cost(x, y):
        return (x[0] != y[0]) + max(x[1].total(), y[1].total()) - (x[1] & y[1]).total()

    size = max(len(a.nodes), len(b.nodes))
    ours, theirs = stars(a, size), stars(b, size)
    return min(sum(map(cost, ours, order)) for order in itertools.permutations(theirs))


def random_graph(r):
    nodes = r.choices("CNO", k=r.randrange(5))
    ends = itertools.combinations(range(len(nodes)), 2)
    return Graph(nodes, [(u, v, r.choice([1, 2])) for u, v in ends if r.random() < 0.5])


@pytest.mark.parametrize("scheme", ["ehi", "brute", "mpt"])
def test_hits_equal_brute_force(client, scheme):
    r = random.Random(0)
    graphs = {str(n): random_graph(r) for n in range(120)}
    collection = client.create_collection("c", "graph", scheme)
    collection.upsert(list(graphs), list(graphs.values()))
    for query in (random_graph(r) for _ in range(5)):
        result = collection.query(query)
        assert pairs(result) == sorted((star_distance(query, graph), id) for id, graph in graphs.items())[:10]
        assert all(hit.object == graphs[hit.id] for hit in result)


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ("CCO", "not a graph"),
        (Graph(["C"], [(0, 1)]), "an edge that is not"),
        (Graph(["C", "O"], [(0, 1), (1, 0)]), "edge twice"),
        (Graph(["C"] * 1025, []), "at most 1,024"),
    ],
)
def test_a_malformed_graph_is_refused(client, graph, message):
    with pytest.raises(InvalidInput, match=message):
        client.create_collection("c", "graph").upsert(None, [graph])


def write_folder(folder, encoding="utf-8", **changed):
    parts = {
        "A": "1, 2\n2, 1\n3, 4\n4, 3\n",
        "graph_indicator": "1\n1\n2\n2\n2\n",
        "node_labels": "6\n8\n6\n6\n7\n",
    }
    for name, text in (parts | {"edge_labels": "2\n2\n1\n1\n", "graph_labels": "1\n-1\n"} | changed).items():
        (folder / f"X_{name}.txt").write_text(text, encoding, newline="\r\n")
    return folder


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_tu_folder(tmp_path, encoding):
    data = read_objects(write_folder(tmp_path, encoding), metric="graph")
    assert data.objects == [([6, 8], [(0, 1, 2)]), ([6, 6, 7], [(0, 1, 1)])]
    assert data.metadata == [{"graph": 1, "label": 1}, {"graph": 2, "label": -1}]


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"A": "1, 2\n2, 3\n3, 4\n4, 3\n"}, "line 2: an edge must join"),
        ({"node_labels": "6\n"}, "1 label for 5 nodes"),
        ({"A": "from, to\n"}, "line 1"),
    ],
)
def test_a_damaged_tu_folder_is_refused(tmp_path, changed, message):
    with pytest.raises(InvalidInput, match=message):
        read_objects(write_folder(tmp_path, **changed), metric="graph")


@pytest.mark.parametrize("suffix", [".jsonl", ".csv", ".xlsx", ".parquet"])
def test_an_export_is_read_back(client, tmp_path, suffix):
    graphs = [Graph(["C", 7, None], [(0, 1, "double"), (1, 2)]), Graph([], [])]
    first, second = (client.create_collection(name, "graph") for name in "ab")
    first.upsert(["x", "y"], graphs)
    write_records(tmp_path / f"out{suffix}", first.export())
    data = read_objects(tmp_path / f"out{suffix}", metric="graph")
    second.upsert(data.ids, data.objects)
    assert [record.object for record in second.get(["x", "y"]).values()] == graphs


@needs_data
def test_molecules(client):
    data = read_objects(DATA / "graphs/MUTAG", metric="graph")
    assert data.summary.startswith("188 graphs, 3,371 nodes")
    indexed, scanned = (client.create_collection(scheme, "graph", scheme) for scheme in ("ehi", "brute"))
    for collection in (indexed, scanned):
        collection.upsert(None, data.objects[10:])
    assert list(map(pairs, indexed.query_many(data.objects[:10]))) == list(
        map(pairs, scanned.query_many(data.objects[:10]))
    )
