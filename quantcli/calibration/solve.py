"""From a plan and statistics to every number in the quantized model."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.calibration import equalisation, operands, rounding
from quantcli.calibration.anchors import flat_row
from quantcli.calibration.collect import Collector
from quantcli.calibration.grids import Grids, SolvedSite
from quantcli.calibration.layers import Layer
from quantcli.calibration.plan import LayerPlan, Plan, Site
from quantcli.calibration.requests import Request, Rows, Values
from quantcli.calibration.transform import Transform
from quantcli.core.arithmetic import INT32, sqnr_db
from quantcli.core.progress import step
from quantcli.core.samples import Array
from quantcli.core.threads import mapped
from quantcli.graph import storage

Methods = frozenset[str]
_Factors = dict[Hashable, rounding.Feedback]
# Each worker holds a few copies of one weight, and its second moments.
_MOST_WORKERS, _WEIGHTS_IN_WORK = 8, 1 << 24
# The accumulator adds the products to the bias, so half of int32 is kept free for them.
_BIAS_LIMIT = INT32.high // 2
_FITTED = frozenset({"rounding", "bias_correction"})
_STORED_FROM_BYTES = 1 << 16
_ERROR_COLUMNS = 64


@dataclass(frozen=True)
class SolvedLayer:
    """A layer's weight as it will be stored, and its bias in float."""

    codes: ir.TensorProtocol
    grid: rounding.WeightGrid
    bias: Array | None
    outlier_weight: Array | None
    sqnr_db: float
    methods: tuple[str, ...]


@dataclass(frozen=True)
class Solution:
    """Layers are keyed by name."""

    plan: Plan
    sites: dict[Site, SolvedSite]
    layers: dict[str, SolvedLayer]

    @property
    def methods(self) -> Methods:
        """Those that changed at least one layer."""
        return frozenset(name for layer in self.layers.values() for name in layer.methods)


def requests(plan: Plan, methods: Methods) -> Iterator[Request[Any]]:
    """What `methods` need from the first pass over the data."""
    yield from map(Values.of, plan.sites)
    if "equalisation" in methods:
        yield from equalisation.requests(plan).values()
    for planned in plan.layers:
        learns = planned.input is not None and planned.input.scheme.observer.name == "pact"
        if planned.layer.is_plain and (methods & _FITTED or learns):
            yield Rows.of(planned)


