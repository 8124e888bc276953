"""Sets of sites whose channels can only be rescaled together."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from quantcli.calibration.plan import OperatorPlan, Plan, Site
from quantcli.calibration.sites import connected
from quantcli.core.samples import Array


@dataclass(frozen=True)
class Region:
    """Sites joined by integer operators. `channels` maps each one's channels to the region's."""

    channels: dict[Site, Array]
    size: int


def _members(operator: OperatorPlan) -> list[Site]:
    return [*operator.inputs.values(), *([operator.output] if operator.output else [])]


def find_regions(plan: Plan, widths: Mapping[Site, int]) -> list[Region]:
    """The regions whose sites all have a width, and whose operators all keep channels apart."""
    sets = connected(plan.sites, map(_members, plan.operators))
    set_of = {site: index for index, members in enumerate(sets) for site in members}
    inside: list[list[OperatorPlan]] = [[] for _ in sets]
    for operator in plan.operators:
        inside[set_of[operator.inputs[0]]].append(operator)
    return [
        _region(sites, operators, widths)
        for sites, operators in zip(sets, inside, strict=True)
        if all(site in widths for site in sites) and all(_is_aligned(o, widths) for o in operators)
    ]


def _is_aligned(operator: OperatorPlan, widths: Mapping[Site, int]) -> bool:
    return operator.keeps_channels and (
        operator.joins_channels or len({widths[site] for site in _members(operator)}) == 1
    )


def _region(
    sites: tuple[Site, ...], operators: list[OperatorPlan], widths: Mapping[Site, int]
) -> Region:
    if not any(operator.joins_channels for operator in operators):
        return Region(dict.fromkeys(sites, np.arange(widths[sites[0]])), widths[sites[0]])
    ends = np.cumsum([widths[site] for site in sites])
    ids = {site: np.arange(end - widths[site], end) for site, end in zip(sites, ends, strict=True)}
    links = []
    for operator in operators:
        assert operator.output is not None
        inputs = [ids[site] for site in operator.inputs.values()]
        for source in [np.concatenate(inputs)] if operator.joins_channels else inputs:
            links += np.stack([ids[operator.output], source], 1).tolist()
    channel_of = np.empty(ends[-1], int)
    sets = connected(range(ends[-1]), links)
    for channel, members in enumerate(sets):
        channel_of[list(members)] = channel
    return Region({site: channel_of[own] for site, own in ids.items()}, len(sets))
