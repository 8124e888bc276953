"""`--tune`: raising the precision of as few layers as possible, until the gates hold."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.record import RankRecord, TuneRecord
from quantcli.calibration.steering import Steering
from quantcli.calibration.summary import summarise
from quantcli.config.calibration import Override
from quantcli.config.matching import exact
from quantcli.config.schema import Config
from quantcli.core.errors import DataError
from quantcli.core.progress import step, track
from quantcli.core.targets import TARGETS
from quantcli.drift.gates import judge_drift
from quantcli.drift.metric import Metric
from quantcli.drift.record import Verdict

# onnxruntime only simulates 16-bit activations, so float ones are both faster and more exact.
_ACTIVATIONS, _WIDE, FLOAT = "float activations", "16-bit", "float"
_BITS = {
    _ACTIVATIONS: {"activations": "float"},
    _WIDE: {"weights": 16, "activations": "float"},
}
_RANKING_SHARE_OF_TIME = 0.5
# The margin to keep, in units of a measure's distance to the bad end of its 95% interval. One is
# for chance, and one for the search's habit of picking what was lucky.
_DOUBTS = 2

# The level that each raised layer is at, by name.
Levels = Mapping[str, str]


@dataclass(frozen=True)
class Goal:
    """The gates, what they are judged on, and by when.

    A search favours whatever was lucky on its `samples`, so its answer has to hold on `others` too.
    Both are mostly samples that were fitted to, which look better than the `unfitted` few.
    """

    config: Config
    metrics: Sequence[Metric]
    samples: Steering
    others: Steering | None
    unfitted: Steering | None
    deadline: float

    def verdicts(self, model: ir.Model, samples: Steering) -> tuple[Verdict, ...]:
        return judge_drift(self.config.gates, samples.drift(model, self.metrics, self.config.seed))

    @property
    def is_late(self) -> bool:
        return time.monotonic() > self.deadline


def slack(verdicts: Sequence[Verdict], doubts: float = _DOUBTS) -> float:
    """The least relative margin of any gate; negative where one fails, or could on new data."""
    return min(_slack(verdict, doubts) for verdict in verdicts)


def _slack(verdict: Verdict, doubts: float) -> float:
    if verdict.margin is None or verdict.value is None or verdict.limit is None:
        return -float("inf")
    doubt = 0.0
    if verdict.interval is not None:
        low, high = verdict.interval
        doubt = verdict.value - low if verdict.gate.startswith("min") else high - verdict.value
    return (verdict.margin - doubts * max(doubt, 0)) / (abs(verdict.limit) or 1)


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
        if not (met := self._holds(levels) and self._is_confirmed(levels)):
            effects = self._effects()
            with step("Searching for the fewest layers to raise"):
                found = self._fewest(list(effects))
                found = self._pruned(found) if found else None
                met = found is not None
                levels = self._closest() if found is None else self._narrowed(found)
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

    def _model(self, levels: Levels) -> ir.Model:
        return self._engine.emit(self._engine.solve(self._with(levels)))

    def _holds(self, levels: Levels) -> bool:
        verdicts = self._goal.verdicts(self._model(levels), self._goal.samples)
        unknown = next((verdict for verdict in verdicts if verdict.value is None), None)
        if unknown and len(self._tried) == 1:  # even with every layer raised
            raise DataError(
                f"--tune judges its trials on --data, where {unknown.title} {unknown.note}. "
                "Give data that suits the gate, or remove it."
            )
        self._tried.append((slack(verdicts), levels))
        return slack(verdicts) >= 0

    def _is_confirmed(self, levels: Levels) -> bool:
        goal, model = self._goal, self._model(levels)
        checks = (goal.unfitted, 0), (goal.others, 1)
        return all(slack(goal.verdicts(model, x), doubts) >= 0 for x, doubts in checks if x)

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

    def _pruned(self, levels: Levels) -> Levels | None:
        """Give back the layers that are not needed; None if the other samples confirm nothing."""
        for name in reversed(list(levels)):
            without = {other: level for other, level in levels.items() if other != name}
            if without and not self._out_of_time() and self._holds(without):
                levels = without
        held = [tried for margin, tried in reversed(self._tried) if margin >= 0]
        return next(filter(self._is_confirmed, held), None)

    def _narrowed(self, levels: Levels) -> Levels:
        """Give back the wider weights that are not needed, the largest first."""
        plan = self._engine.solve(self._recipe).plan
        sizes = {x.layer.name: x.layer.size for x in plan.layers if x.input or x.dynamic}
        for name in sorted(sizes.keys() & levels.keys(), key=lambda name: (-sizes[name], name)):
            narrower = {**levels, name: _ACTIVATIONS}
            if not self._out_of_time() and self._holds(narrower) and self._is_confirmed(narrower):
                levels = narrower
        return levels
