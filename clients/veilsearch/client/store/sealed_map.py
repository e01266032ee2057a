"""A copy-on-write map from strings to numbers, as a trie on a keyed hash of the string.

The hash spreads keys evenly, so the trie needs no rebalancing, and the page that a lookup reads says
nothing about the key. A pointer is empty, or a byte for what it points to and then an address.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from itertools import chain

import msgspec

from veilsearch.client.crypto.sealing import Kind
from veilsearch.client.store.snapshot import Draft, Snapshot
from veilsearch.client.store.steps import Steps, fetch, together

LEAF, BRANCH = b"L", b"B"
LEAF_ENTRIES = 512
FANOUTS = (16, 32, 64, 128, 256)

_decode_leaf = msgspec.msgpack.Decoder(dict[str, int]).decode
_decode_branch = msgspec.msgpack.Decoder(list[bytes]).decode


class SealedMap:
    def __init__(self, snapshot: Snapshot, root: bytes, leaf_kind: Kind) -> None:
        """Branches are inner pages. Leaves are cached as well if their kind is INDEX."""
        self._snapshot, self._root, self._leaf_kind = snapshot, root, leaf_kind
        self._hash = blake2b(key=snapshot.secret("map"), digest_size=16)

    def get(self, keys: Iterable[str]) -> Steps[dict[str, int]]:
        """Missing keys are left out."""
        found: dict[str, int] = {}
        yield from self._get(self._root, 0, list(keys), found)
        return found

    def items(self) -> Steps[dict[str, int]]:
        leaves = yield from self._leaves((yield from self.load_branches()))
        return {key: value for leaf in leaves for key, value in leaf.items()}

    def load_branches(self) -> Steps[list[bytes]]:
        """Return the addresses of the leaves."""
        leaves, pointers = [], [self._root]
        while pointers:
            leaves += [pointer[1:] for pointer in pointers if pointer[:1] == LEAF]
            branches = [pointer[1:] for pointer in pointers if pointer[:1] == BRANCH]
            loaded = yield from self._snapshot.index_pages(branches, _decode_branch)
            pointers = [pointer for branch in loaded for pointer in branch]
        return leaves

    def updated(self, draft: Draft, changes: Mapping[str, int | None]) -> Steps[bytes]:
        """Write the map with these changes, where None removes a key, and return its root."""
        return (yield from self._update(draft, self._root, 0, changes)) if changes else self._root

    def built(self, draft: Draft, parts: Iterable[dict[str, int]]) -> Steps[bytes]:
        """Write a new map of keys that are all different, holding them only encoded, and return its root."""
        fanout, count = FANOUTS[-1], 0
        encoded: list[list[bytes]] = [[] for _ in range(fanout)]
        for part in parts:
            count += len(part)
            for n, keys in self._spread(part, 0, fanout).items():
                encoded[n].append(msgspec.msgpack.encode({key: part[key] for key in keys}))

        def entries(pieces: Iterable[bytes]) -> dict[str, int]:
            return {key: value for piece in pieces for key, value in _decode_leaf(piece).items()}

        if count <= FANOUTS[-2] * LEAF_ENTRIES // 2:
            return self._write(draft, entries(chain.from_iterable(encoded)), 0)
        children = []
        while encoded:
            children.append(self._write(draft, entries(encoded.pop(0)), 1))
            yield from draft.flush()
        return _write_branch(draft, children)

    def _get(self, pointer: bytes, depth: int, keys: list[str], found: dict[str, int]) -> Steps[None]:
        if not pointer or not keys:
            return
        if pointer[:1] == LEAF:
            [leaf] = yield from self._leaves([pointer[1:]])
            found.update((key, leaf[key]) for key in keys if key in leaf)
            return
        [children] = yield from self._snapshot.index_pages([pointer[1:]], _decode_branch)
        groups = self._spread(keys, depth, len(children))
        yield from together(self._get(children[n], depth + 1, group, found) for n, group in groups.items())

    def _update(
        self, draft: Draft, pointer: bytes, depth: int, changes: Mapping[str, int | None]
    ) -> Steps[bytes]:
        if pointer[:1] == BRANCH:
            [old_children] = yield from self._snapshot.index_pages([pointer[1:]], _decode_branch)
            children, groups = list(old_children), self._spread(changes, depth, len(old_children))
            pointers = yield from together(
                self._update(draft, children[n], depth + 1, {key: changes[key] for key in group})
                for n, group in groups.items()
            )
            for n, child in zip(groups, pointers, strict=True):
                children[n] = child
            if children == old_children:
                return pointer
            replacement = _write_branch(draft, children)
        else:
            [old] = (yield from self._leaves([pointer[1:]])) if pointer else [{}]
            entries = {key: value for key, value in {**old, **changes}.items() if value is not None}
            if entries == old:
                return pointer
            replacement = self._write(draft, entries, depth)
        if pointer:
            draft.retire([pointer[1:]])
        return replacement

    def _write(self, draft: Draft, entries: Mapping[str, int], depth: int) -> bytes:
        if len(entries) <= LEAF_ENTRIES:
            return LEAF + draft.put(self._leaf_kind, msgspec.msgpack.encode(entries)) if entries else b""
        fanout = next((n for n in FANOUTS if len(entries) <= n * LEAF_ENTRIES // 2), FANOUTS[-1])
        groups = self._spread(entries, depth, fanout)
        parts = ({key: entries[key] for key in groups[n]} for n in range(fanout))
        return _write_branch(draft, [self._write(draft, part, depth + 1) for part in parts])

    def _leaves(self, addresses: list[bytes]) -> Steps[list[dict[str, int]]]:
        if self._leaf_kind is Kind.INDEX:
            return (yield from self._snapshot.index_pages(addresses, _decode_leaf))
        return list(map(_decode_leaf, (yield from fetch(addresses, self._leaf_kind))))

    def _spread(self, keys: Iterable[str], depth: int, fanout: int) -> dict[int, list[str]]:
        groups = defaultdict(list)
        for key in keys:
            digest = self._hash.copy()
            digest.update(key.encode())
            groups[digest.digest()[depth] % fanout].append(key)
        return groups


def _write_branch(draft: Draft, children: list[bytes]) -> bytes:
    return BRANCH + draft.put(Kind.INDEX, msgspec.msgpack.encode(children)) if any(children) else b""
