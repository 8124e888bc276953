"""Measuring a model that is several graphs, and telling of them in one report."""

from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import onnx_ir as ir

from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.data.generation import Generation
from quantcli.data.likeness import Sketches
from quantcli.evaluate.compare import tally
from quantcli.evaluate.decoding import Duet
from quantcli.evaluate.job import Job
from quantcli.evaluate.measure import open_candidate
from quantcli.evaluate.outputs import Outputs
from quantcli.evaluate.record import KernelRecord, Measurements
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import weak_data
from quantcli.runtime.decoding import DECODER, ENCODER, Generator, Graph
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session, input_specs
from quantcli.system.progress import step
from quantcli.system.record import Record

R = TypeVar("R", bound=Record)
# One job for each graph, by its part in the model.
Jobs = Mapping[str, Job]


def original_of(jobs: Jobs) -> tuple[Generator, Generation]:
    main, companions = jobs[DECODER], Companions(jobs[DECODER].source)
    with step("Loading the original"):
        graphs = {
            part: Graph(Session(job.source.model, job.runtime), input_specs(job.source.model))
            for part, job in jobs.items()
        }
    return Generator(graphs, companions.head_size), Generation(companions, main.config.data)


def measure_together(
    jobs: Jobs, models: Mapping[str, tuple[ir.Model, Path | None]], batches: Batches, timed: bool
) -> tuple[Measurements, list[str]]:
    """The `models`, each loaded from its path if it has one; and what the data lacks."""
    main, sketches, (original, generation) = jobs[DECODER], Sketches(), original_of(jobs)
    timed = timed and not main.runtime.foreign and main.device == main.runtime

    def task_of(batch: Batch, outputs: Outputs) -> Task:
        usual = "generation" if ENCODER in jobs else "language-model"
        return recognise(
            Evidence(main.source.model, batch, outputs),
            usual if main.config.task == "auto" else main.config.task,
            is_named=main.config.task != "auto",
        )

    with ExitStack() as stack:
        loaded = {
            k: stack.enter_context(open_candidate(*x, main.device)) for k, x in models.items()
        }
        graphs = {k: replace(original.graphs[k], session=x.session) for k, x in loaded.items()}
        duet = Duet(original, Generator(graphs, Companions(main.source).head_size), generation)
        measured = tally(
            duet.run(batches, batches.samples),
            task_of,
            origin=batches.origin,
            metrics=main.metrics,
            seed=main.config.seed,
            sketches=sketches,
            clips=batches.clips,
        )
        update = {
            "generation": duet.record(timed),
            "latency": duet.latency() if timed else None,
            "kernels": joined_kernels(jobs, {k: x.finish() for k, x in loaded.items()}),
            "placement": dict(sum((Counter(x.placement) for x in loaded.values()), Counter[str]()))
            or None,
        }
    flag = {"eval_data": "--eval-data", "data": "--data"}.get(batches.origin)
    return measured.model_copy(update=update), list(weak_data(sketches, flag)) if flag else []


def joined(jobs: Jobs, records: Mapping[str, R | None]) -> R | None:
    """One record: lists follow each other, with the graph's file in each name, and counts add up.

    Any other field is the first graph's.
    """
    given = {jobs[part].source.path.name: x for part, x in records.items() if x is not None}
    if not given:
        return None
    first, update = next(iter(given.values())), dict[str, Any]()
    for field, value in first:
        values = {file: getattr(record, field) for file, record in given.items()}
        if isinstance(value, tuple):
            update[field] = tuple(_named(x, file) for file, own in values.items() for x in own)
        elif isinstance(value, dict) and field != "opsets":
            update[field] = dict(sum(map(Counter, values.values()), Counter[str]()).most_common())
    return first.model_copy(update=update)


def _named(item: Any, file: str) -> Any:
    key = next((key for key in ("name", "tensor") if hasattr(item, key)), None)
    return item.model_copy(update={key: f"{file}: {getattr(item, key)}"}) if key else item


def joined_kernels(jobs: Jobs, records: Mapping[str, KernelRecord | None]) -> KernelRecord | None:
    known = [record for record in records.values() if record]
    if len(known) < len(records) or (whole := joined(jobs, records)) is None:
        return None
    weights = [sum(layer.weights for layer in x.layers) + x.other_weights for x in known]
    on_integers = sum((x.integer_share or 0) * n for x, n in zip(known, weights, strict=True))
    update = {
        "integer_layers": sum(x.integer_layers for x in known),
        "integer_share": on_integers / sum(weights) if any(weights) else None,
        "other_weights": sum(x.other_weights for x in known),
        "dynamic": any(x.dynamic for x in known),
    }
    return whole.model_copy(update=update)
