"""From a plan and statistics to every number in the quantized model. It names no method."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.numerics.arithmetic import INT8, INT32, QParams, qparams_for, sqnr_db
from quantcli.numerics.arrays import Array
from quantcli.quantize.methods import load_methods
from quantcli.quantize.methods.method import Correcting, Method, Problem, Rounding, Transforming
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer, TablePlan
from quantcli.quantize.solve.activations import Ranges, SolvedQuantizer
from quantcli.quantize.solve.tables import SolvedTable, solve_table
from quantcli.quantize.solve.weights import WeightQParams, round_to_nearest, weight_qparams
from quantcli.quantize.statistics.collect import Collector, Observing
from quantcli.quantize.statistics.requests import Request, Rows, Values
from quantcli.quantize.transforms import transform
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

_Ports = tuple[SolvedQuantizer | None, SolvedQuantizer | None]
# What each correcting method adds to the bias; None if it had nothing to go by.
_Corrections = dict[Method, Array | None]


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
    """Layers, tables and the heads with a static scale are keyed by name."""

    plan: Plan
    quantizers: dict[Quantizer, SolvedQuantizer]
    layers: dict[str, SolvedLayer]
    tables: dict[str, SolvedTable]
    heads: dict[str, QParams]


class Solver:
    """Solves plans over one set of statistics, and redoes only the parts that differ."""

    def __init__(self, collector: Collector, observing: Observing) -> None:
        self.collector, self.methods = collector, load_methods()
        self._threads, self._ranges = observing.runtime.cores, Ranges(collector, observing.seed)
        self._layers: dict[Hashable, tuple[SolvedLayer, _Corrections]] = {}
        self._tables: dict[Hashable, SolvedTable] = {}

    def requests(self, plan: Plan, names: Collection[str]) -> Iterator[Request[Any]]:
        """What the observers and these methods need from the first pass over the data."""
        yield from map(Values.of, plan.quantizers)
        yield from (Values(x) for planned in plan.tables for x in planned.static_heads.values())
        for name in sorted(names):
            yield from self.methods[name].statistics(plan)
        for planned in (x for x in plan.layers if x.layer.is_plain):
            if planned.input and planned.input.scheme.observer.name == "pact":
                yield Rows.of(planned)

    def solve(self, plan: Plan, names: Collection[str]) -> Solution:
        """The collector must have gathered the `requests`."""
        methods = [method for name, method in self.methods.items() if name in names]
        proposals: dict[Quantizer, Proposal] = {}
        for method in methods:
            if isinstance(method, Transforming):
                proposals |= method.transform(plan, self.collector, proposals)
        quantizers = self._ranges.solve(plan, proposals)
        # Layers that read one tensor, such as query, key and value, share a Hessian.
        groups = defaultdict(list)
        for planned in plan.layers:
            groups[planned.layer.input].append(planned)

        def solve_group(group: list[LayerPlan]) -> Iterator[tuple[str, SolvedLayer]]:
            memo: dict[Hashable, Any] = {}
            for planned in group:
                entry, exit_ = (
                    quantizers[x] if x else None for x in (planned.input, planned.output)
                )
                fits = methods if planned.is_adaptable and self.collector.has_data else ()
                yield planned.layer.name, self._layer(planned, (entry, exit_), fits, memo)

        layers: dict[str, SolvedLayer] = {}
        largest = max((planned.layer.weights for planned in plan.layers), default=0)
        workers = min(self._threads, _MOST_WORKERS, _WEIGHTS_IN_WORK // max(largest, 1))
        with step("Quantizing weights", len(plan.layers)) as advance:
            for solved in mapped(lambda x: dict(solve_group(x)), groups.values(), workers):
                layers |= solved
                advance(len(solved))
        heads = {
            name: qparams_for(x.low * _HEADROOM, x.high * _HEADROOM, INT8)
            for planned in plan.tables
            for name, tensor in planned.static_heads.items()
            if (x := self.collector[Values(tensor)]).finite and x.size
        }
        tables = {planned.table.name: self.table(planned) for planned in plan.tables}
        return Solution(plan, quantizers, layers, tables, heads)

    def table(self, planned: TablePlan) -> SolvedTable:
        if planned.key not in self._tables:
            self._tables[planned.key] = solve_table(planned)
        return self._tables[planned.key]

    def _layer(
        self,
        planned: LayerPlan,
        ports: _Ports,
        methods: Sequence[Method],
        memo: dict[Hashable, Any],
    ) -> SolvedLayer:
        rounding = next((x for x in reversed(methods) if isinstance(x, Rounding)), None)
        correcting = [method for method in methods if isinstance(method, Correcting)]
        transforms = (x and x.transform and x.transform.key for x in ports)
        key = (
            planned.layer.name,
            planned.weights,
            ports[0] and ports[0].qparams,
            *transforms,
            rounding,
        )
        if key not in self._layers or not self._layers[key][1].keys() >= set(correcting):
            self._layers[key] = self._rounded(planned, ports, rounding, correcting, memo)
        solved, corrections = self._layers[key]
        for method in correcting:
            if (lost := corrections[method]) is not None:
                bias = lost if solved.bias is None else solved.bias + lost
                solved = replace(solved, bias=bias, methods=(*solved.methods, method.name))
        return solved

    def _rounded(
        self,
        planned: LayerPlan,
        ports: _Ports,
        rounding: Rounding | None,
        correcting: list[Correcting],
        memo: dict[Hashable, Any],
    ) -> tuple[SolvedLayer, _Corrections]:
        layer, entry = planned.layer, ports[0].qparams if ports[0] else None
        before, after = (port.transform if port else None for port in ports)
        matrix = transform.transformed_matrix(layer, before, after)
        bias = transform.transformed_bias(layer, before, after)
        least = None
        if bias is not None and entry is not None:  # runtimes also turn float biases into int32
            least = np.abs(bias).reshape(len(matrix), -1) / (entry.scale * _BIAS_LIMIT)
        qparams = weight_qparams(matrix, planned.weights, layer.partners(), least)
        problem = Problem(planned, matrix, qparams, before, entry, self.collector, memo)
        names = [name for port in ports if port for name in port.methods]
        if rounding and problem.mean is not None:
            codes, names = rounding.round(problem), [*names, rounding.name]
        else:
            codes = round_to_nearest(matrix, qparams)
        outliers = None
        if before is not None and len(before.outliers):
            outliers = transform.outlier_matrix(layer, before, after)
        tensor, db = (
            _as_tensor(layer.stored(codes), qparams),
            _weight_sqnr_db(matrix, codes, qparams),
        )
        solved = SolvedLayer(tensor, qparams, bias, outliers, db, tuple(dict.fromkeys(names)))
        return solved, {
            x: None if problem.mean is None else x.correct(problem, codes) for x in correcting
        }


def _weight_sqnr_db(matrix: Array, codes: Array, qparams: WeightQParams) -> float:
    some = ..., slice(None, None, max(1, matrix.shape[2] // _ERROR_COLUMNS))
    part = WeightQParams(qparams.scale[some], qparams.zero_point[some], qparams.scheme, None)
    exact = matrix[some].astype(np.float64)
    noise = np.square(exact - part.decode(codes[some])).sum()
    return sqnr_db(float(np.square(exact).sum()), float(noise))


def _as_tensor(codes: Array, qparams: WeightQParams) -> ir.TensorProtocol:
    tensor = integer_tensor(codes, qparams.scheme.type.name)
    if tensor.nbytes < _STORED_FROM_BYTES:
        return tensor
    return storage.store([np.frombuffer(tensor.tobytes(), np.uint8)], tensor.dtype, codes.shape)


def integer_tensor(codes: Array, type_name: str) -> ir.TensorProtocol:
    """`codes` as a tensor of the named type, packed if that has four bits."""
    dtype = ir.DataType[type_name.upper()]
    return ir.Tensor(np.asarray(codes).astype(dtype.numpy(), copy=False), dtype)
