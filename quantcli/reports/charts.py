"""The geometry of the HTML report's charts, in the units of their SVG view boxes."""

import math
from dataclasses import dataclass

from quantcli.reports.blocks import Histogram, Profile

_WIDTH, _HEIGHT = 1000.0, 180.0
_SMALL_WIDTH, _SMALL_HEIGHT = 240.0, 64.0
_WIDEST_BAR = 60.0
_LETTER_WIDTH, _SHORTEST_LABEL = 7.0, 10
_STEP_DB = 10
_CEILING_DB = 80
_WORST = 5


@dataclass(frozen=True)
class Bar:
    name: str
    sqnr_db: float
    x: float
    y: float
    width: float
    height: float
    worst: bool
    label: str
    """The end of the name, where the bars are few enough to leave room for it."""


@dataclass(frozen=True)
class ProfileChart:
    bars: list[Bar]
    ticks: list[tuple[float, int]]
    """Height and label."""


@dataclass(frozen=True)
class HistogramChart:
    outline: str
    chosen: tuple[float, float]
    """Left and right."""
    ends: tuple[float, float]
    """The values at the two edges."""


def profile_chart(profile: Profile) -> ProfileChart:
    """One bar a layer, taller where it has more error, so the axis of SQNR points down."""
    points = [(name, value) for name, value in profile.points if math.isfinite(value)]
    values = sorted(min(value, _CEILING_DB) for _, value in points) or [0]
    top = _STEP_DB * math.floor(values[0] / _STEP_DB)
    bottom = _STEP_DB * math.floor(values[-1] / _STEP_DB + 1)
    worst = values[min(_WORST, max(1, len(values) // 4)) - 1]
    pitch = _WIDTH / max(len(points), 1)
    width = min(0.8 * pitch, _WIDEST_BAR)

    def y(value: float) -> float:
        return round(_HEIGHT * (min(value, _CEILING_DB) - top) / (bottom - top), 1)

    def label(name: str) -> str:
        room = int(pitch / _LETTER_WIDTH)
        if room < _SHORTEST_LABEL:
            return ""
        return name if len(name) <= room else f"\N{HORIZONTAL ELLIPSIS}{name[1 - room :]}"

    bars = [
        Bar(
            name,
            v,
            (i + 0.5) * pitch - width / 2,
            y(v),
            width,
            _HEIGHT - y(v),
            v <= worst,
            label(name),
        )
        for i, (name, v) in enumerate(points)
    ]
    step = _STEP_DB * math.ceil((bottom - top) / (6 * _STEP_DB))
    ticks = [
        (_HEIGHT * (tick - top) / (bottom - top), tick) for tick in range(top, bottom + 1, step)
    ]
    return ProfileChart(bars, ticks)


def histogram_chart(histogram: Histogram) -> HistogramChart:
    """Counts on a log scale, since it is the tails that decide a range."""
    (first, last), (low, high) = histogram.span, histogram.chosen
    left, right = min(first, low), max(last, high)
    tallest = math.log1p(max(histogram.counts, default=0)) or 1

    def x(value: float) -> float:
        return round(_SMALL_WIDTH * (value - left) / (right - left or 1), 1)

    steps = [f"M{x(first)} {_SMALL_HEIGHT:g}"]
    for index, count in enumerate(histogram.counts, 1):
        height = _SMALL_HEIGHT * (1 - 0.95 * math.log1p(count) / tallest)
        steps.append(f"V{height:.0f}H{x(first + (last - first) * index / len(histogram.counts))}")
    outline = "".join(steps) + f"V{_SMALL_HEIGHT:g}Z"
    return HistogramChart(outline, (x(low), x(high)), (left, right))
