"""The first convolutions, which hold almost no weights and whose noise all others amplify."""

from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Excluding
from quantcli.quantize.plan.plan import Plan
from quantcli.targets.target import Target

_REASON = "it is in the float stem, where quantizing costs most accuracy and saves least"
_TINY = "it has no integer kernel, and too few weights to be worth rounding"
_TINY_WEIGHTS = 0.005
_BELOW_DB = 30.0
# Shares of the model's weights, and of its expected time.
_MOST_WEIGHTS, _MOST_TIME = 0.015, 0.02


class FloatStem(Excluding):
    def is_worth_trying(self, target: Target, db: float) -> bool:
        """Float layers may be slower, so they are only for a model that needs them."""
        return target.mixes_float and db < _BELOW_DB

    def exclude(self, draft: Plan, costs: Costs) -> dict[str, str]:
        stem = {}
        spare_time = _MOST_TIME * costs.total
        spare_weights = _MOST_WEIGHTS * sum(planned.layer.weights for planned in draft.layers)
        for planned in draft.layers:
            spare_time -= costs.of_float(planned)
            spare_weights -= planned.layer.weights
            if not (planned.layer.window and planned.input) or min(spare_time, spare_weights) < 0:
                break
            stem[planned.layer.name] = _REASON
        return stem | _tiny(draft) if stem else {}


def _tiny(draft: Plan) -> dict[str, str]:
    """Such as the ConvTranspose that ends a mask's decoder."""
    spare, found = _TINY_WEIGHTS * sum(planned.layer.weights for planned in draft.layers), {}
    for layer in (planned.layer for planned in reversed(draft.layers) if planned.at_load):
        if (spare := spare - layer.weights) >= 0:
            found[layer.name] = _TINY
    return found