class Solver:
    """Solves plans over one set of statistics, and redoes only the parts that differ."""

    def __init__(self, collector: Collector, seed: int, threads: int) -> None:
        self._collector, self._threads = collector, threads
        self._equaliser, self._grids = equalisation.Equaliser(collector), Grids(collector, seed)
        self._layers: dict[Hashable, tuple[SolvedLayer, Array | None]] = {}

    def solve(self, plan: Plan, methods: Methods) -> Solution:
        """The collector must have gathered the `requests`."""
        equalised = {}
        if "equalisation" in methods:
            equalised = self._equaliser.equalise(plan, "outliers" in methods)
        sites = self._grids.solve(plan, equalised)
        # Layers that read one tensor, such as query, key and value, share a factorisation.
        groups = defaultdict(list)
        for planned in plan.layers:
            groups[planned.layer.input].append(planned)

        def solve_group(group: list[LayerPlan]) -> dict[str, SolvedLayer]:
            factors: _Factors = {}
            return {x.layer.name: self._layer(x, sites, methods, factors) for x in group}

        layers: dict[str, SolvedLayer] = {}
        largest = max((planned.layer.size for planned in plan.layers), default=0)
        workers = min(self._threads, _MOST_WORKERS, _WEIGHTS_IN_WORK // max(largest, 1))
        with step("Quantizing weights", len(plan.layers)) as advance:
            for solved in mapped(solve_group, groups.values(), workers):
                layers |= solved
                advance(len(solved))
        return Solution(plan, sites, layers)

    def _layer(
        self, planned: LayerPlan, sites: dict[Site, SolvedSite], methods: Methods, factors: _Factors
    ) -> SolvedLayer:
        entry, exit_ = (sites[site] if site else None for site in (planned.input, planned.output))
        fits = (
            methods & _FITTED if planned.is_adaptable and self._collector.has_data else frozenset()
        )
        scheme = planned.layer.name, planned.weights
        key = scheme, entry and entry.grid, _key(entry), _key(exit_), "rounding" in fits, bool(fits)
        if key not in self._layers:
            self._layers[key] = self._rounded(planned, entry, exit_, fits, factors)
        solved, lost = self._layers[key]
        if lost is None or "bias_correction" not in fits:
            return solved
        bias = lost if solved.bias is None else solved.bias + lost
        return replace(solved, bias=bias, methods=(*solved.methods, "bias_correction"))

    def _rounded(
        self,
        planned: LayerPlan,
        entry: SolvedSite | None,
        exit_: SolvedSite | None,
        fits: Methods,
        factors: _Factors,
    ) -> tuple[SolvedLayer, Array | None]:
        """The layer, and how much lower each of its output channels is on average."""
        layer, lost = planned.layer, None
        before, after = (site.transform if site else None for site in (entry, exit_))
        matrix = operands.transformed_matrix(layer, before, after)
        bias = operands.transformed_bias(layer, before, after)
        grid = _weight_grid(planned, matrix, bias, entry)
        rows = self._collector[Rows.of(planned)].read() if fits else np.zeros((0, 0))
        mean = rows.mean(0, keepdims=True) if len(rows) > 1 else np.full(1, np.nan)
        usable = bool(np.isfinite(mean).all())
        if compensated := usable and "rounding" in fits:
            codes = rounding.round_with_feedback(
                matrix, grid, _feedback(planned, rows, before, factors)
            )
        else:
            codes = rounding.round_to_nearest(matrix, grid)
        if usable:
            lost = _lost(layer, rows, mean, matrix, grid.decode(codes), entry)
        outliers = None
        if before is not None and len(before.outliers):
            outliers = operands.outlier_matrix(layer, before, after)
        applied = {
            "equalisation": bool(before or after),
            "outliers": outliers is not None,
            "rounding": compensated,
        }
        names = tuple(name for name, on in applied.items() if on)
        tensor, quality = (
            _as_tensor(layer.stored(codes), grid),
            _weight_sqnr_db(matrix, codes, grid),
        )
        return SolvedLayer(tensor, grid, bias, outliers, quality, names), lost


def _feedback(
    planned: LayerPlan, rows: Array, entry: Transform | None, known: _Factors
) -> rounding.Feedback:
    key = Rows.of(planned).key, planned.layer.groups, entry and entry.key
    if key not in known:
        known.clear()
        known[key] = rounding.factorise(operands.transformed_rows(planned.layer, rows, entry))
    return known[key]


def _key(site: SolvedSite | None) -> str | None:
    return site.transform.key if site and site.transform else None


def _weight_grid(
    planned: LayerPlan, matrix: Array, bias: Array | None, entry: SolvedSite | None
) -> rounding.WeightGrid:
    least = None
    # The runtime also turns some float biases into int32 itself.
    if bias is not None and entry is not None:
        least = np.abs(bias).reshape(len(matrix), -1) / (entry.grid.scale * _BIAS_LIMIT)
    return rounding.choose_grid(matrix, planned.weights, planned.layer.partners(), least)


def _lost(
    layer: Layer, rows: Array, mean: Array, matrix: Array, decoded: Array, entry: SolvedSite | None
) -> Array:
    """What to add to the bias, so that the layer is exact on flat areas or else on average.

    The average leaves out the rounding of activations, which has no mean outside flat areas.
    """
    flat = flat_row(rows) if entry else None
    exact = operands.transformed_rows(
        layer, mean if flat is None else flat[None], entry.transform if entry else None
    )
    seen = exact if entry is None or flat is None else entry.grid.snap(exact)
    return np.asarray(exact @ matrix - seen @ decoded).reshape(-1)


def _weight_sqnr_db(matrix: Array, codes: Array, grid: rounding.WeightGrid) -> float:
    some = ..., slice(None, None, max(1, matrix.shape[2] // _ERROR_COLUMNS))
    part = rounding.WeightGrid(grid.scale[some], grid.zero_point[some], grid.scheme, None)
    exact = matrix[some].astype(np.float64)
    noise = np.square(exact - part.decode(codes[some])).sum()
    return sqnr_db(float(np.square(exact).sum()), float(noise))


def _as_tensor(codes: Array, grid: rounding.WeightGrid) -> ir.TensorProtocol:
    tensor = integer_tensor(codes, grid.scheme.type.name)
    if tensor.nbytes < _STORED_FROM_BYTES:
        return tensor
    return storage.store([np.frombuffer(tensor.tobytes(), np.uint8)], tensor.dtype, codes.shape)


def integer_tensor(codes: Array, type_name: str) -> ir.TensorProtocol:
    """`codes` as a tensor of the named type, packed if that has four bits."""
    dtype = ir.DataType[type_name.upper()]
    return ir.Tensor(np.asarray(codes).astype(dtype.numpy(), copy=False), dtype)
