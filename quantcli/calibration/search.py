"""`--tune`: raising the precision of as few layers as possible, until the gates hold."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.record import RankRecord, TuneRecord
from quantcli.calibration.steering import Steering
from quantcli.calibration.summary import summarise
from quantcli.config.calibration import Override
from quantcli.config.matching import exact
from quantcli.config.schema import Config
from quantcli.core.progress import step, track
from quantcli.core.targets import TARGETS
from quantcli.drift.gates import judge_drift
from quantcli.drift.metric import Metric
from quantcli.drift.record import DriftRecord, Verdict

# onnxruntime only simulates 16-bit activations, so float ones are both faster and more exact.
_ACTIVATIONS, _WIDE, FLOAT = "float activations", "16-bit", "float"
_BITS = {
    _ACTIVATIONS: {"activations": "float"},
    _WIDE: {"weights": 16, "activations": "float"},
}
_RANKING_SHARE_OF_TIME = 0.5

# The level that each raised layer is at, by name.
Levels = Mapping[str, str]


@dataclass(frozen=True)
class Goal:
    """The gates, what they are judged on, and by when."""

    config: Config
    metrics: Sequence[Metric]
    samples: Steering
    deadline: float

    def slack(self, drift: DriftRecord) -> float:
        """The least relative margin of any gate; negative where one fails or could on new data."""
        return min(map(_slack, judge_drift(self.config.gates, drift)))

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline


def _slack(verdict: Verdict) -> float:
    """The gate has to hold on other samples too, so the worse end of its interval counts."""
    if verdict.margin is None or verdict.value is None or verdict.limit is None:
        return -float("inf")
    doubt = 0.0
    if verdict.interval is not None:
        low, high = verdict.interval
        doubt = verdict.value - low if verdict.gate.startswith("min") else high - verdict.value
    return (verdict.margin - max(doubt, 0)) / (abs(verdict.limit) or 1)


def raised(config: Config, levels: Levels) -> Config:
    """`config` with an override or an exclusion for each raised layer."""
    overrides = [
        Override.model_validate({"match": exact(name), "bits": _BITS[level]})
        for name, level in levels.items()
        if level != FLOAT
    ]
    excluded = [exact(name) for name, level in levels.items() if level == FLOAT]
    update = {"overrides": (*config.overrides, *overrides), "exclude": (*config.exclude, *excluded)}
    return config.model_copy(update={key: value for key, value in update.items() if value})


class Search:
    """Rank the layers, find how many of the worst have to be raised, then lower what can be."""

    def __init__(self, engine: Engine, recipe: Recipe, goal: Goal, ranking: Steering) -> None:
        self._engine, self._recipe, self._goal, self._ranking = engine, recipe, goal, ranking
        self._tried: list[tuple[float, Levels]] = []
        self._timed_out = False

    def run(self, tables: Sequence[RankRecord]) -> tuple[Recipe, TuneRecord]:
        """`tables` were raised before the search, and head the ranking."""
        effects: dict[str, float] = {}
        levels: Levels = {}
        if not (met := self._holds(levels)):
            effects = self._effects()
            with step("Searching for the fewest layers to raise"):
                found = self._fewest(list(effects))
                met = found is not None
                levels = self._closest() if found is None else self._lowered(found)
        ranking = [
            RankRecord(name=n, sqnr_db=x, raised_to=levels.get(n)) for n, x in effects.items()
        ]
        record = TuneRecord(
            met=met,
            timed_out=self._timed_out,
            trials=len(self._tried),
            ranking=(*tables, *ranking),
            config_file=None,
        )
        return self._with(levels), record

    def _with(self, levels: Levels) -> Recipe:
        return replace(self._recipe, config=raised(self._recipe.config, levels))

    def _holds(self, levels: Levels) -> bool:
        engine, goal, recipe = self._engine, self._goal, self._with(levels)
        model = engine.emit(engine.solve(recipe))
        slack = goal.slack(goal.samples.drift(model, goal.metrics, goal.config.seed))
        self._tried.append((slack, levels))
        return slack >= 0

    def _out_of_time(self) -> bool:
        self._timed_out = self._timed_out or self._goal.is_late
        return self._timed_out

    def _closest(self) -> Levels:
        return max(self._tried, key=lambda trial: (trial[0], -len(trial[1])))[1]

    def _effects(self) -> dict[str, float]:
        """The output SQNR with each layer quantized alone, worst first.

        Layers that there is no time to measure follow, with the SQNR of their own output.
        """
        engine, recipe = self._engine, self._recipe
        layers, _ = summarise(engine.solve(recipe))
        own = {layer.name: layer.sqnr_db for layer in sorted(layers, key=lambda x: x.sqnr_db)}
        now, measured = time.monotonic(), {}
        until = now + _RANKING_SHARE_OF_TIME * (self._goal.deadline - now)
        for name in track(own, "Ranking layers"):
            if time.monotonic() > until:
                break
            alone = engine.solve(recipe, skip=frozenset(own) - {name})
            measured[name] = self._ranking.score(engine.emit(alone)).db
        rest = {name: db for name, db in own.items() if name not in measured}
        return dict(sorted(measured.items(), key=lambda item: item[1])) | rest

    def _fewest(self, ranked: list[str]) -> Levels | None:
        """The shortest head of the ranking that is enough, by bisection."""
        level = _WIDE if TARGETS[self._recipe.config.target].wide_weights else FLOAT
        if level == FLOAT and not self._engine.tables.tables:
            ranked = ranked[:-1]  # the float model is no answer
        if not self._holds(dict.fromkeys(ranked, level)):
            return None
        failing, enough = 0, len(ranked)
        while enough - failing > 1 and not self._out_of_time():
            middle = (failing + enough) // 2
            if self._holds(dict.fromkeys(ranked[:middle], level)):
                enough = middle
            else:
                failing = middle
        return dict.fromkeys(ranked[:enough], level)

    def _lowered(self, levels: Levels) -> Levels:
        """Give back what is not needed: whole layers first, and then their wider weights."""
        for name in reversed(list(levels)):
            without = {other: level for other, level in levels.items() if other != name}
            if without and not self._out_of_time() and self._holds(without):
                levels = without
        plan = self._engine.solve(self._recipe).plan
        sizes = {x.layer.name: x.layer.size for x in plan.layers if x.input or x.dynamic}
        for name in sorted(sizes.keys() & levels.keys(), key=lambda name: (-sizes[name], name)):
            narrower = {**levels, name: _ACTIVATIONS}
            if not self._out_of_time() and self._holds(narrower):
                levels = narrower
        return levels
