"""Reads a folder of graphs in the TU format: NAME_A.txt, NAME_graph_indicator.txt, and optional labels."""

from pathlib import Path

from veilsearch.client.errors import InvalidInput
from veilsearch.client.files.dataset import Dataset
from veilsearch.client.files.source import Source
from veilsearch.client.support.wording import counted


def read_graph_folder(folder: Path, encoding: str | None = None) -> Dataset:
    def part(name: str) -> Source | None:
        endings = f"_{name}.txt".lower(), f"_{name}.txt.gz".lower()
        # "._" begins the companion files that macOS leaves in archives.
        found = [
            f for f in folder.iterdir() if f.name.lower().endswith(endings) and not f.name.startswith(".")
        ]
        if len(found) > 1:
            raise InvalidInput(
                f"{folder} holds more than one *_{name}.txt; keep one set of graphs to a folder."
            )
        return Source(found[0], encoding) if found else None

    def labels(name: str, count: int, what: str) -> list[int] | list[None]:
        if (source := part(name)) is None:
            return [None] * count
        if len(values := [row[0] for _, row in _integers(source, 1)]) != count:
            raise source.error(f"it has {counted(len(values), 'label')} for {counted(count, what)}")
        return values

    adjacency, indicator = part("A"), part("graph_indicator")
    if adjacency is None or indicator is None:
        raise InvalidInput(f"{folder} is not a TU folder: it needs NAME_A.txt and NAME_graph_indicator.txt.")
    owners = [row[0] for _, row in _integers(indicator, 1)]
    nodes: dict[int, list[int | None]] = {owner: [] for owner in sorted(set(owners))}
    positions = []
    for owner, label in zip(owners, labels("node_labels", len(owners), "node"), strict=True):
        positions.append(len(nodes[owner]))
        nodes[owner].append(label)

    # The format lists each edge in both directions.
    edges: dict[int, dict[tuple[int, ...], None]] = {owner: {} for owner in nodes}
    arcs = _integers(adjacency, 2)
    for (line, (u, v)), label in zip(arcs, labels("edge_labels", len(arcs), "edge"), strict=True):
        if not (1 <= u <= len(owners) and 1 <= v <= len(owners)) or owners[u - 1] != owners[v - 1]:
            raise adjacency.error("an edge must join two nodes of one graph, counted from 1", f"line {line}")
        ends = sorted((positions[u - 1], positions[v - 1]))
        edges[owners[u - 1]][tuple(ends if label is None else [*ends, label])] = None

    classes = labels("graph_labels", len(nodes), "graph")
    return Dataset(
        [(nodes[owner], list(edges[owner])) for owner in nodes],
        "graph",
        f"{counted(len(nodes), 'graph')}, {counted(len(owners), 'node')}",
        metadata=[
            {"graph": n} | ({} if c is None else {"label": c}) for n, c in zip(nodes, classes, strict=True)
        ],
    )


def _integers(source: Source, width: int) -> list[tuple[int, list[int]]]:
    rows = []
    for line, text in source.lines():
        try:
            values = list(map(int, text.replace(",", " ").replace(";", " ").split()))
        except ValueError:
            values = []
        if len(values) != width:
            raise source.error(f"each line must hold {counted(width, 'whole number')}", f"line {line}")
        rows.append((line, values))
    return rows
