"""`--tune`: raising the precision of as few layers and tables as possible, until the gates hold."""

import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from quantcli.config.matching import exact
from quantcli.config.quantization import Methods, Override
from quantcli.config.schema import Config
from quantcli.data.split import split
from quantcli.evaluate.job import Job
from quantcli.evaluate.record import Verdict
from quantcli.quantize.engine import Engine
from quantcli.quantize.record import RankRecord, TuneRecord
from quantcli.quantize.samples import Samples
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.settings import Settings
from quantcli.quantize.summary import summarise
from quantcli.system.errors import DataError
from quantcli.system.progress import step, track

# onnxruntime only simulates 16-bit activations, so float ones are both faster and more exact.
ACTIVATIONS, WIDE, FLOAT = "float activations", "16-bit", "float"
_EDITS: dict[str, dict[str, Any]] = {
    ACTIVATIONS: {"activation_bits": None},
    WIDE: {"weight_bits": 16, "activation_bits": None},
    FLOAT: {"float_reason": "--tune needed it in float"},
}
_MOST_SAMPLES = 256
_RANKING_SHARE_OF_TIME = 0.5
# The margin to keep, in units of a measure's distance to the bad end of its 95% interval. One is
# for chance, and one for the search's habit of picking what was lucky.
_DOUBTS = 2

# The level that each raised layer or table is at, by name.
Levels = Mapping[str, str]
_BITS = {ACTIVATIONS: {"activations": "float"}, WIDE: {"weights": 16, "activations": "float"}}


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


def raised(settings: Settings, levels: Levels) -> Settings:
    return settings.edited({name: _EDITS[level] for name, level in levels.items()})


class Search:
    """Rank the layers, find how many of the worst have to be raised, then lower what can be.

    The validation set is too small to judge a gate on, so fitted samples serve as well. A search
    favours whatever was lucky on its own samples, so its answer has to hold on the others too.
    """

    def __init__(
        self,
        job: Job,
        samples: Samples,
        validation: Validation,
        engine: Engine,
        methods: Collection[str],
    ) -> None:
        self._engine, self._methods, self._ranking = engine, methods, validation
        fitted, seed = samples.fitting, job.config.seed
        if fitted.samples > _MOST_SAMPLES:
            fitted = split(fitted, _MOST_SAMPLES / fitted.samples, seed)[1] or fitted
        searched, rest = split(fitted, 0.45, seed)
        self._samples, others = (
            Validation(job, validation.task, searched),
            samples.validation + rest,
        )
        self._checks = [(validation, 0)] if samples.validation else []
        self._checks += [(Validation(job, validation.task, others), 1)] if others else []
        self._deadline = time.monotonic() + job.config.tune.time_limit
        self._plan = engine.plan(engine.settings, methods)
        self._tried: list[tuple[float, Levels]] = []
        self._timed_out = False

    def run(self) -> tuple[Levels, TuneRecord]:
        effects: dict[str, float] = {}
        levels: Levels = {}
        if not (met := self._holds(levels) and self._is_confirmed(levels)):
            effects = self._effects()
            with step("Searching for the fewest layers to raise"):
                found = self._fewest(list(effects))
                found = self._pruned(found) if found else None
                met = found is not None
                levels = self._closest() if found is None else self._narrowed(found)
        record = TuneRecord(
            met=met,
            timed_out=self._timed_out,
            trials=len(self._tried),
            ranking=tuple(
                RankRecord(name=n, sqnr_db=x, raised_to=levels.get(n)) for n, x in effects.items()
            ),
            config_file=None,
        )
        return levels, record

    def _holds(self, levels: Levels) -> bool:
        model = self._engine.build(raised(self._engine.settings, levels), self._methods)
        verdicts = self._samples.verdicts(model)
        unknown = next((verdict for verdict in verdicts if verdict.value is None), None)
        if unknown and len(self._tried) == 1:  # even with every layer raised
            raise DataError(
                f"--tune judges its trials on --data, where {unknown.title} {unknown.note}. "
                "Give data that suits the gate, or remove it."
            )
        self._tried.append((slack(verdicts), levels))
        return slack(verdicts) >= 0

    def _is_confirmed(self, levels: Levels) -> bool:
        model = self._engine.build(raised(self._engine.settings, levels), self._methods)
        return all(slack(x.verdicts(model), doubts) >= 0 for x, doubts in self._checks)

    def _out_of_time(self) -> bool:
        self._timed_out = self._timed_out or time.monotonic() > self._deadline
        return self._timed_out

    def _closest(self) -> Levels:
        return max(self._tried, key=lambda trial: (trial[0], -len(trial[1])))[1]

    def _effects(self) -> dict[str, float]:
        """The output SQNR with each layer or table quantized alone, worst first.

        Those that there is no time to measure follow, with the SQNR of their own output.
        """
        engine, methods = self._engine, self._methods
        layers, _ = summarise(engine.solve(self._plan, methods))
        errors = [(x.sqnr_db, x.name) for x in layers]
        errors += [(x.sqnr_db, x.name) for x in engine.tables(self._plan).tables]
        own = {name: db for db, name in sorted(errors)}
        now, measured = time.monotonic(), {}
        until = now + _RANKING_SHARE_OF_TIME * (self._deadline - now)
        for name in track(own, "Ranking layers"):
            if time.monotonic() > until:
                break
            alone = raised(engine.settings, dict.fromkeys(own.keys() - {name}, FLOAT))
            measured[name] = self._ranking.score(engine.build(alone, methods)).db
        rest = {name: db for name, db in own.items() if name not in measured}
        return dict(sorted(measured.items(), key=lambda item: item[1])) | rest

    def _fewest(self, ranked: list[str]) -> Levels | None:
        """The shortest head of the ranking that is enough, by bisection."""
        wide = {x.layer.name for x in self._plan.layers if self._plan.target.wide_weights}
        levels = [(name, WIDE if name in wide else FLOAT) for name in ranked]
        if not wide:
            levels.pop()  # the float model is no answer
        if not self._holds(dict(levels)):
            return None
        failing, enough = 0, len(levels)
        while enough - failing > 1 and not self._out_of_time():
            middle = (failing + enough) // 2
            failing, enough = (
                (failing, middle) if self._holds(dict(levels[:middle])) else (middle, enough)
            )
        return dict(levels[:enough])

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
        sizes = {x.layer.name: x.layer.weights for x in self._plan.layers if x.input or x.dynamic}
        for name in sorted(sizes.keys() & levels.keys(), key=lambda name: (-sizes[name], name)):
            narrower = {**levels, name: ACTIVATIONS}
            if not self._out_of_time() and self._holds(narrower) and self._is_confirmed(narrower):
                levels = narrower
        return levels


def pinned(config: Config, engine: Engine, methods: Collection[str], levels: Levels) -> Config:
    """What a method leaves in float would change with the raised layers, so it is spelled out."""
    overrides = [
        Override.model_validate({"match": exact(name), "bits": _BITS[level]})
        for name, level in levels.items()
        if level != FLOAT
    ]
    floats = [name for name, level in levels.items() if level == FLOAT]
    floats += [name for method in sorted(methods) for name in engine.excluded(method)]
    kept = {name: name in methods and not engine.excluded(name) for name, _ in config.methods}
    update = {
        "overrides": (*config.overrides, *overrides),
        "exclude": (*config.exclude, *map(exact, floats)),
        "methods": Methods(**kept),
    }
    config = config.model_copy(update={key: value for key, value in update.items() if value})
    config.model_fields_set.discard("tune")
    return config
