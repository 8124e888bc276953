"""How long a plan is expected to run. No clock is read, so the same inputs give the same bytes.

The target states the costs, and sums are over the calibration data.
"""

import math
from functools import cached_property

from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Extremes, Values
from quantcli.targets.scheme import FLOAT_COST, INTEGER_COST, LayerCost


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
        runs: float = self._collector.runs
        if self.usage.rows_per_run is not None:
            runs = max(runs, self._rows(planned) / self.usage.rows_per_run)
        return self._arithmetic(planned, cost) + runs * planned.layer.weights * cost.weight

    def of_conversion(self, quantizer: Quantizer) -> float:
        """Of one QuantizeLinear or DequantizeLinear on this tensor."""
        return self._node(self._values(quantizer), self._nodes.conversion)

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

    def _rows(self, planned: LayerPlan) -> float:
        """How many the layer multiplies by its matrix; none, if it has no plain matrix."""
        layer = planned.layer
        if not layer.is_plain:
            return 0.0
        if planned.entry is None:
            values = self._collector[_input_of(planned)].size
        else:
            values = self._values(planned.entry)
        strides = math.prod(layer.window.strides) if layer.window else 1
        return values / (layer.depth * layer.groups / layer.taps) / strides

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
