"""From a plan and statistics to every number in the quantized model."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.calibration import equalisation, operands, rounding
from quantcli.calibration.collect import Collector
from quantcli.calibration.grids import SolvedSite, second_pass, solve_sites
from quantcli.calibration.plan import LayerPlan, Plan, Site
from quantcli.calibration.requests import Request, Rows, Values
from quantcli.calibration.transform import Transform
from quantcli.core.arithmetic import INT32, sqnr_db
from quantcli.core.progress import track
from quantcli.core.samples import Array
from quantcli.graph import storage

Methods = frozenset[str]
# The accumulator adds the products to the bias, so half of int32 is kept free for them.
_BIAS_LIMIT = INT32.high // 2
_STORED_FROM_BYTES = 1 << 20
_MEAN_ROWS = 512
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


def requests(plan: Plan, methods: Methods) -> Iterator[Request[Any]]:
    """What `methods` need from the first pass over the data."""
    yield from map(Values.of, plan.sites)
    if "equalisation" in methods:
        yield from equalisation.requests(plan).values()
    fits = bool(methods & {"rounding", "bias_correction"})
    for planned in plan.layers:
        learns = planned.input is not None and planned.input.scheme.observer.name == "pact"
        if planned.layer.is_plain and (fits or learns):
            yield Rows.of(planned)


class Solver:
    """Solves plans over one set of statistics, and redoes only the layers that differ."""

    def __init__(self, collector: Collector, seed: int) -> None:
        self._collector, self._seed = collector, seed
        self._transforms: dict[Any, dict[Site, equalisation.Equalised]] = {}
        self._layers: dict[Any, SolvedLayer] = {}
        self._feedback: tuple[Any, rounding.Feedback] | None = None

    def solve(self, plan: Plan, methods: Methods) -> Solution:
        if self._collector.has_data:
            self._collector.gather(requests(plan, methods))
        transforms = self._equalised(plan, "outliers" in methods) if "equalisation" in methods else {}
        sites = solve_sites(plan, self._collector, transforms, self._seed)
        layers = {}
        for planned in track(plan.layers, "Quantizing weights"):
            entry, exit_ = (site and sites[site] for site in (planned.input, planned.output))
            fits = methods & {"rounding", "bias_correction"}
            if not planned.is_adaptable or not self._collector.has_data:
                fits = frozenset()
            key = planned.layer.name, planned.weights, planned.integer_bias, fits
            full_key = key, entry and entry.grid, _key(entry), _key(exit_)
            if full_key not in self._layers:
                self._layers[full_key] = self._solve_layer(planned, entry, exit_, fits)
            layers[planned.layer.name] = self._layers[full_key]
        self._feedback = None
        return Solution(plan, sites, layers)

    def _equalised(self, plan: Plan, outliers: bool) -> dict[Site, equalisation.Equalised]:
        key = plan.sites, tuple((x.layer.name, x.weights) for x in plan.layers), outliers
        if key not in self._transforms:
            transforms = equalisation.equalise(plan, self._collector, outliers)
            self._collector.gather(second_pass(transforms))
            self._transforms[key] = transforms
        return self._transforms[key]

    def _solve_layer(
        self, planned: LayerPlan, entry: SolvedSite | None, exit_: SolvedSite | None, fits: Methods
    ) -> SolvedLayer:
        layer = planned.layer
        before, after = (site.transform if site else None for site in (entry, exit_))
        matrix = operands.transformed_matrix(layer, before, after)
        bias = operands.transformed_bias(layer, before, after)
        grid = _weight_grid(planned, matrix, bias, entry)
        rows = self._collector[Rows.of(planned)].read() if fits else np.zeros(0)
        fits = fits if len(rows) > 1 else frozenset()
        if "rounding" in fits:
            codes = rounding.round_with_feedback(matrix, grid, self._factors(planned, rows, before))
        else:
            codes = rounding.round_to_nearest(matrix, grid)
        if "bias_correction" in fits:
            some = operands.transformed_rows(layer, rows[:: -(-len(rows) // _MEAN_ROWS)], before)
            lost = _mean_error(some, matrix, grid.decode(codes), entry)
            bias = lost if bias is None else bias + lost
        outliers = None
        if before is not None and len(before.outliers):
            outliers = operands.outlier_matrix(layer, before, after)
        applied = {"equalisation": bool(before or after), "outliers": outliers is not None}
        return SolvedLayer(
            _as_tensor(layer.stored(codes), grid),
            grid,
            bias,
            outliers,
            _weight_sqnr_db(matrix, codes, grid),
            (*(name for name, on in applied.items() if on), *sorted(fits)),
        )

    def _factors(self, planned: LayerPlan, rows: Array, entry: Transform | None) -> rounding.Feedback:
        """Neighbours that read one tensor, such as query, key and value, share the work."""
        key = Rows.of(planned).key, planned.layer.groups, entry and entry.key
        if self._feedback is None or self._feedback[0] != key:
            self._feedback = None
            moments_of = operands.transformed_rows(planned.layer, rows, entry)
            self._feedback = key, rounding.factorise(moments_of)
        return self._feedback[1]


def _key(site: SolvedSite | None) -> str | None:
    return site.transform.key if site and site.transform else None


def _weight_grid(
    planned: LayerPlan, matrix: Array, bias: Array | None, entry: SolvedSite | None
) -> rounding.WeightGrid:
    least = None
    if planned.integer_bias and bias is not None and entry is not None:
        least = np.abs(bias).reshape(len(matrix), -1) / (entry.grid.scale * _BIAS_LIMIT)
    return rounding.choose_grid(matrix, planned.weights, planned.layer.partners(), least)


def _mean_error(rows: Array, matrix: Array, decoded: Array, entry: SolvedSite | None) -> Array:
    """How much lower the quantized layer's output is on average, for each output channel."""
    seen = rows if entry is None else entry.grid.snap(rows)
    exact, actual = (x.mean(1, keepdims=True) for x in (rows, seen))
    return np.asarray(exact @ (matrix - decoded) + (exact - actual) @ decoded).reshape(-1)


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
