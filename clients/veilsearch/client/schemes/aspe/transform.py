"""Asymmetric scalar-product-preserving encryption (Wong et al., 2009), which is known to be broken.

A record g becomes z = Rᵀ(g, ‖g‖²) and a query q becomes t = r R⁻¹(−2q, 1), so t·z = r(‖g − q‖² − ‖q‖²).
Both are centred and scaled first, or the squared norm would drown the coordinates that R mixes it with.
"""

import os
from typing import NamedTuple, Self

import numpy as np

from veilsearch.client.metrics import Matrix
from veilsearch.client.schemes import draws

SAMPLE = 4096  # vectors, from which the centre and the scale are taken
FURTHEST = 1e60  # scaled values are clipped to this, so that no product overflows
ROUNDING = 1e-13  # of a product, as a share of the squared norms in it


class Transform(NamedTuple):
    """One side of the encryption: of records, by the matrix R, or of queries, by the transpose of R⁻¹."""

    centre: Matrix
    scale: float
    matrix: Matrix

    @classmethod
    def pair_for(cls, vectors: Matrix) -> tuple[Self, Self]:
        """Fresh sides for records and for queries. Medians keep a few outliers from blurring the rest."""
        sample = np.asarray(vectors[:: len(vectors) // SAMPLE + 1], float)
        centre, size = np.median(sample, axis=0), sample.shape[1] + 1
        norms = np.linalg.norm(sample - centre, axis=1)
        scale = float(np.median(norms[norms > 0])) if norms.any() else 1.0
        # Singular values between 1 and 4 keep R well conditioned.
        left, right = (
            np.linalg.qr(draws.normal(os.urandom(32), size * size).reshape(size, size))[0] for _ in range(2)
        )
        stretch = 1 + 3 * draws.uniform(os.urandom(32), size)
        return cls(centre, scale, left * stretch @ right), cls(centre, scale, left / stretch @ right)

    @classmethod
    def of_rows(cls, rows: Matrix) -> Self:
        return cls(rows[0, :-1], float(rows[0, -1]), rows[1:])

    def rows(self) -> Matrix:
        """As it is stored: the centre and the scale, and then the matrix."""
        return np.vstack([np.append(self.centre, self.scale), self.matrix]).astype("<f8")

    def keys(self, vectors: Matrix) -> list[bytes]:
        g = self._scaled(vectors)
        extended = np.column_stack([g, np.einsum("ij,ij->i", g, g)])
        return [row.tobytes() for row in (extended @ self.matrix).astype("<f8")]

    def trapdoor(self, query: Matrix) -> Matrix:
        r = np.exp2(16 * draws.uniform(os.urandom(32), 1))
        return np.asarray(r * (np.append(-2 * self._scaled(query), 1) @ self.matrix))

    def blur(self, query: Matrix) -> float:
        """The server may misorder a query's neighbours if their squared distances are within this."""
        return ROUNDING * (float(np.square(query - self.centre).sum()) + self.scale**2)

    def _scaled(self, vectors: Matrix) -> Matrix:
        reach = FURTHEST * self.scale
        return np.asarray((vectors - self.centre).clip(-reach, reach) / self.scale)
