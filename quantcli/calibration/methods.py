"""Choosing the accuracy methods: each is tried on the model's output, and kept if it helps."""

from collections.abc import Callable
from functools import cache

from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.record import MethodRecord
from quantcli.calibration.solve import Methods, Solution
from quantcli.calibration.steering import Score, Steering
from quantcli.config.schema import Config
from quantcli.core.targets import TARGETS

# Each builds on those before it.
ORDER = ("equalisation", "outliers", "rounding", "bias_correction", "float_stem")
_STEM = frozenset({"float_stem"})
# Float layers may be slower, so they are only for a model that needs them and gains.
_STEM_BELOW_DB, _STEM_GAIN_DB = 30.0, 0.5


def requested(config: Config) -> tuple[Methods, Methods]:
    """The methods that the user insists on, and those to keep only if they help."""
    settings = {name: getattr(config.methods, name) for name in ORDER}
    open_ = [name for name, on in settings.items() if on is None and config.effort == "balanced"]
    return frozenset(name for name, on in settings.items() if on), frozenset(open_)


def choose(
    engine: Engine, config: Config, steering: Steering | None
) -> tuple[Methods, tuple[MethodRecord, ...]]:
    """The best set of methods, which on `steering` is never worse than none."""
    forced, optional = requested(config)
    scores: dict[Methods, Score] = {}

    @cache
    def solved(methods: Methods) -> Solution:
        return engine.solve(Recipe(config, methods))

    def applied(methods: Methods) -> Methods:
        stem = methods & _STEM
        return solved(methods).methods | (stem if stem and engine.stem else frozenset())

    def quality(methods: Methods) -> Score:
        assert steering is not None
        if (key := applied(methods)) not in scores:
            scores[key] = steering.score(engine.emit(solved(methods)))
        return scores[key]

    optional = optional if steering else frozenset()
    applicable = applied(forced | (optional - _STEM))
    chosen, gains = _climb(forced, [x for x in ORDER if x in optional & applicable], quality)
    may_float = optional >= _STEM and TARGETS[config.target].mixes_float and engine.stem
    if may_float and quality(chosen).db < _STEM_BELOW_DB:
        gains["float_stem"] = gain = quality(chosen | _STEM).db - quality(chosen).db
        chosen |= _STEM if gain >= _STEM_GAIN_DB else frozenset()
    records = [_unchecked(name, applicable) for name in ORDER if name in forced]
    for name, gain in gains.items():
        note = "" if name in chosen else "it did not help enough on the samples set aside"
        records.append(MethodRecord(name=name, kept=name in chosen, gain_db=gain, note=note))
    return chosen, tuple(records)


def _unchecked(name: str, applied: Methods) -> MethodRecord:
    note = "set in the config, so not checked" if name in applied else "no layer can take it"
    return MethodRecord(name=name, kept=name in applied, gain_db=None, note=note)


def _climb(
    base: Methods, candidates: list[str], quality: Callable[[Methods], Score]
) -> tuple[Methods, dict[str, float]]:
    """Add the methods one by one. One that loses may pay off with the later ones, so it is dropped
    only if the whole is better without it."""
    gains, chosen, suspects = {}, base, []
    for name in candidates:
        before, after = quality(chosen), quality(chosen | {name})
        gains[name], chosen = after.db - before.db, chosen | {name}
        suspects += [name] * after.is_below(before)
    for name in reversed(suspects):
        without, whole = quality(chosen - {name}), quality(chosen)
        gains[name] = whole.db - without.db
        if whole.is_below(without):
            chosen -= {name}
    if "equalisation" not in chosen:
        chosen -= {"outliers"} - base
    return (chosen if not candidates or quality(chosen).db >= quality(base).db else base), gains
