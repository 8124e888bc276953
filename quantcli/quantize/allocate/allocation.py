"""The allocator's answer: each region's scheme, and the reason for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from quantcli.model.model import Model
from quantcli.quantize.allocate.regions import Assignment, Region, assigned
from quantcli.quantize.part import Part
from quantcli.quantize.record import AimRecord, RegionRecord, TuneRecord
from quantcli.quantize.selection import Methods
from quantcli.quantize.settings import Settings

_UNFOLDED = "its uneven scales would crush the next layer's weights"


@dataclass(frozen=True)
class Allocation:
    parts: Mapping[str, Part]
    regions: Sequence[Region] = ()
    assignment: Assignment = field(default_factory=dict)
    # For each region in the assignment.
    reasons: Mapping[Region, str] = field(default_factory=dict)
    # The output's SQNR if only this region had the config's scheme, where that was measured.
    alone_db: Mapping[Region, float] = field(default_factory=dict)
    # Whether the gates also hold with the methods that refit layers.
    refits: bool = True
    aim: AimRecord | None = None
    tune: TuneRecord | None = None

    def settings(self, part: str) -> Settings:
        return assigned(self.parts[part].engine.settings, part, self.assignment)

    def methods(self, part: str) -> Methods:
        selection = self.parts[part].methods
        return selection.chosen if self.refits else selection.quick

    def records(self, model: Model) -> tuple[RegionRecord, ...]:
        unfolded = (
            RegionRecord(name=model.prefix(name) + node, scheme="unfolded", reason=_UNFOLDED)
            for name, part in self.parts.items()
            for node in part.unfolded
        )
        regions = (
            RegionRecord(
                name=model.prefix(region.part) + region.names[0],
                others=region.names[1:],
                scheme=self.assignment.get(region, region.scheme).name,
                reason=self.reasons.get(region),
                alone_db=self.alone_db.get(region),
            )
            for region in self.regions
        )
        return *unfolded, *regions
