"""How long a plan is expected to run. No clock is read, so the same inputs give the same bytes.

The unit is one 8-bit multiplication of a large convolution, and sums are over the calibration data.
`python -m benchmarks.costs` measures the constants. These lie between those of processors with VNNI
and without it, where float is relatively faster.
"""

import math
from functools import cached_property

from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Values

# For each multiplication, for each in a depthwise Conv, and for each output.
_INTEGER, _FLOAT = (1, 10, 30), (3, 10, 30)
# For each value that is quantized or dequantized, and each that a Mul or Add passes over.
_CONVERSION, _PASS = 45, 100
# For each call of any node.
_CALL = 150_000


class Costs:
    """`plan` is the whole model's, so prices stay the same while a search tries parts of it."""

    def __init__(self, plan: Plan, collector: Collector) -> None:
        self._plan, self._collector, self.decodes = plan, collector, plan.decodes

    @cached_property
    def total(self) -> float:
        self._collector.gather(map(Values.of, self._plan.quantizers))
        layers = sum(self._layer(planned, _INTEGER) for planned in self._plan.layers)
        # A conversion comes with a float operator, which takes about as long.
        return layers + 2 * sum(map(self._conversion, self._plan.quantizers)) + 1

    @property
    def average_layer(self) -> float:
        return self.total / max(len(self._plan.layers), 1)

    def _values(self, quantizer: Quantizer) -> int:
        return self._collector[Values.of(quantizer)].size

    def _outputs(self, planned: LayerPlan) -> float:
        layer = planned.layer
        if planned.entry is None or not layer.is_plain:
            return 0.0
        places = self._values(planned.entry) / (layer.depth * layer.groups / layer.taps)
        strides = math.prod(layer.window.strides) if layer.window else 1
        return places / strides * layer.weights / layer.depth

    def _node(self, values: float, each: float) -> float:
        return values * each + self._collector.runs * _CALL

    def _layer(self, planned: LayerPlan, prices: tuple[int, int, int]) -> float:
        product = prices[1] if planned.layer.is_depthwise else prices[0]
        return self._node(self._outputs(planned), planned.layer.depth * product + prices[2])

    def _conversion(self, quantizer: Quantizer | None) -> float:
        """Nothing, for a tensor that passes from one integer kernel to the next."""
        if quantizer is None or (quantizer.at_source and not quantizer.nodes_to_scale):
            return 0.0
        return self._node(self._values(quantizer), _CONVERSION)

    def of_float(self, planned: LayerPlan) -> float:
        """What computing this layer in float adds, less the conversions that then go."""
        saved = self._conversion(planned.input) + self._conversion(planned.output)
        return self._layer(planned, _FLOAT) - self._layer(planned, _INTEGER) - saved

    def of_passes(self, quantizer: Quantizer, count: int) -> float:
        """Of so many Mul or Add nodes on this tensor."""
        if count and self._plan.target.all_integer:
            return math.inf
        return count * self._node(self._values(quantizer), _PASS)

    def of_rotation(self, quantizer: Quantizer, group: int) -> float:
        """Of a Mul, and a float product with so many inputs between two Reshapes."""
        product = self._node(self._values(quantizer), group * _FLOAT[0] + _FLOAT[2])
        return self.of_passes(quantizer, quantizer.nodes_to_scale) + product + 2 * self._node(0, 0)

    def of_bypass(self, planned: LayerPlan, channels: int) -> float:
        """Of multiplying so many of the layer's input channels in float, and adding the result."""
        outputs = self._outputs(planned)
        return self._node(outputs, channels * _FLOAT[0] + _FLOAT[2]) + self._node(outputs, _PASS)
