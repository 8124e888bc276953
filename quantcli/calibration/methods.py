"""Choosing the accuracy methods: each is tried on the model's output, and kept if it helps."""

import math
from collections.abc import Callable
from functools import cache

from quantcli.calibration.engine import Engine
from quantcli.calibration.plan import Plan
from quantcli.calibration.record import MethodRecord
from quantcli.calibration.solve import Methods
from quantcli.calibration.steering import Steering, score
from quantcli.config.schema import Config

# Each builds on those before it.
ORDER = ("equalisation", "outliers", "rounding", "bias_correction")
# A few samples cannot tell smaller losses from chance, and the methods help more often than not.
_CHANCE_DB = 0.5


def requested(config: Config) -> tuple[Methods, Methods]:
    """The methods that the user insists on, and those to keep only if they help."""
    settings = {name: getattr(config.methods, name) for name in ORDER}
    open_ = [name for name, on in settings.items() if on is None and config.effort == "balanced"]
    return frozenset(name for name, on in settings.items() if on), frozenset(open_)


def choose(
    engine: Engine, plan: Plan, config: Config, steering: Steering | None
) -> tuple[Methods, tuple[MethodRecord, ...]]:
    """The best set of methods, which on `steering` is never worse than none."""
    forced, optional = requested(config)
    if steering is None or not optional:
        applied = engine.solve(plan, forced).methods
        return forced, tuple(_unchecked(name, applied) for name in ORDER if name in forced)

    @cache
    def measured(methods: Methods) -> float:
        found = score(steering.drift(engine.emit(engine.solve(plan, methods))))
        return 0.0 if found is None else found

    @cache
    def quality(methods: Methods) -> float:
        return measured(engine.solve(plan, methods).methods)

    applicable = engine.solve(plan, forced | optional).methods
    candidates = [name for name in ORDER if name in optional & applicable]
    chosen, gains = _climb(forced, candidates, quality)
    records = [_unchecked(name, applicable) for name in ORDER if name in forced]
    for name, gain in gains.items():
        note = "" if name in chosen else "it did not help on the samples set aside"
        known = gain if math.isfinite(gain) else None
        records.append(MethodRecord(name=name, kept=name in chosen, gain_db=known, note=note))
    return chosen, tuple(records)


def _unchecked(name: str, applied: Methods) -> MethodRecord:
    note = "set in the config, so not checked" if name in applied else "no layer can take it"
    return MethodRecord(name=name, kept=name in applied, gain_db=None, note=note)


def _climb(
    base: Methods, candidates: list[str], quality: Callable[[Methods], float]
) -> tuple[Methods, dict[str, float]]:
    """Add the methods one by one. One that loses may pay off with the later ones, so it is dropped
    only if the whole is better without it."""
    gains, chosen = {}, base
    for name in candidates:
        gains[name] = quality(chosen | {name}) - quality(chosen)
        chosen |= {name}
    for name in reversed(candidates):
        if not gains[name] >= -_CHANCE_DB:
            gains[name] = quality(chosen) - quality(chosen - {name})
            if not gains[name] >= -_CHANCE_DB:
                chosen -= {name}
    if "equalisation" not in chosen:
        chosen -= {"outliers"} - base
    return (chosen if not candidates or quality(chosen) >= quality(base) else base), gains
