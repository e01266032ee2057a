"""Server tables: each lookup against a plain scan, their versions, and a server that cheats."""

import os
import sqlite3
from contextlib import closing

import msgspec
import numpy as np
import pytest

from veilsearch.client import Client, IntegrityError, InvalidInput
from veilsearch.client.metrics import Layout
from veilsearch.client.metrics.forms import boxed
from veilsearch.client.store.heads import HeadChanged
from veilsearch.client.store.records import Records
from veilsearch.client.store.snapshot import no_progress
from veilsearch.client.store.steps import look_up, together
from veilsearch.client.store.table import NewRow, RowTable, TableRoot
from veilsearch.client.store.view import Transaction
from veilsearch.client.transport.meter import Meter
from veilsearch.services import tables
from veilsearch.v1.index_pb2 import Lookup, Row
from veilsearch.v1.limits import LEASE_BYTES

TAGS = [os.urandom(16) for _ in range(12)]


def table_of(view):
    index = view.snapshot.state.index
    return RowTable(view.snapshot, msgspec.msgpack.decode(index, type=TableRoot) if index else TableRoot())


def transact(engine, draft):
    """Commit whatever `draft` makes of a transaction, and return its result."""
    head = engine.head(meter := Meter())
    transaction = Transaction(engine.slot, head, None, meter, os.urandom(LEASE_BYTES), no_progress)
    result = draft(transaction)
    transaction.commit()
    return result


class Stored:
    """A bare table, and what it should hold. A row's one record is named after its key."""

    def __init__(self, client):
        self.engine = client.create_collection("rows", metric="l1", scheme="brute")._engine
        self.rows = {}
        self.rng = np.random.default_rng(0)

    def write(self, keys=(), removed=(), rebuilt=False):
        rows = [NewRow(key, b"".join(TAGS[n] for n in self.rng.choice(10, 2, False))) for key in keys]
        blank = boxed([b""] * len(rows))
        records = Records(boxed(key.hex() for key in keys), np.zeros((len(rows), 1)), blank, blank)

        def draft(transaction):
            state = transaction.snapshot.state
            state.layout = Layout("vectors", 1)
            if rebuilt:
                state.index, transaction.draft.rebuilt, transaction.draft.purge = b"", True, True
            root, places = transaction.run(
                table_of(transaction).write(transaction.draft, records, rows, removed)
            )
            state.index = msgspec.msgpack.encode(root)
            return places

        places = transact(self.engine, draft)
        kept = {} if rebuilt else {place: row for place, row in self.rows.items() if place not in removed}
        self.rows = dict(sorted((kept | dict(zip(places, rows, strict=True))).items()))

    def bits(self, count):
        return [self.rng.bytes(11) for _ in range(count)]

    def run(self, steps, meter=None):
        return self.engine.run(lambda view: view.run(steps(table_of(view))), meter)

    def under(self, tag):
        return [place for place, row in self.rows.items() if tag in (row.tags[:16], row.tags[16:])]


def differing(a, b, mask=-1):
    return ((int.from_bytes(a) ^ int.from_bytes(b)) & mask).bit_count()


@pytest.fixture
def stored(location, key):
    with Client(location, key) as client:
        yield Stored(client)


@pytest.fixture
def local(tmp_path, key):
    with Client(tmp_path / "vault", key) as client:
        stored = Stored(client)
        stored.write(stored.bits(40))

        def sql(statement, *values):
            [file] = (tmp_path / "vault").rglob("index.sqlite")
            with closing(sqlite3.connect(file)) as db, db:
                rows = db.execute(statement, values).fetchall()
            tables.cache.forget(stored.engine.slot.address)
            return rows

        stored.sql = sql
        yield stored


def test_lookups_equal_a_scan_under_churn(stored):
    masks = [(2**9 - 1) << 60, (2**14 - 1) << 3]
    for added, removed in [(1500, 0), (30, 400), (0, 50), (700, 3), (5, 1777), (9, 0)]:
        stored.write(stored.bits(added), stored.rng.permutation(list(stored.rows))[:removed].tolist())
        [query], keys = stored.bits(1), {place: row.key for place, row in stored.rows.items()}
        nearest = sorted(keys, key=lambda place: differing(query, keys[place]))[:20]
        near = [place for place, key in keys.items() if any(differing(query, key, m) <= 2 for m in masks)]
        near.sort(key=lambda place: differing(query, keys[place], sum(masks)))
        assert stored.run(
            lambda table, query=query: together(
                [
                    table.by_hamming(query, 20),
                    table.within(query, [mask.to_bytes(11) for mask in masks], 2, 5000),
                    table.within(query, [mask.to_bytes(11) for mask in masks], 2, 7),
                    table.in_cells(TAGS),
                    table.audit(),
                ]
            )
        ) == [
            nearest,
            (near, len(near)),
            (near[:7], len(near)),
            {tag: stored.under(tag) for tag in TAGS},
            None,
        ]


