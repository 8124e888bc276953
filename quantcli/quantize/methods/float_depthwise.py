"""Depthwise convolutions between float operators, as in MobileNetV3.

Each would need two quantizers of its own, which add noise and take longer than the layer does.
"""

from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Excluding
from quantcli.quantize.plan.plan import Plan
from quantcli.targets.target import Target

_REASON = "it is a depthwise Conv between float operators, and faster in float"
_MOST_WEIGHTS = 0.03


class FloatDepthwise(Excluding):
    def is_worth_trying(self, target: Target, db: float) -> bool:
        return target.mixes_float

    def exclude(self, draft: Plan, costs: Costs) -> dict[str, str]:
        spare = _MOST_WEIGHTS * sum(planned.layer.weights for planned in draft.layers)
        on_integers, found = draft.read_on_integers, {}
        for planned in draft.layers:
            alone = (
                planned.input and not planned.input.at_source and planned.output not in on_integers
            )
            if alone and planned.layer.is_depthwise and planned.layer.weights <= spare:
                spare -= planned.layer.weights
                found[planned.layer.name] = _REASON
        return found
