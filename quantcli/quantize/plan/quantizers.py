"""Turning what each node wants of its tensors into a set of quantizers."""

from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import cached_property

import numpy as np
import onnx_ir as ir

from quantcli.graph.activations import absorbed_clamp, demand_on
from quantcli.graph.edit import attribute, constant, sole_consumer
from quantcli.graph.folding import scaling, shifting
from quantcli.graph.layers.layer import is_weight
from quantcli.numerics.arrays import UNBOUNDED, Span
from quantcli.numerics.sets import connected
from quantcli.quantize.plan.plan import ActivationFormat, OperatorPlan, Quantizer
from quantcli.quantize.settings import Settings

_Key = tuple[ir.Value, ActivationFormat]


def _can_share(source: ActivationFormat | None, wanted: ActivationFormat) -> bool:
    return source is not None and (source.bits, source.kind) == (wanted.bits, wanted.kind)


class QuantizerTable:
    """Collects every `read` and `write`; the queries after that share quantizers where they can."""

    def __init__(
        self, settings: Settings, default: ActivationFormat | None, inner: Collection[ir.Value]
    ) -> None:
        self._target, self._default, self._inner = settings.target, default, inner
        self._all_ranked = settings.usage.channels_compete
        self._reads: dict[tuple[ir.Node, ir.Value], ActivationFormat] = {}
        self._writes: dict[ir.Node, ir.Value] = {}
        self._sources: dict[ir.Value, tuple[ActivationFormat, Span]] = {}
        self._axes: dict[ir.Value, set[int | None]] = defaultdict(set)
        self._operators: list[ir.Node] = []

    def read(
        self, node: ir.Node, value: ir.Value, format_: ActivationFormat, axis: int | None
    ) -> None:
        """`node` wants `value` quantized, and has its channels on `axis`."""
        self._reads[node, value] = format_
        self._axes[value].add(axis)

    def write(
        self, node: ir.Node, value: ir.Value, format_: ActivationFormat, axis: int | None
    ) -> None:
        """`node` produces `value` as integers."""
        value, clamp = absorbed_clamp(value)
        self._writes[node] = value
        self._sources[value] = format_, clamp
        self._axes[value].add(axis)

    def add_operators(self, operators: dict[ir.Node, ActivationFormat]) -> None:
        """Add integer operators, in graph order, after the layers."""
        for node, format_ in operators.items():
            if node.outputs[0] in self._sources:
                continue  # a Relu or Clip that its producer absorbs
            inputs = self._target.data_inputs(node).values()
            axis = self._axis_through(node, inputs)
            for value in inputs:
                self.read(node, value, format_, axis)
            if self._target.operators[node.op_type].gives_codes:
                self.write(node, node.outputs[0], format_, axis)
            self._operators.append(node)

    def _axis_through(self, node: ir.Node, inputs: Iterable[ir.Value]) -> int | None:
        axes = {axis for value in inputs for axis in self._axes[value] or {None}}
        traits = self._target.operators[node.op_type]
        # A stored constant would not be scaled with the other inputs.
        has_constant = traits.stores_constants and any(map(is_weight, node.inputs[:2]))
        if not traits.keeps_channels or len(axes) != 1 or has_constant:
            return None
        (axis,) = axes
        ranks = {None if value.shape is None else len(value.shape) for value in inputs}
        spatial = node.op_type.endswith("Pool") or node.op_type == "Resize"
        if (spatial and axis != 1) or (traits.variadic and len(ranks) != 1):
            return None
        return axis

    @cached_property
    def _source_formats(self) -> dict[ir.Value, ActivationFormat]:
        """A reader's own settings win over the producer's: they are about that reader's input."""
        formats = {value: format_ for value, (format_, _) in self._sources.items()}
        for (_, value), format_ in self._reads.items():
            if _can_share(formats.get(value), format_) and format_ != self._default:
                formats[value] = format_
        return formats

    def _key(self, value: ir.Value, format_: ActivationFormat) -> _Key:
        source = self._source_formats.get(value)
        return value, source if source is not None and _can_share(source, format_) else format_

    @cached_property
    def _quantizers(self) -> dict[_Key, Quantizer]:
        keys = [self._key(value, format_) for (_, value), format_ in self._reads.items()]
        quantizers = {}
        for value, format_ in (*keys, *self._source_formats.items()):
            at_source = self._source_formats.get(value) == format_
            axis = next(iter(axes)) if len(axes := self._axes[value]) == 1 else None
            demand = demand_on(value, axis, self._inner, format_.bits)
            quantizers[value, format_] = Quantizer(
                value.name or "",
                format_,
                at_source,
                axis,
                self._sources[value][1] if at_source else UNBOUNDED,
                replace(demand, ranked=demand.ranked or self._all_ranked),
                *self._added_nodes(value, axis, at_source),
                self._fixed(value, format_.bits) if at_source else None,
            )
        return quantizers

    def _fixed(self, value: ir.Value, bits: int) -> Span | None:
        node = value.producer()
        if node is None or (traits := self._target.operators.get(node.op_type)) is None:
            return None
        if traits.fixed:
            low, high = traits.fixed
            return low, high - (high - low) / 2**bits
        # Codes that are passed on from a table must span its rows that calibration never read.
        table = constant(node.inputs[0]) if traits.passes_codes else None
        return None if table is None else (float(table.min()), float(table.max()))

    def _added_nodes(self, value: ir.Value, axis: int | None, at_source: bool) -> tuple[int, int]:
        if at_source:
            floats = (node for node in value.consumers() if (node, value) not in self._reads)
            restored = value.is_graph_output() or any(x.op_type != "Shape" for x in floats)
            return (1, 2) if restored else (0, 0)
        if axis is None or not value.shape or not isinstance(width := value.shape[axis], int):
            return 1, 2
        ones = np.ones((width, *(1,) * (len(value.shape) - 1 - axis % len(value.shape))))
        if scaling(value, ones, readers=len(value.uses())) is None or any(
            (n, value) not in self._reads for n in value.consumers()
        ):
            return 1, 2
        return 0, int(shifting(value, ones, readers=len(value.uses())) is None)

    def quantizers(self) -> tuple[Quantizer, ...]:
        return tuple(self._quantizers.values())

    def input_of(self, node: ir.Node, value: ir.Value) -> Quantizer | None:
        format_ = self._reads.get((node, value))
        return None if format_ is None else self._quantizers[self._key(value, format_)]

    def output_of(self, node: ir.Node) -> Quantizer | None:
        value = self._writes.get(node)
        return None if value is None else self._quantizers[value, self._source_formats[value]]

    def _inputs_of(self, node: ir.Node) -> dict[int, Quantizer]:
        return {
            index: self._quantizers[self._key(value, self._reads[node, value])]
            for index, value in self._target.data_inputs(node).items()
        }

    def operator_plans(self) -> tuple[OperatorPlan, ...]:
        plans = []
        for node in self._operators:
            output, shape = self.output_of(node), node.outputs[0].shape
            axis = None if output is None else output.axis
            joins = False
            if node.op_type == "Concat" and axis is not None:
                along = attribute(node, "axis")
                if shape is not None:
                    joins = along % len(shape) == axis % len(shape)
                elif not (joins := along == axis):
                    axis = None
            inputs = self._inputs_of(node)
            plans.append(
                OperatorPlan(node.name or "", node.op_type, inputs, output, axis is not None, joins)
            )
        return tuple(plans)

    def ties(self) -> tuple[tuple[Quantizer, ...], ...]:
        """Codes pass unchanged through shape operators, and into a Concat that alone reads them."""
        links, joins = [], []
        for node in self._operators:
            output, inputs = self.output_of(node), self._inputs_of(node)
            if output is None or not inputs:
                continue
            if self._target.operators[node.op_type].passes_codes:
                links.append([output, inputs[0]])
            elif node.op_type == "Concat":
                given = self._target.data_inputs(node)
                joins += [[output, inputs[i]] for i, value in given.items() if sole_consumer(value)]
        passing = connected(self.quantizers(), links)
        fixed = {x for tied in passing if any(each.fixed for each in tied) for x in tied}
        links += [join for join in joins if join[1] not in fixed]
        return tuple(connected(self.quantizers(), links))
