"""From a plan and statistics to every number in the quantized model. It names no method."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.arithmetic import INT8, INT32, QParams, qparams_for, sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.cost import Costs
from quantcli.quantize.methods import load_methods
from quantcli.quantize.methods.method import (
    Correcting,
    Fitting,
    Inputs,
    Method,
    Problem,
    Refitting,
    Rounding,
    Transforming,
)
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer, TablePlan
from quantcli.quantize.solve.activations import Ranges, SolvedQuantizer
from quantcli.quantize.solve.split import Head
from quantcli.quantize.solve.tables import SolvedTable, solve_table
from quantcli.quantize.solve.weights import WeightQParams, round_to_nearest, weight_qparams
from quantcli.quantize.statistics.collect import Collector, Observing
from quantcli.quantize.statistics.requests import Request, Rows, Values
from quantcli.quantize.transforms import transform
from quantcli.quantize.transforms.flat import flat_row
from quantcli.quantize.transforms.proposal import Proposal
from quantcli.system.progress import step
from quantcli.system.threads import mapped

# Each worker holds a few copies of one weight, and its Hessian.
_MOST_WORKERS, _WEIGHTS_IN_WORK = 8, 1 << 24
# The accumulator adds the products to the bias, so half of int32 is kept free for them.
_BIAS_LIMIT = INT32.high // 2
_STORED_FROM_BYTES = 1 << 16
_ERROR_COLUMNS = 64
# A tied head's input gets 14 bits, so it can spare one for values larger than those seen.
_HEADROOM = 2.0
_HEAD_ROWS = 4096

_Quantizers = dict[Quantizer, SolvedQuantizer]


@dataclass(frozen=True)
class SolvedLayer:
    """A layer's weight as it will be stored, and its bias in float."""

    codes: ir.TensorProtocol
    qparams: WeightQParams
    bias: Array | None
    outlier_weight: Array | None
    sqnr_db: float
    methods: tuple[str, ...]


@dataclass(frozen=True)
class Solution:
    """Layers, tables and the heads with a static scale are keyed by label or name."""

    plan: Plan
    quantizers: dict[Quantizer, SolvedQuantizer]
    layers: dict[str, SolvedLayer]
    tables: dict[str, SolvedTable]
    heads: dict[str, QParams]


