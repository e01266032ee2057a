"""The options of all the schemes, as keyword arguments. docs/schemes.md says which scheme takes which."""

from typing import Literal, TypedDict


class QueryOptions(TypedDict, total=False):
    """The options that one query may override."""

    nodes_per_round: int | Literal["auto"]  # ehi
    recall: float  # sketch; aspe and emd-lsh take it only when they are created
    candidates: int | None  # mpt and fdh; oblivious takes it only when it is created
    solver: Literal["local", "remote"]  # emd-lsh
    disguise: Literal["transport", "affine"]  # emd-lsh
    omitted_bits: int | list[int]  # partial-hash, as are the next two
    probe_radius: int
    anonymity: int | None


class SchemeOptions(QueryOptions, total=False):
    """The options that a collection is created with."""

    pivots: int  # ehi
    leaf_size: int | None  # ehi
    capacity: int  # oblivious, as are the next two
    metadata_bytes: int
    filters: bool
    anchors: int | None  # mpt and fdh, as are the next two
    min_gap: float | None
    gap_order: int | None
    buckets: Literal["nearest", "equal"]  # mpt
    bits: Literal["pairs", "balls"]  # fdh
    tables: int | None  # aspe and emd-lsh
    pieces: int | list[int] | None  # partial-hash