def test_products_are_ranked_among_the_tagged_rows(stored):
    stored.write([vector.tobytes() for vector in stored.rng.normal(size=(300, 5))])
    query = stored.rng.normal(size=5)
    for tags, among in [([], set(stored.rows)), (TAGS[:2], {*stored.under(TAGS[0]), *stored.under(TAGS[1])})]:
        ranked = sorted(among, key=lambda place: np.frombuffer(stored.rows[place].key) @ query)
        assert stored.run(lambda table, tags=tags: table.by_product(query, 7, b"".join(tags))) == (
            ranked[:7],
            len(among),
        )
    assert stored.run(lambda table: table.by_product(query, 7, TAGS[-1])) == ([], 0)


def test_many_lookups_and_their_pages_take_one_round(stored):
    stored.write(keys := stored.bits(100))

    def nearest_id(table, key):
        return (yield from table.read((yield from table.by_hamming(key, 3))))[0].id

    found = stored.run(lambda table: together(nearest_id(table, key) for key in keys), meter := Meter())
    assert (found, meter.rounds) == ([key.hex() for key in keys], 1)


def test_hidden_bits_are_not_sent(local):
    [asked] = local.engine.run(
        lambda view: next(table_of(view).within(b"\xff" * 11, [bytes(10) + b"\x0f"], 0, 1))
    )
    assert Lookup.FromString(asked).masked.key == bytes(10) + b"\x0f"


def test_an_old_version_sees_its_own_rows_until_they_are_erased(local):
    view = local.engine.run(lambda view: view)
    before = local.under(TAGS[0])
    local.write(local.bits(10), before)
    assert local.run(lambda table: table.in_cells(TAGS[:1])) == {TAGS[0]: local.under(TAGS[0])}
    assert view.run(table_of(view).in_cells(TAGS[:1])) == {TAGS[0]: before}
    local.write(keys := local.bits(3), rebuilt=True)
    assert sorted(local.sql("SELECT key FROM rows")) == sorted((key,) for key in keys)
    with pytest.raises(HeadChanged):
        view.run(table_of(view).in_cells(TAGS[:1]))


def test_a_missing_row_or_cell_is_rejected(local):
    local.sql("DELETE FROM rows WHERE number = ?", local.under(TAGS[0])[0])
    for steps in (lambda table: table.in_cells(TAGS[:1]), RowTable.audit):
        with pytest.raises(IntegrityError):
            local.run(steps)
    local.sql("DELETE FROM rows")
    for steps in (lambda table: table.in_cells(TAGS[1:2]), lambda table: table.by_hamming(bytes(11), 1)):
        with pytest.raises(IntegrityError):
            local.run(steps)


@pytest.mark.parametrize("change", ["retired = NULL", "number = number + 5000"])
def test_a_deleted_or_made_up_row_is_rejected(local, change):
    key = local.rows[0].key
    local.write(removed=[0])
    local.sql(f"UPDATE rows SET {change}")

    def search(table):
        yield from table.read((yield from table.by_hamming(key, 1)))

    with pytest.raises(IntegrityError):
        local.run(search)


def test_a_forged_key_is_rejected(local):
    local.sql("UPDATE rows SET key = zeroblob(11) WHERE number = 3")
    with pytest.raises(IntegrityError):
        local.run(lambda table: table.rows([3]))


@pytest.mark.parametrize(
    "lookup",
    [
        Lookup(limit=1),
        Lookup(cells=Lookup.Cells(tags=b"short")),
        Lookup(cells=Lookup.Cells(tags=TAGS[0] * 2)),
        Lookup(hamming=Lookup.Hamming(key=b"short")),
        Lookup(product=Lookup.Product(vector=np.array([np.nan]).tobytes())),
        Lookup(masked=Lookup.Masked(key=bytes(8), masks=[b"short"])),
        Lookup(masked=Lookup.Masked(key=bytes(8), masks=[bytes(8)] * 2000)),
    ],
)
def test_a_malformed_lookup_is_refused(stored, lookup):
    stored.write([bytes(8)])
    with pytest.raises(InvalidInput):
        stored.run(lambda _: look_up(lookup))


def test_a_malformed_row_is_refused(local):
    def draft(transaction):
        transaction.draft.rebuilt = True
        transaction.draft.rows.append(Row(address=bytes(16)))

    with pytest.raises(InvalidInput, match="does not add"):
        transact(local.engine, draft)
    with pytest.raises(InvalidInput, match="one length"):
        local.write([b"a", b"bb"])
    local.run(RowTable.audit)
