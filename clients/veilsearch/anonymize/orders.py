"""Orders that bring similar rows together. Each gives every row a rank, from its public items alone."""

from itertools import pairwise

import numpy as np
from scipy.sparse import block_array, csr_array

from veilsearch.anonymize.transactions import Matrix, Rows, row_lengths

# Narrower classes hide more from someone who picks the longest row, and keep fewer similar rows together.
LENGTH_CLASS_RATIO = 1.4


def unranked(public: Matrix) -> Rows:
    return np.zeros(public.shape[0], np.intp)


def gray_ranks(public: Matrix) -> Rows:
    """The order of the rows' prefix XORs, in which neighbouring bit patterns differ in one item.

    The XOR turns on at a row's first column, off at its second, and so on. An early turn on makes it larger
    and an early turn off makes it smaller, so it sorts as the columns do with alternating signs.
    """
    rows, columns = public.shape
    turns = np.insert(public.indices, public.indptr[1:], columns)  # a row ends as if past the last column
    starts = public.indptr + np.arange(rows + 1)
    turns_on = (np.arange(len(turns)) - np.repeat(starts[:-1], np.diff(starts))) % 2 == 0
    text = np.where(turns_on, columns - turns, turns).astype(">u4").tobytes()
    keys = [text[start:end] for start, end in pairwise((4 * starts).tolist())]
    ranks = {key: rank for rank, key in enumerate(sorted(set(keys)))}
    return np.fromiter(map(ranks.__getitem__, keys), np.intp, rows)


def length_classes(public: Matrix) -> Rows:
    return np.asarray(np.log1p(row_lengths(public)) / np.log(LENGTH_CLASS_RATIO), np.intp)


def length_gray_ranks(public: Matrix) -> Rows:
    """Gray order within classes of length, since rows with a sensitive item tend to be long."""
    classes = length_classes(public)
    return np.asarray(classes * len(classes) + gray_ranks(public))


def band_ranks(public: Matrix) -> Rows:
    """Reverse Cuthill-McKee on the graph of rows and items, which stays sparse where AAᵀ would not."""
    from scipy.sparse.csgraph import reverse_cuthill_mckee

    graph = csr_array(block_array([[None, public], [public.T, None]]))
    return np.argsort(reverse_cuthill_mckee(graph, symmetric_mode=True))[: public.shape[0]]
