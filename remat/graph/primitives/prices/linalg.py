"""Decompositions, solves and Fourier transforms, by the leading terms of their textbook counts.

The counts are those of LAPACK's algorithms, as in Golub and Van Loan's Matrix Computations. Those of the
iterative ones (`svd`, `eigh`, `eig`, `schur`) assume a typical number of sweeps.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from jax import lax
from jax.extend.core import JaxprEqn

from remat.graph.primitives.prices.cost import Cost, CostRule, dtype, elements, shape
from remat.graph.primitives.prices.formats import product_cost


def _per_matrix(count: Callable[[JaxprEqn, int, int], float]) -> CostRule:
    """A rule from the count for one real `m` by `n` matrix of the first operand."""

    def rule(eqn: JaxprEqn) -> Cost:
        *batch, m, n = shape(eqn.invars[0])
        flops = math.prod(batch) * round(count(eqn, m, n))
        # Solvers do not round their operands as a float32 matmul does.
        return product_cost(flops, (dtype(eqn.invars[0]),), lax.Precision.HIGHEST)

    return rule


def _lu(eqn: JaxprEqn, m: int, n: int) -> float:
    short, long = sorted((m, n))
    return long * short**2 - short**3 / 3


def _reflectors(eqn: JaxprEqn, m: int, n: int) -> float:
    return 2 * _lu(eqn, m, n)


def _q_from_reflectors(rows: int, columns: int, reflectors: int) -> float:
    return 4 * rows * columns * reflectors - 2 * (rows + columns) * reflectors**2 + 4 * reflectors**3 / 3


def _qr(eqn: JaxprEqn, m: int, n: int) -> float:
    return _reflectors(eqn, m, n) + _q_from_reflectors(m, shape(eqn.outvars[0])[-1], min(m, n))


def _times_q(eqn: JaxprEqn, m: int, n: int) -> float:
    reflectors = shape(eqn.invars[1])[-1]
    vectors = shape(eqn.invars[2])[-1 if eqn.params["left"] else -2]
    return vectors * (4 * m * reflectors - 2 * reflectors**2)


def _svd(eqn: JaxprEqn, m: int, n: int) -> float:
    """The cheaper of bidiagonalising at once, and after a QR decomposition."""
    short, long = sorted((m, n))
    tall, cube = long * short**2, short**3
    if not eqn.params["compute_uv"]:
        return min(4 * tall - 4 * cube / 3, 2 * tall + 2 * cube)
    if eqn.params["full_matrices"]:
        return 4 * long**2 * short + min(8 * tall + 9 * cube, 22 * cube)
    return min(14 * tall + 8 * cube, 6 * tall + 20 * cube)


def _schur(n: int, with_vectors: bool) -> int:
    return (25 if with_vectors else 10) * n**3


def _eig(eqn: JaxprEqn, m: int, n: int) -> float:
    return _schur(n, eqn.params["compute_left_eigenvectors"] or eqn.params["compute_right_eigenvectors"])


def fft(eqn: JaxprEqn) -> Cost:
    """5 n log2(n) for n complex points, and half of that for real ones."""
    points = max(math.prod(eqn.params["fft_lengths"]), 2)
    is_real = eqn.params["fft_type"] in (lax.FftType.RFFT, lax.FftType.IRFFT)
    signal = eqn.outvars if eqn.params["fft_type"] == lax.FftType.IRFFT else eqn.invars
    return Cost(round((2.5 if is_real else 5) * elements(signal) * math.log2(points)))


_COUNTS: dict[str, Callable[[JaxprEqn, int, int], float]] = {
    "cholesky": lambda eqn, m, n: n**3 / 3,
    "cholesky_update": lambda eqn, m, n: 3 * n**2,
    "lu": _lu,
    "geqrf": _reflectors,
    "geqp3": _reflectors,
    "householder_product": lambda eqn, m, n: _q_from_reflectors(m, n, shape(eqn.invars[1])[-1]),
    "ormqr": _times_q,
    "qr": _qr,
    "svd": _svd,
    "eigh": lambda eqn, m, n: 9 * n**3,  # JAX always computes the vectors
    "eig": _eig,
    "schur": lambda eqn, m, n: _schur(n, eqn.params["compute_schur_vectors"]),
    "hessenberg": lambda eqn, m, n: 10 * n**3 / 3,
    "tridiagonal": lambda eqn, m, n: 4 * n**3 / 3,
    "symmetric_product": lambda eqn, m, n: m**2 * n,
}
DECOMPOSITIONS = {name: _per_matrix(count) for name, count in _COUNTS.items()}
triangular_solve = _per_matrix(lambda eqn, m, n: n * math.prod(shape(eqn.invars[1])[-2:]))
