"""How long a plan is expected to run. No clock is read, so the same inputs give the same bytes.

The target states the costs, and sums are over the calibration data.
"""

import math
from dataclasses import replace
from functools import cached_property

from quantcli.numerics.statistics import Histogram, Limits
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Extremes, Values
from quantcli.targets.scheme import FLOAT_COST, INTEGER_COST, LayerCost

# The fast depthwise kernels take so many channels at a time.
_ALIGNED = 16


class Costs:
    """`plan` is the whole model's, so prices stay the same while a search tries parts of it."""

    def __init__(self, plan: Plan, collector: Collector) -> None:
        self._plan, self._collector, self.usage = plan, collector, plan.usage
        self._nodes = plan.target.node_cost

    @cached_property
    def average_layer(self) -> float:
        """On integers, with its share of the conversions. Added nodes are priced against it."""
        plan = self._plan
        self._collector.gather(map(Values.of, plan.quantizers))
        layers = sum(
            self._arithmetic(x, INTEGER_COST) if x.entry else self._node(0, 0) for x in plan.layers
        )
        # A tensor that passes from one integer kernel to the next is not converted.
        converted = (x for x in plan.quantizers if x.nodes_to_scale or not x.at_source)
        # A conversion comes with a float operator, which takes about as long.
        total = layers + 2 * sum(map(self.of_conversion, converted)) + 1
        return total / max(len(plan.layers), 1)

    def count_inputs(self, plan: Plan) -> None:
        """Find the sizes of the inputs that have no quantizer, for `of_layer`."""
        plain = [planned for planned in plan.layers if planned.layer.is_plain]
        self._collector.gather(_input_of(planned) for planned in plain if planned.entry is None)

    def of_layer(self, planned: LayerPlan, cost: LayerCost) -> float:
        """Of a layer on a kernel with this cost, as the model will be run."""
        layer, rows = planned.layer, self._rows(planned)
        runs: float = self._seen(planned).batches if layer.is_plain else self._collector.runs
        if self.usage.rows_per_run is not None:
            runs = max(runs, rows / self.usage.rows_per_run)
        if layer.is_depthwise and layer.groups % _ALIGNED:
            cost = replace(cost, depthwise_product=cost.depthwise_product * cost.unaligned)
        taps = rows * layer.taps * cost.tap if layer.window else 0
        return self._arithmetic(planned, cost) + taps + runs * layer.weights * cost.weight

    def of_conversion(self, quantizer: Quantizer) -> float:
        """Of one QuantizeLinear or DequantizeLinear on this tensor."""
        seen = self._collector[Values.of(quantizer)]
        return seen.size * self._nodes.conversion + seen.batches * self._nodes.call

    def of_unfused(self, planned: LayerPlan) -> float:
        """Of the operators that read an integer layer, and that a float kernel would take in."""
        costs = self._plan.target.unfused_costs
        readers = planned.layer.output.consumers() if planned.layer.window else ()
        return sum(
            self._node(self._outputs(planned), costs[x.op_type])
            for x in readers
            if x.op_type in costs
        )

    def of_layout(self, planned: LayerPlan) -> float:
        """Of moving a convolution's input between the layouts of integer and float kernels."""
        return self._seen(planned).size * self._nodes.layout if planned.layer.is_plain else 0.0

    def of_passes(self, quantizer: Quantizer, count: int) -> float:
        """Of so many Mul or Add nodes on this tensor."""
        return count * self._pass(self._values(quantizer)) if count else 0.0

    def of_rotation(self, quantizer: Quantizer, group: int) -> float:
        """Of a Mul, and a float product with so many inputs between two Reshapes."""
        product = self._float_product(self._values(quantizer), group)
        return self.of_passes(quantizer, quantizer.nodes_to_scale) + product + 2 * self._node(0, 0)

    def of_bypass(self, planned: LayerPlan, channels: int) -> float:
        """Of multiplying so many of the layer's input channels in float, and adding the result."""
        outputs = self._outputs(planned)
        return self._float_product(outputs, channels) + self._pass(outputs)

    def _values(self, quantizer: Quantizer) -> int:
        return self._collector[Values.of(quantizer)].size

    def _seen(self, planned: LayerPlan) -> Histogram | Limits:
        """A layer's input, which inside a Loop is seen many times in a run."""
        if planned.entry is None:
            return self._collector[_input_of(planned)]
        return self._collector[Values.of(planned.entry)]

    def _rows(self, planned: LayerPlan) -> float:
        """How many the layer multiplies by its matrix; none, if it has no plain matrix."""
        layer = planned.layer
        if not layer.is_plain:
            return 0.0
        strides = math.prod(layer.window.strides) if layer.window else 1
        return self._seen(planned).size / (layer.depth * layer.groups / layer.taps) / strides

    def _outputs(self, planned: LayerPlan) -> float:
        return self._rows(planned) * planned.layer.weights / planned.layer.depth

    def _arithmetic(self, planned: LayerPlan, cost: LayerCost) -> float:
        product = cost.depthwise_product if planned.layer.is_depthwise else cost.product
        return self._node(self._outputs(planned), planned.layer.depth * product + cost.output)

    def _float_product(self, outputs: float, depth: int) -> float:
        if math.isinf(self._nodes.float_pass):
            return math.inf
        return self._node(outputs, depth * FLOAT_COST.product + FLOAT_COST.output)

    def _pass(self, values: float) -> float:
        return self._node(max(values, 1), self._nodes.float_pass)

    def _node(self, values: float, each: float) -> float:
        return values * each + self._collector.runs * self._nodes.call


def _input_of(planned: LayerPlan) -> Extremes:
    return Extremes(planned.layer.input.name or "")
