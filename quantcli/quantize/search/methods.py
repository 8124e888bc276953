"""Choosing the accuracy methods: each is tried on the model's output, and kept if it helps."""

from collections.abc import Callable, Iterable
from functools import cache

from quantcli.config.schema import Config
from quantcli.quantize.engine import Engine
from quantcli.quantize.methods import load_methods
from quantcli.quantize.methods.method import Refitting, Rounding
from quantcli.quantize.record import MethodRecord
from quantcli.quantize.search.validation import Score, Validation
from quantcli.quantize.settings import Settings
from quantcli.quantize.solve.solver import Solution

Methods = frozenset[str]


def requested(config: Config) -> tuple[Methods, Methods]:
    """The methods that the user insists on, and those to keep only if they help."""
    open_ = [name for name, on in config.methods if on is None and config.effort == "balanced"]
    return frozenset(name for name, on in config.methods if on), frozenset(open_)


def choose_methods(
    engine: Engine,
    config: Config,
    validation: Validation | None,
    before_refitting: Callable[[Methods], None],
) -> tuple[Methods, tuple[MethodRecord, ...]]:
    """The best set of methods, which on `validation` is never worse than none.

    `before_refitting` gets the quick methods once they are chosen, and may change the settings.
    """
    (forced, optional), every = requested(config), load_methods()
    scores: dict[tuple[Settings, Methods], Score] = {}

    @cache
    def solved_with(settings: Settings, methods: Methods) -> Solution:
        return engine.solve(engine.plan(settings, methods), methods)

    def solved(methods: Methods) -> Solution:
        return solved_with(engine.settings, methods)

    def applied(methods: Methods) -> Methods:
        used = (name for layer in solved(methods).layers.values() for name in layer.methods)
        return frozenset({*used, *filter(engine.edits, methods)})

    def quality(methods: Methods) -> Score:
        assert validation is not None
        if (key := (engine.settings, applied(methods))) not in scores:
            scores[key] = validation.score(engine.emit(solved(methods)))
        return scores[key]

    def suits(name: str, chosen: Methods) -> bool:
        worth = every[name].is_worth_trying(engine.settings.target, quality(chosen).db)
        return worth and name in applied(chosen | {name})

    def holds(more: Methods, fewer: Methods) -> bool:
        """A loss within chance is no reason to give up what lowers each layer's own error."""
        with_more = quality(more)
        return not with_more.is_below(quality(fewer)) and with_more.db >= quality(forced).db

    tried = [name for name in every if validation and name in optional]
    if tried:
        engine.observe(forced.union(tried))
    chosen, gains = forced, dict[str, float]()
    # With a refitting method each trial is slow, so the others are settled before it.
    slow = frozenset(name for name in every if isinstance(every[name], Refitting))
    refitting = [name for name in tried if name in slow]
    # A trial of rounding alone would factorise every Hessian once more, so it is tried together
    # with refitting. Decoders and 4-bit weights often gain from only one of the two.
    apart = not refitting or engine.settings.decodes or engine.draft.is_mixed_width
    riders = [name for name in tried if isinstance(every[name], Rounding) and not apart]

    def climb(names: Iterable[str]) -> Methods:
        better, found = _climb(chosen, {x: every[x].least_gain_db for x in names}, suits, quality)
        gains.update(found)
        return better

    chosen = climb(name for name in tried if name not in slow and name not in riders)
    before_refitting(chosen - slow)
    both, joint = chosen.union(riders, refitting), dict[str, float | None]()
    if riders and both <= applied(both) | chosen and holds(both, chosen):
        joint = dict.fromkeys(riders) | dict.fromkeys(
            refitting, quality(both).db - quality(chosen).db
        )
        chosen = both
    else:
        chosen = climb(riders)
        chosen = climb(refitting)
    chosen = forced | applied(chosen)  # one may have lost another that it builds on
    records = [_unchecked(name, applied(chosen)) for name in every if name in forced]
    for name, gain in (gains | joint).items():
        note = "" if name in chosen else "it did not help enough on the samples set aside"
        note = f"{' and '.join(joint)} were checked together" if name in joint else note
        records.append(MethodRecord(name=name, kept=name in chosen, gain_db=gain, note=note))
    return chosen, tuple(records)


def _unchecked(name: str, applied: Methods) -> MethodRecord:
    note = "set in the config, so not checked" if name in applied else "no layer can take it"
    return MethodRecord(name=name, kept=name in applied, gain_db=None, note=note)


def _climb(
    base: Methods,
    candidates: dict[str, float],
    suits: Callable[[str, Methods], bool],
    quality: Callable[[Methods], Score],
) -> tuple[Methods, dict[str, float]]:
    """Add the methods one by one, each with the least that it has to gain. One that loses may pay
    off with the later ones, so it is dropped only if the whole is better without it."""
    gains, chosen, suspects = {}, base, list[str]()
    for name, least in candidates.items():
        if not suits(name, chosen):
            continue
        before, after = quality(chosen), quality(chosen | {name})
        gains[name] = after.db - before.db
        if gains[name] >= least:
            chosen, suspects = chosen | {name}, suspects + [name] * after.is_below(before)
    for name in reversed(suspects):
        without, whole = quality(chosen - {name}), quality(chosen)
        gains[name] = whole.db - without.db
        if whole.is_below(without):
            chosen -= {name}
    return (chosen if not candidates or quality(chosen).db >= quality(base).db else base), gains
