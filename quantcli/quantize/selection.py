"""Choosing the accuracy methods: each is tried on the graph's output, and kept if it helps."""

from collections.abc import Iterable

from quantcli.config.schema import Config
from quantcli.model.layout import WHOLE
from quantcli.quantize.engine import Engine
from quantcli.quantize.methods import load_methods
from quantcli.quantize.methods.method import Refitting, Rounding
from quantcli.quantize.record import MethodRecord
from quantcli.quantize.settings import Settings
from quantcli.quantize.solve.solver import Solution
from quantcli.quantize.validation import Score, Validation

Methods = frozenset[str]


def open_methods(config: Config) -> list[str]:
    """Those that the config leaves to be tried, in the registry's order."""
    return [name for name, on in config.methods if on is None and config.effort == "balanced"]


class Selection:
    """The methods for one graph, which on `validation` are never worse than none.

    The quick ones are chosen first. The allocator then assigns schemes, and `finish` tries the slow
    ones on those, so that they are fitted only once.
    """

    def __init__(self, engine: Engine, config: Config, validation: Validation | None) -> None:
        self._engine, self._validation, self._every = engine, validation, load_methods()
        self._settings = settings = engine.settings
        self._forced = frozenset(name for name, on in config.methods if on)
        self._tried = [
            name
            for name in (open_methods(config) if validation and engine.draft.layers else ())
            if name not in settings.target.unsuited_methods
            if self._every[name].is_usual or name in settings.usage.methods
        ]
        self._refitting = [name for name in self._tried if self._is_refitting(name)]
        # A trial of rounding alone would factorise every Hessian once more, so it is tried together
        # with refitting. But 4-bit weights, and layers that may get no bias, often gain from only
        # one of the two.
        draft = engine.draft
        pairs = not draft.is_mixed_width and all(planned.takes_bias for planned in draft.layers)
        rounding = [name for name in self._tried if isinstance(self._every[name], Rounding)]
        self._paired = rounding if pairs and self._refitting else []
        self.chosen = self._in_effect = self._forced
        self._gains: dict[str, float | None] = {}
        self._together: list[str] = []
        self._begun = self.chosen, dict(self._gains)
        self._solutions: dict[tuple[Settings, Methods], Solution] = {}
        self._scores: dict[tuple[Settings, Methods], Score] = {}

    @property
    def quick(self) -> Methods:
        """Without refitting, which would solve every layer anew for each trial."""
        return frozenset(name for name in self.chosen if not self._is_refitting(name))

    @property
    def may_refit(self) -> bool:
        return bool(self._refitting) or self.quick != self.chosen

    def score(self, settings: Settings | None = None) -> Score:
        """Of the graph with the methods chosen so far."""
        return self._score(self.chosen, settings)

    def observe(self) -> None:
        """Gather in one pass over the data what any of the methods will ask for."""
        if self._tried:
            self._engine.observe(self._forced.union(self._tried))

    def begin(self, settings: Settings) -> None:
        self._settings = settings
        self._climb(x for x in self._tried if x not in self._refitting and x not in self._paired)
        self._begun = self.chosen, dict(self._gains)

    def finish(self, settings: Settings) -> None:
        """It may be called again, with other schemes."""
        self._settings, self._together = settings, []
        self.chosen, self._gains = self._begun[0], dict(self._begun[1])
        slow = [*self._paired, *self._refitting]
        both = self.chosen.union(slow)
        if self._paired and self._applied(both).issuperset(slow) and self._is_no_worse(both):
            self._gains |= dict.fromkeys(self._paired)
            self._gains |= dict.fromkeys(self._refitting, self._score(both).db - self.score().db)
            self.chosen, self._together = both, slow
        else:
            self._climb(self._paired)
            self._climb(self._refitting)
        # One may have lost another that it builds on.
        self._in_effect = self._applied(self.chosen)
        self.chosen = self._forced | self._in_effect
        self._solutions.clear()

    def records(self, used: Methods) -> tuple[MethodRecord, ...]:
        """`used` are those that the result has, of the chosen ones."""
        records = []
        for name in (*(x for x in self._every if x in self._forced), *self._gains):
            kept = name in self._in_effect
            if kept and name not in used:
                kept, note = False, "--tune met the gates only without it"
            elif name in self._forced:
                note = "set in the config, so not checked" if kept else "no layer can take it"
            elif name in self._together:
                note = f"{' and '.join(self._together)} were checked together"
            else:
                note = "" if kept else "it did not help enough on the samples set aside"
            records.append(
                MethodRecord(name=name, kept=kept, gain_db=self._gains.get(name), note=note)
            )
        return tuple(records)

    def _climb(self, names: Iterable[str]) -> None:
        """Add the methods one by one. One that loses may pay off with the later ones, so it is
        dropped only if the whole is better without it."""
        chosen, suspects = self.chosen, []
        for name in names:
            method, before = self._every[name], self._score(chosen)
            if not method.is_worth_trying(before.db) or name not in self._applied(chosen | {name}):
                continue
            after = self._score(chosen | {name})
            self._gains[name] = after.db - before.db
            if after.db - before.db >= method.least_gain_db:
                chosen |= {name}
                if after.is_below(before):
                    suspects.append(name)
        for name in reversed(suspects):
            without, whole = self._score(chosen - {name}), self._score(chosen)
            self._gains[name] = whole.db - without.db
            if whole.is_below(without):
                chosen -= {name}
        if chosen != self.chosen and self._score(chosen).db >= self.score().db:
            self.chosen = chosen

    def _is_no_worse(self, more: Methods) -> bool:
        """A loss within chance is no reason to give up what lowers each layer's own error."""
        score = self._score(more)
        return not score.is_below(self.score()) and score.db >= self._score(self._forced).db

    def _is_refitting(self, name: str) -> bool:
        return isinstance(self._every[name], Refitting)

    def _solved(self, methods: Methods, settings: Settings | None = None) -> Solution:
        if (key := (settings or self._settings, methods)) not in self._solutions:
            self._solutions[key] = self._engine.solve(self._engine.plan(*key), methods)
        return self._solutions[key]

    def _applied(self, methods: Methods, settings: Settings | None = None) -> Methods:
        """Those of `methods` that some layer can take."""
        layers = self._solved(methods, settings).layers.values()
        used = (name for layer in layers for name in layer.methods)
        return frozenset({*used, *filter(self._engine.edits, methods)})

    def _score(self, methods: Methods, settings: Settings | None = None) -> Score:
        assert self._validation is not None
        if (
            key := (settings or self._settings, self._applied(methods, settings))
        ) not in self._scores:
            graph = self._engine.emit(self._solved(methods, settings))
            self._scores[key] = self._validation.score({WHOLE: graph})
        return self._scores[key]
