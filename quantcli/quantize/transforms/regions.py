"""Sets of quantizers whose channels can only be rescaled together."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.numerics.sets import connected
from quantcli.quantize.plan.plan import OperatorPlan, Plan, Quantizer


@dataclass(frozen=True)
class Region:
    """Quantizers joined by integer operators. `channels` maps theirs to the region's."""

    channels: dict[Quantizer, Array]
    size: int


def _members(operator: OperatorPlan) -> list[Quantizer]:
    return [*operator.inputs.values(), *([operator.output] if operator.output else [])]


def find_regions(plan: Plan, widths: Mapping[Quantizer, int]) -> list[Region]:
    """The regions whose quantizers all have a width, and whose operators keep channels apart."""
    sets = connected(plan.quantizers, map(_members, plan.operators))
    set_of = {quantizer: index for index, members in enumerate(sets) for quantizer in members}
    inside: list[list[OperatorPlan]] = [[] for _ in sets]
    for operator in plan.operators:
        inside[set_of[_members(operator)[0]]].append(operator)
    return [
        _region(quantizers, operators, widths)
        for quantizers, operators in zip(sets, inside, strict=True)
        if all(quantizer in widths for quantizer in quantizers)
        and all(_is_aligned(o, widths) for o in operators)
    ]


def _is_aligned(operator: OperatorPlan, widths: Mapping[Quantizer, int]) -> bool:
    return operator.keeps_channels and (
        operator.joins_channels or len({widths[quantizer] for quantizer in _members(operator)}) == 1
    )


def _region(
    quantizers: tuple[Quantizer, ...],
    operators: list[OperatorPlan],
    widths: Mapping[Quantizer, int],
) -> Region:
    if not any(operator.joins_channels for operator in operators):
        return Region(
            dict.fromkeys(quantizers, np.arange(widths[quantizers[0]])), widths[quantizers[0]]
        )
    ends = np.cumsum([widths[quantizer] for quantizer in quantizers])
    ids = {
        quantizer: np.arange(end - widths[quantizer], end)
        for quantizer, end in zip(quantizers, ends, strict=True)
    }
    links = []
    for operator in operators:
        assert operator.output is not None
        inputs = [ids[quantizer] for quantizer in operator.inputs.values()]
        for source in [np.concatenate(inputs)] if operator.joins_channels else inputs:
            links += np.stack([ids[operator.output], source], 1).tolist()
    channel_of = np.empty(ends[-1], int)
    sets = connected(range(ends[-1]), links)
    for channel, members in enumerate(sets):
        channel_of[list(members)] = channel
    return Region({quantizer: channel_of[own] for quantizer, own in ids.items()}, len(sets))
