"""The parts of a plan that the statistics rule out."""

from collections.abc import Iterable

from quantcli.calibration.collect import Collector
from quantcli.calibration.plan import OperatorPlan, Plan, Site
from quantcli.calibration.requests import Values

# Masks are filled with the lowest float, or with a round number such as -1e9.
_MASK_FROM = 1e9
# An input of a Concat this much narrower than the widest would keep four of its eight bits.
# In a sum that is harmless, until the narrow input is less than a single step.
_CRUSHING_RATIOS = {"Concat": 16, "Add": 256}
# Steps of more than a half would change probabilities by a quarter.
_WIDEST_LOGITS = 128


def vetoes(plan: Plan, collector: Collector) -> dict[str, str]:
    """The nodes that have to stay in float, each with its reason."""
    found = {x.layer.name: _unfit([x.input, x.output], collector) for x in plan.layers}
    for operator in plan.operators:
        sites = [*operator.inputs.values(), operator.output]
        found[operator.name] = _unfit(sites, collector) or _crushed(operator, collector)
    return {name: reason for name, reason in found.items() if reason}


def _unfit(sites: Iterable[Site | None], collector: Collector) -> str | None:
    for site in filter(None, sites):
        seen = collector[Values.of(site)]
        if not seen.finite:
            return f"{site.tensor} holds NaN or infinity"
        if not seen.size:
            return "the calibration data never reaches it"
        if seen.low <= -_MASK_FROM and seen.high < -seen.low / 1e6 and not site.scheme.threshold:
            return f"{site.tensor} holds mask values ({seen.low:.2g})"
    return None


def _crushed(operator: OperatorPlan, collector: Collector) -> str | None:
    seen = (collector[Values.of(site)] for site in operator.inputs.values())
    widths = [x.high - x.low for x in seen if x.high > x.low] or [1.0]
    ratio = max(widths) / min(widths)
    if ratio > _CRUSHING_RATIOS.get(operator.op_type, ratio):
        return f"its inputs' ranges differ {ratio:.0f} times, so one scale would crush the least"
    if operator.op_type == "Softmax" and widths[0] > _WIDEST_LOGITS:
        return f"its input spans {widths[0]:.3g}, too wide for 8 bits"
    return None
