"""Choosing one scheme for each region, as a small integer program.

It has a column for each scheme of each region, of which one is 1. Other columns follow from those:
whether an activation is quantized, and whether it has to be converted on its way between an integer
and a float kernel. Size, time and harm are then each a row of numbers times the columns.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.quantize.allocate.options import Cost
from quantcli.quantize.allocate.regions import Assignment, Link, Region
from quantcli.targets.scheme import Scheme

if TYPE_CHECKING:
    from scipy.sparse import csr_array

# An answer may be this much dearer than the best. The costs themselves are far less exact.
_GAP = 0.002
# This bounds the solver's time without a clock, so the answer is the same on any machine.
_MOST_BRANCHES = 200
# The nodes and scales of one quantized activation.
_LINK_BYTES = 300


@dataclass(frozen=True)
class Column:
    """A region or an activation at one width; or, with no `subject`, a conversion."""

    cost: Cost
    subject: Region | Link | None = None
    bits: int = 0
    scheme: Scheme | None = None


@dataclass(frozen=True)
class Limit:
    """`row` times the columns may be `most` at the most."""

    row: Array
    most: float


class Knapsack:
    """`options` has the config's scheme of each region first. `conversions` has the time of one.

    `borders` has the time that two regions lose if only one of them is on integer kernels.
    """

    def __init__(
        self,
        options: Mapping[Region, Mapping[Scheme, Cost]],
        conversions: Mapping[Link, float],
        borders: Mapping[tuple[Region, Region], float],
    ) -> None:
        self.columns: list[Column] = []
        self._index: dict[Region, dict[Scheme, int]] = {}
        # A following column is at least the sum of some region's columns, less that of another's.
        self._bounds: list[tuple[int, list[int], list[int]]] = []
        for region, costs in options.items():
            self._index[region] = {
                scheme: self._add(Column(cost, region, scheme.weight_bits, scheme))
                for scheme, cost in costs.items()
            }
        self._choices = len(self.columns)
        for link, time in conversions.items():
            self._add_link(link, time)
        for pair, time in borders.items():
            first, second = (
                [i for x, i in self._index[region].items() if x.activation_bits] for region in pair
            )
            border = self._add(Column(Cost(time=time, work="conversion")))
            self._bounds += [(border, first, second), (border, second, first)]

    def _add(self, column: Column) -> int:
        self.columns.append(column)
        return len(self.columns) - 1

    def _add_link(self, link: Link, time: float) -> None:
        schemes = (scheme for region in link.regions for scheme in self._index[region])
        for bits in sorted({x.activation_bits for x in schemes if x.activation_bits}):
            quantized = self._add(Column(Cost(bytes=_LINK_BYTES), link, bits))
            quantize, dequantize = (
                self._add(Column(Cost(time=time, work="conversion"))) for _ in range(2)
            )
            written = self._at(link.writer, bits) if link.writer else []
            reads = [self._at(reader, bits) for reader in link.readers]
            self._bounds += [(quantized, each, []) for each in (written, *reads)]
            self._bounds += [(quantize, read, written) for read in reads if read != written]
            if link.quantizer.nodes_to_scale or not reads:  # some float operator reads it too
                reads = [[]]
            self._bounds += [(dequantize, written, read) for read in reads if read != written]

    def _at(self, region: Region, bits: int) -> list[int]:
        """The region's columns in which its activations have so many bits."""
        return [i for scheme, i in self._index[region].items() if scheme.activation_bits == bits]

    def row(self, value: Callable[[Column], float]) -> Array:
        return np.array([value(column) for column in self.columns], float)

    def avoidable(self, is_unwanted: Callable[[Scheme], bool]) -> Array:
        """A row with 1 for each unwanted scheme of a region that has another."""
        row = np.zeros(len(self.columns))
        for index in self._index.values():
            unwanted = [column for scheme, column in index.items() if is_unwanted(scheme)]
            if len(unwanted) < len(index):
                row[unwanted] = 1
        return row

    def vector(self, assignment: Assignment) -> Array:
        """The columns' values for an assignment."""
        values = np.zeros(len(self.columns))
        for region, index in self._index.items():
            values[index[assignment.get(region, region.scheme)]] = 1
        return self._followed(values)

    def without_change(self, vector: Array, region: Region) -> Array:
        """`vector`, but with the config's scheme for this region."""
        values = vector.copy()
        values[self._choices :] = 0
        for scheme, column in self._index[region].items():
            values[column] = scheme == region.scheme
        return self._followed(values)

    def _followed(self, values: Array) -> Array:
        """Fill in the columns that follow from the chosen ones."""
        columns, least = self._following
        np.maximum.at(values, columns, least @ values)
        return values

    @cached_property
    def _following(self) -> tuple[Array, "csr_array"]:
        """For each bound: its column, and a row that gives that column's least value."""
        rows = [
            {**dict.fromkeys(add, 1.0), **dict.fromkeys(take, -1.0)}
            for _, add, take in self._bounds
        ]
        return np.array([column for column, _, _ in self._bounds], int), self._matrix(rows)

    def _matrix(self, rows: Sequence[Mapping[int, float]]) -> "csr_array":
        from scipy import sparse  # which most runs never need, and is slow to import

        starts = np.cumsum([0, *map(len, rows)])
        columns = np.array([column for row in rows for column in row], int)
        factors = np.array([factor for row in rows for factor in row.values()], float)
        return sparse.csr_array((factors, columns, starts), shape=(len(rows), len(self.columns)))

    def cheapest(self, prices: Array, limits: Iterable[Limit]) -> Assignment | None:
        """None, if no assignment keeps to the limits."""
        from scipy import optimize

        one_each = self._matrix([dict.fromkeys(x.values(), 1.0) for x in self._index.values()])
        columns, least = self._following
        following = self._matrix([{column: 1.0} for column in columns.tolist()]) - least
        constraints = [optimize.LinearConstraint(one_each, 1, 1)]
        if self._bounds:
            constraints.append(optimize.LinearConstraint(following, lb=0))
        for limit in limits:
            scale = np.abs(limit.row).max() or 1
            constraints.append(optimize.LinearConstraint(limit.row / scale, ub=limit.most / scale))
        found = optimize.milp(
            prices,
            integrality=np.arange(len(self.columns)) < self._choices,
            bounds=optimize.Bounds(0, 1),
            constraints=constraints,
            # The solver prints to the terminal where it has to repair a presolved answer.
            options={"presolve": False, "mip_rel_gap": _GAP, "node_limit": _MOST_BRANCHES},
        )
        if found.x is None:
            return None
        chosen = {
            region: max(index, key=lambda scheme: found.x[index[scheme]])
            for region, index in self._index.items()
        }
        return {region: scheme for region, scheme in chosen.items() if scheme != region.scheme}
