"""The first convolutions, which hold almost no weights and whose noise all others amplify."""

import math

from quantcli.quantize.methods.method import Excluding
from quantcli.quantize.plan.plan import LayerPlan, Plan
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Values
from quantcli.targets.target import Target

_REASON = "it is in the float stem, where quantizing costs most accuracy and saves least"
_BELOW_DB = 30.0
_MOST_WEIGHTS, _MOST_WORK = 0.02, 0.06
# Where float operators follow, a layer in float also saves the conversions around it.
_COST_AMONG_FLOATS = 1 / 3


class FloatStem(Excluding):
    """Float layers may be slower, so they are only for a model that needs them."""

    least_gain_db = 0.5

    def is_worth_trying(self, target: Target, db: float) -> bool:
        return target.mixes_float and db < _BELOW_DB

    def exclude(self, draft: Plan, collector: Collector) -> dict[str, str]:
        return dict.fromkeys(_stem(draft, collector), _REASON)


def _stem(plan: Plan, collector: Collector) -> list[str]:
    """The leading Convs that together hold few of the weights and do little of the work."""
    work = [_products(planned, collector) for planned in plan.layers]
    spare_work = _MOST_WORK * sum(work)
    spare_weights = _MOST_WEIGHTS * sum(planned.layer.weights for planned in plan.layers)
    among_integers = {x.input for x in plan.layers}
    among_integers |= {
        quantizer for operator in plan.operators for quantizer in operator.inputs.values()
    }
    stem = []
    for planned, products in zip(plan.layers, work, strict=True):
        spare_work -= products * (1 if planned.output in among_integers else _COST_AMONG_FLOATS)
        spare_weights -= planned.layer.weights
        if planned.layer.op_type != "Conv" or not products or min(spare_work, spare_weights) < 0:
            break
        stem.append(planned.layer.name)
    return stem


def _products(planned: LayerPlan, collector: Collector) -> float:
    """About how many multiplications the layer did on the calibration data."""
    layer = planned.layer
    if planned.input is None or not layer.is_plain:
        return 0.0
    channels = layer.depth * layer.groups / layer.taps
    strides = math.prod(layer.window.strides) if layer.window else 1
    return collector[Values.of(planned.input)].size / channels / strides * layer.weights