class Solver:
    """Solves plans over one set of statistics, and redoes only the parts that differ."""

    def __init__(self, collector: Collector, costs: Costs, observing: Observing) -> None:
        self.collector, self.costs, self.methods = collector, costs, load_methods()
        self._threads, self._ranges = observing.runtime.cores, Ranges(collector, observing.seed)
        self._layers: dict[Hashable, SolvedLayer] = {}
        self._tables: dict[Hashable, SolvedTable] = {}

    def requests(self, plan: Plan, names: Collection[str]) -> Iterator[Request[Any]]:
        """What the observers and these methods need from the first pass over the data."""
        yield from map(Values.of, plan.quantizers)
        yield from (Values(x) for planned in plan.tables for x in planned.static_heads.values())
        yield from (_hidden_rows(planned) for planned in plan.tables if planned.hidden)
        for name in sorted(names):
            yield from self.methods[name].statistics(plan)
        for planned in (x for x in plan.layers if x.layer.is_plain):
            if planned.input and planned.input.format.observer.name == "pact":
                yield Rows.of(planned)

    def solve(self, plan: Plan, names: Collection[str]) -> Solution:
        """The collector must have gathered the `requests`. Layers to be refitted are left out."""
        methods = [method for name, method in self.methods.items() if name in names]
        proposals: dict[Quantizer, Proposal] = {}
        for method in methods:
            if isinstance(method, Transforming):
                proposals |= method.transform(plan, self.collector, self.costs, proposals)
        quantizers = self._ranges.solve(plan, proposals)
        quantizers |= {own: quantizers[leading] for own, leading in plan.twins.items()}
        wanted = [method for method in methods if not isinstance(method, Refitting)]
        refitting = [x for x in methods if isinstance(x, Refitting) and self.collector.has_data]
        apart = [
            x for x in plan.layers if not any(y.takes(plan, x.twin_of or x) for y in refitting)
        ]
        layers = self._apart(apart, quantizers, wanted) if apart else {}
        heads = {
            name: qparams_for(x.low * _HEADROOM, x.high * _HEADROOM, INT8)
            for planned in plan.tables
            for name, tensor in planned.static_heads.items()
            if (x := self.collector[Values(tensor)]).finite and x.size
        }
        tables = {planned.table.name: self.table(planned, names) for planned in plan.tables}
        return Solution(plan, quantizers, layers, tables, heads)

    def table(self, planned: TablePlan, names: Collection[str] = ()) -> SolvedTable:
        """Only a split one depends on the data, and on the methods."""
        is_split = planned.settings.codec == "split"
        rounding = _rounding([self.methods[x] for x in names if is_split])
        if (key := (planned.key, rounding)) not in self._tables:
            head = None
            if is_split:
                self.collector.gather([request := _hidden_rows(planned)])
                head = Head(self.collector[request].read(), rounding, self._threads)
            self._tables[key] = solve_table(planned, head)
        return self._tables[key]

    def _apart(
        self, plans: Sequence[LayerPlan], quantizers: _Quantizers, methods: Sequence[Method]
    ) -> dict[str, SolvedLayer]:
        # Layers that read one tensor, such as query, key and value, share a Hessian.
        groups = defaultdict(list)
        for planned in (x for x in plans if not x.twin_of):
            groups[planned.layer.input].append(planned)

        def solve_group(group: list[LayerPlan]) -> dict[str, SolvedLayer]:
            inputs = self.inputs_of(quantizers, methods, 1 if workers > 1 else self._threads)
            return {x.layer.label: self.layer(x, quantizers, methods, inputs) for x in group}

        layers: dict[str, SolvedLayer] = {}
        largest = max((planned.layer.weights for planned in plans), default=0)
        workers = min(self._threads, _MOST_WORKERS, _WEIGHTS_IN_WORK // max(largest, 1))
        with step("Quantizing weights", len(plans)) as advance:
            for solved in mapped(solve_group, groups.values(), workers):
                layers |= solved
                advance(len(solved))
        return layers | of_twins(plans, layers)

    def inputs_of(
        self,
        quantizers: _Quantizers,
        methods: Sequence[Method],
        threads: int,
        seen: Callable[[LayerPlan], Array | None] = lambda _: None,
    ) -> "InputsOf":
        """A source of layers' input rows, which remembers the last. `seen` gives [R, G * K]."""
        known: dict[Hashable, Inputs | None] = {}
        corrects = any(isinstance(method, Correcting) for method in methods)

        def read(planned: LayerPlan) -> Inputs | None:
            layer, request = planned.layer, Rows.of(planned)
            centred = corrects and planned.takes_bias
            if (key := (request.key, layer.groups, planned.entry, centred)) not in known:
                known.clear()
                rows, known[key] = self.collector[request].read(), None
                if len(rows) > 1 and np.isfinite(rows.sum()):
                    entry = quantizers[planned.entry].transform if planned.entry else None
                    real, flat = seen(planned), flat_row(rows)
                    known[key] = Inputs(
                        transform.transformed_rows(layer, rows, entry),
                        None if real is None else transform.transformed_rows(layer, real, None),
                        None
                        if flat is None
                        else transform.transformed_rows(layer, flat[None], entry),
                        centred,
                        threads,
                        planned.is_among_4_bit_weights,
                    )
            return known[key]

        return read

    def layer(
        self,
        planned: LayerPlan,
        quantizers: _Quantizers,
        methods: Sequence[Method],
        inputs: "InputsOf",
    ) -> SolvedLayer:
        """What does not depend on other layers is remembered."""
        entry, exit_ = (quantizers[x] if x else None for x in (planned.entry, planned.output))
        fits = tuple(
            x
            for x in methods
            if isinstance(x, Fitting) and planned.is_adaptable and self.collector.has_data
            if planned.takes_bias or isinstance(x, Refitting) or not isinstance(x, Correcting)
        )
        if any(isinstance(method, Refitting) for method in fits):
            return _solved(planned, entry, exit_, fits, inputs(planned))
        transforms = (x and x.transform and x.transform.key for x in (entry, exit_))
        key = planned.layer.label, planned.weights, entry and entry.qparams, *transforms, fits
        if key not in self._layers:
            self._layers[key] = _solved(
                planned, entry, exit_, fits, inputs(planned) if fits else None
            )
        return self._layers[key]


InputsOf = Callable[[LayerPlan], Inputs | None]


def of_twins(plans: Sequence[LayerPlan], layers: dict[str, SolvedLayer]) -> dict[str, SolvedLayer]:
    return {x.layer.label: layers[x.twin_of.layer.label] for x in plans if x.twin_of}


def _hidden_rows(planned: TablePlan) -> Rows:
    return Rows(planned.hidden or "", None, _HEAD_ROWS)


def _solved(
    planned: LayerPlan,
    entry: SolvedQuantizer | None,
    exit_: SolvedQuantizer | None,
    methods: Sequence[Method],
    inputs: Inputs | None,
) -> SolvedLayer:
    layer, names = planned.layer, [name for port in (entry, exit_) if port for name in port.methods]
    before, after = (port.transform if port else None for port in (entry, exit_))
    matrix = wanted = transform.transformed_matrix(layer, before, after)
    bias = transform.transformed_bias(layer, before, after)
    problem, grid = None, entry.qparams if entry and planned.input else None
    if inputs is None:
        methods = ()
    else:
        problem = Problem(planned, matrix, bias, grid, after, inputs)
        methods = [x for x in methods if inputs.seen is not None or not isinstance(x, Refitting)]
    for method in methods:
        if problem and isinstance(method, Refitting):
            wanted = method.refit(problem)
    least = None
    if bias is not None and grid is not None:  # runtimes also turn float biases into int32
        least = np.abs(bias).reshape(len(matrix), -1) / (grid.scale * _BIAS_LIMIT)
    rounding, importance = _rounding(methods), None
    if problem and rounding and planned.weights.block_size:
        importance = rounding.importance(layer.depth, problem.hessians())
    threads = inputs.threads if inputs else 1
    qparams = weight_qparams(wanted, planned.weights, layer.partners(), least, importance, threads)
    if problem and rounding:
        codes = rounding.round(wanted, qparams, problem.hessians())
    else:
        codes = round_to_nearest(wanted, qparams)
    correcting = [x for x in methods if isinstance(x, Correcting) and planned.takes_bias]
    if problem and correcting:
        rounded, lost = qparams.decode(codes), np.zeros_like(matrix[:, :1])
        for corrector in correcting:
            lost = corrector.correct(problem, rounded, lost)
        bias = lost.reshape(-1) + (0 if bias is None else bias)
    names += [method.name for method in methods]
    outliers = None
    if before is not None and len(before.outliers):
        outliers = transform.outlier_matrix(layer, before, after)
    tensor, db = _as_tensor(layer.stored(codes), qparams), _weight_sqnr_db(wanted, codes, qparams)
    return SolvedLayer(tensor, qparams, bias, outliers, db, tuple(dict.fromkeys(names)))


def _rounding(methods: Sequence[Method]) -> Rounding | None:
    return next((x for x in reversed(methods) if isinstance(x, Rounding)), None)


def _weight_sqnr_db(matrix: Array, codes: Array, qparams: WeightQParams) -> float:
    some = ..., slice(None, None, max(1, matrix.shape[2] // _ERROR_COLUMNS))
    part = WeightQParams(qparams.scale[some], qparams.zero_point[some], qparams.format, None)
    exact = matrix[some].astype(np.float64)
    noise = np.square(exact - part.decode(codes[some])).sum()
    return sqnr_db(float(np.square(exact).sum()), float(noise))


def _as_tensor(codes: Array, qparams: WeightQParams) -> ir.TensorProtocol:
    tensor = integer_tensor(codes, qparams.format.type.name)
    if tensor.nbytes < _STORED_FROM_BYTES:
        return tensor
    return storage.store([np.frombuffer(tensor.tobytes(), np.uint8)], tensor.dtype, codes.shape)


def integer_tensor(codes: Array, type_name: str) -> ir.TensorProtocol:
    """`codes` as a tensor of the named type, packed if that has four bits."""
    dtype = ir.DataType[type_name.upper()]
    return ir.Tensor(np.asarray(codes).astype(dtype.numpy(), copy=False), dtype)
