"""`calibrate --tune`: what the search is judged on, and the config that it leaves behind."""

import time
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx_ir as ir

from quantcli.api.job import Job
from quantcli.api.report import Result
from quantcli.api.samples import Samples
from quantcli.calibration.collect import Observing
from quantcli.calibration.engine import Engine, Recipe
from quantcli.calibration.layers import LAYER_TYPES
from quantcli.calibration.methods import ORDER
from quantcli.calibration.record import RankRecord
from quantcli.calibration.search import FLOAT, Goal, raised, slack
from quantcli.calibration.steering import Steering
from quantcli.calibration.tables import with_compressed_tables
from quantcli.config.calibration import Methods
from quantcli.config.loader import dump_config
from quantcli.config.schema import Config
from quantcli.core.files import write_atomic
from quantcli.core.samples import Batch
from quantcli.data.split import count_samples, joined, split
from quantcli.graph.edit import is_op

_MOST_SAMPLES = 256
_HEADER = "# Written by `quantcli calibrate --tune`. With the same data it gives the same model.\n"


def tuned_config_path(output: Path) -> Path:
    """Where the choices for the model at `output` are saved."""
    return output.with_suffix(".tuned.yaml")


def goal_of(job: Job, samples: Samples, steer: Callable[[Sequence[Batch]], Steering]) -> Goal:
    """The samples set aside are too few to judge a gate on, so fitted ones serve as well."""
    fitted, seed = samples.fitting, job.config.seed
    if (count := count_samples(fitted)) > _MOST_SAMPLES:
        fitted = split(fitted, _MOST_SAMPLES / count, seed)[1] or fitted
    searched, rest = split(fitted, 0.45, seed)
    others, unfitted = (
        steer(x) if x else None for x in (joined(samples.steering, rest), samples.steering)
    )
    deadline = time.monotonic() + job.config.tune.time_limit
    return Goal(job.config, job.metrics, steer(searched), others, unfitted, deadline)


def raise_tables(
    model: ir.Model, observing: Observing, goal: Goal
) -> tuple[Config, tuple[RankRecord, ...]]:
    """Leave tables in float, the worst first, for as long as they alone fail the gates."""
    config, ranks = goal.config, []
    has_layers = any(is_op(node, *LAYER_TYPES) for node in model.graph.all_nodes())
    while not goal.is_late:
        compressed, record = with_compressed_tables(model, config, observing)
        if len(record.tables) <= (0 if has_layers else 1):  # the float model is no answer
            break
        if slack(goal.verdicts(compressed, goal.samples)) >= 0:
            break
        worst = min(record.tables, key=lambda table: table.sqnr_db)
        effect = goal.samples.score(compressed).db
        ranks.append(RankRecord(name=worst.name, sqnr_db=effect, raised_to=FLOAT))
        config = raised(config, {worst.name: FLOAT})
    return config, tuple(ranks)


def pinned(recipe: Recipe, engine: Engine) -> Config:
    """A config that holds every choice, and asks for no search."""
    # The stem would change with the layers that were raised, so it is spelled out.
    stem = engine.stem if "float_stem" in recipe.methods else []
    methods = Methods(**{name: name in recipe.methods - {"float_stem"} for name in ORDER})
    config = raised(recipe.config, dict.fromkeys(stem, FLOAT)).model_copy(
        update={"methods": methods}
    )
    config.model_fields_set.discard("tune")
    return config


def with_saved_config(result: Result, config: Config) -> Result:
    """Write `config` beside a tuned model. An earlier model that stays keeps its own config."""
    record = result.report.calibration
    if result.output is None or record is None or record.tune is None:
        return result
    path = tuned_config_path(result.output)
    write_atomic(path, _HEADER + dump_config(config))
    tune = record.tune.model_copy(update={"config_file": str(path)})
    update = {"calibration": record.model_copy(update={"tune": tune})}
    return Result(result.report.model_copy(update=update))
