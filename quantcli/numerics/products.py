"""Matrix products on several threads, with the same bits on any number of them.

BLAS's own threads add in an order that depends on their number. Here the parts depend on the
shapes alone, and each is one serial call.
"""

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.system.threads import mapped

_ROWS_IN_A_PART, _MOST_PARTS = 384, 8
# A plain product is cut in two even if its halves are this small.
_ROWS_OF_A_PRODUCT = 192
_WORTH_THREADS = 1 << 27  # multiplications


def _parts(rows: int, products: int, least: int = _ROWS_IN_A_PART) -> list[slice]:
    count = min(rows // least, _MOST_PARTS) // 2 * 2 if products >= _WORTH_THREADS else 1
    size = -(-rows // max(count, 1))
    return [slice(start, start + size) for start in range(0, rows, size)]


def product(a: Array, b: Array, threads: int) -> Array:
    """[G, M, K] @ [G, K, N]."""
    result = np.empty((*a.shape[:2], b.shape[2]), np.result_type(a, b))
    rows, products = a.shape[1], a.size * b.shape[2]
    parts = _parts(rows, products, min(max(rows // 2, _ROWS_OF_A_PRODUCT), _ROWS_IN_A_PART))
    list(mapped(lambda x: np.matmul(a[:, x], b, result[:, x]), parts, min(threads, len(parts))))
    return result


def lower_gram(rows: Array, threads: int) -> Array:
    """X^T X for rows [G, R, K]. Only its lower triangle is sure to be filled in."""
    groups, _, depth = rows.shape
    result = np.zeros((groups, depth, depth), rows.dtype)

    def fill(part: slice) -> None:
        own = rows[..., part]
        np.matmul(own.mT, own, result[:, part, part])
        np.matmul(own.mT, rows[..., : part.start], result[:, part, : part.start])

    parts = _parts(depth, rows.size * depth)[::-1]
    list(mapped(fill, parts, min(threads, len(parts))))
    return result
