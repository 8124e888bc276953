"""Finding the parts of an output that mixes ranges, such as pixel boxes beside scores.

Pooled SQNR is ruled by the largest values, so the small ones can be ruined unseen. Channels are
grouped by their peak in the reference, and split only at a clear gap.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from quantcli.evaluate.error import cosine, decibels, powers
from quantcli.evaluate.record import PartRecord
from quantcli.numerics.arrays import Array

_GAP = 10.0
_MOST_CHANNELS = 8192
# With fewer values a channel, one that happens to be near zero looks like a range of its own.
_ENOUGH_VALUES = 8
_FEW_CHANNELS = 16


@dataclass(frozen=True, eq=False)
class Part:
    """Some `channels` along an axis of this `length`; by default the whole output."""

    where: str = ""
    axis: int = 0
    length: int = 0
    channels: Array | None = None

    def _index(self, x: Array) -> tuple[slice | Array, ...]:
        if self.channels is None or x.shape[self.axis : self.axis + 1] != (self.length,):
            return ()
        return (*(slice(None),) * self.axis, self.channels)

    def of(self, x: Array) -> Array:
        return np.asarray(x[self._index(x)])

    def changed(self, x: Array, function: Callable[[Array], Array]) -> Array:
        """A copy of `x`, with the function applied to this part."""
        result = x.copy()
        result[self._index(x)] = function(self.of(x))
        return result


class Channels:
    """Power and range for each index along one axis, as long as its length stays the same."""

    def __init__(self, shape: tuple[int, ...], axis: int) -> None:
        self.axis, self._rank, self._length = axis, len(shape), shape[axis]
        self._usable = 2 <= self._length <= _MOST_CHANNELS
        length = self._length if self._usable else 0
        self._powers = np.zeros((length, 3))
        self._low, self._high, self._total = np.zeros((3, length))
        self._values = 0

    def add(self, tensors: tuple[Array, Array, Array]) -> None:
        reference = tensors[0]
        self._usable &= reference.ndim == self._rank and reference.shape[self.axis] == self._length
        if self._usable:
            others = tuple(axis for axis in range(self._rank) if axis != self.axis)
            self._powers += powers(tensors, self.axis)
            self._low = np.minimum(self._low, reference.min(others))
            self._high = np.maximum(self._high, reference.max(others))
            self._total += reference.sum(others, dtype=np.float64)
            self._values += reference.size // self._length

    def variation(self) -> float | None:
        """The power about each channel's mean."""
        scores = self._low.min(initial=0) >= 0 and self._high.max(initial=0) <= 1
        if not self._usable or self._values < _ENOUGH_VALUES or scores:
            return None
        return float(self._powers[:, 0].sum() - self._total @ self._total / self._values)

    def parts(self) -> list[PartRecord]:
        peaks = np.maximum(-self._low, self._high)
        return [self._record(group, peaks) for group in self.groups()]

    def groups(self) -> list[Array]:
        """The groups of channels, or nothing where they all share one range."""
        if not self._usable:
            return []
        peaks = np.maximum(-self._low, self._high)
        scores = (self._low >= 0) & (self._high <= 1)
        # Probabilities share one range however rare a class is.
        levels = np.where(scores, peaks[scores].max(initial=0), peaks)
        # What is below float32's resolution beside the peak is a dead channel.
        live = np.flatnonzero(levels > 1e-7 * peaks.max())
        order = live[np.argsort(levels[live])]
        cuts = np.flatnonzero(levels[order[1:]] >= _GAP * levels[order[:-1]]) + 1
        groups = [np.sort(group) for group in np.split(order, cuts)]
        if len(groups) < 2:
            return []
        if self._values < _ENOUGH_VALUES and not (
            scores[groups[0]].all() and levels[groups[1]].min() >= _GAP
        ):
            return []
        if not any(self._is_field(group, scores) for group in groups[:-1]):
            return []
        return sorted(groups, key=lambda group: group[0])

    def _is_field(self, group: Array, scores: Array) -> bool:
        """Whether quiet channels were put there by design, unlike an embedding's weak ones."""
        if self._length <= _FEW_CHANNELS:
            return True
        if scores[group].all() and len(group) >= self._length / 8:
            return True
        unbroken = group[-1] - group[0] + 1 == len(group)
        return bool(unbroken and (len(group) > 1 or group[0] in (0, self._length - 1)))

    def part(self, group: Array) -> Part:
        runs = np.split(group, np.flatnonzero(np.diff(group) > 1) + 1)
        spans = [f"{run[0]}:{run[-1] + 1}" if len(run) > 1 else f"{run[0]}" for run in runs]
        index = "|".join(spans[:3]) + ("|..." if len(spans) > 3 else "")
        where = f"[..., {index}]" if self.axis == self._rank - 1 else f"[:, {index}]"
        return Part(where, self.axis, self._length, group)

    def _record(self, group: Array, peaks: Array) -> PartRecord:
        signal, candidate, noise = self._powers[group].sum(0)
        return PartRecord(
            where=self.part(group).where,
            peak=float(peaks[group].max()),
            sqnr_db=float(decibels(signal, noise)),
            cosine=float(cosine(signal, candidate, noise)),
        )


def channel_axes(shape: tuple[int, ...]) -> list[Channels]:
    """The axes along which models join unlike things: the second and the last."""
    axes = {min(1, len(shape) - 1), len(shape) - 1} if shape else set()
    return [Channels(shape, axis) for axis in sorted(axes)]


def parts_of(samples: Sequence[Array]) -> list[Part]:
    """Those along the first axis that shows any. Each sample has a batch axis of 1."""
    for channels in channel_axes(samples[0].shape):
        for x in samples:
            channels.add((x, x, x))
        if groups := channels.groups():
            return [channels.part(group) for group in groups]
    return []
