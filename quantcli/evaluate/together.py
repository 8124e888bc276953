"""Measuring a model that is several graphs, and telling of them in one report."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import onnx_ir as ir

from quantcli.data.batches import Batches, samples_in
from quantcli.data.companions import Companions
from quantcli.data.generation import Generation, one_by_one
from quantcli.data.likeness import Sketches
from quantcli.evaluate.compare import tally
from quantcli.evaluate.decoding import Duet, along_random_tokens
from quantcli.evaluate.job import Job
from quantcli.evaluate.measure import Candidate, open_candidate
from quantcli.evaluate.outputs import Outputs
from quantcli.evaluate.record import KernelRecord, Measurements
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import weak_data
from quantcli.runtime.decoding import DECODER, ENCODER, Generator, Graph
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Session, input_specs
from quantcli.system.errors import DataError, ModelError
from quantcli.system.progress import step
from quantcli.system.record import Record

R = TypeVar("R", bound=Record)
# One job for each graph, by its part in the model.
Jobs = Mapping[str, Job]
# Each graph of a candidate, with the file to load it from if it has one.
Models = Mapping[str, tuple[ir.Model, Path | None]]

_MADE_UP_TEXTS = 3
_NO_SOURCE = Batch({}, 1, "made-up inputs")


def original_of(jobs: Jobs) -> tuple[Generator, Generation]:
    main = jobs[DECODER]
    return _generator_of(jobs), Generation(Companions(main.source), main.config.data)


def _generator_of(jobs: Jobs) -> Generator:
    with step("Loading the original"):
        graphs = {
            part: Graph(Session(job.source.model, job.runtime), input_specs(job.source.model))
            for part, job in jobs.items()
        }
    return Generator(graphs, Companions(jobs[DECODER].source).head_size)


@contextmanager
def _open_candidates(
    jobs: Jobs, models: Models, original: Generator
) -> Iterator[tuple[Generator, dict[str, Candidate]]]:
    main = jobs[DECODER]
    with ExitStack() as stack:
        loaded = {
            k: stack.enter_context(open_candidate(*x, main.device)) for k, x in models.items()
        }
        graphs = {k: replace(original.graphs[k], session=x.session) for k, x in loaded.items()}
        yield Generator(graphs, Companions(main.source).head_size), loaded


def _how_it_ran(jobs: Jobs, loaded: Mapping[str, Candidate]) -> dict[str, Any]:
    placement = sum((Counter(x.placement) for x in loaded.values()), Counter[str]())
    kernels = joined_kernels(jobs, {k: x.finish() for k, x in loaded.items()})
    return {"kernels": kernels, "placement": dict(placement) or None}


def measure_made_up(
    jobs: Jobs, models: Models, encoded: Sequence[Batch]
) -> tuple[Measurements, list[str]]:
    """Without data: the logits for random tokens, after the made-up inputs of any encoder."""
    original, seed = _generator_of(jobs), jobs[DECODER].config.seed
    sources = list(one_by_one(encoded)) if ENCODER in jobs else [_NO_SOURCE] * _MADE_UP_TEXTS
    measured, notes = Measurements(), []
    with _open_candidates(jobs, models, original) as (candidate, loaded):
        if sources:
            pairs = along_random_tokens(original, candidate, sources[:_MADE_UP_TEXTS], seed)
            try:
                measured = tally(pairs, lambda *_: None, origin="generated", seed=seed)
            except (DataError, ModelError) as error:
                notes.append(str(error))
        return measured.model_copy(update=_how_it_ran(jobs, loaded)), notes


def measure_together(
    jobs: Jobs, models: Models, batches: Batches, timed: bool
) -> tuple[Measurements, list[str]]:
    """The measurements of `models` on `batches`; and what the data lacks."""
    main, (original, generation) = jobs[DECODER], original_of(jobs)
    clips = batches.clips
    if clips is not None:  # the samples are judged one by one
        clips = np.repeat(clips, [samples_in(group) for group in batches.groups])
    sketches = Sketches(clips=clips)
    timed = timed and not main.runtime.foreign and main.device == main.runtime

    def task_of(batch: Batch, outputs: Outputs) -> Task:
        usual = "generation" if ENCODER in jobs else "language-model"
        return recognise(
            Evidence(main.source.model, batch, outputs),
            usual if main.config.task == "auto" else main.config.task,
            is_named=main.config.task != "auto",
        )

    with _open_candidates(jobs, models, original) as (candidate, loaded):
        duet = Duet(original, candidate, generation)
        measured = tally(
            duet.run(batches, batches.samples),
            task_of,
            origin=batches.origin,
            metrics=main.metrics,
            seed=main.config.seed,
            sketches=sketches,
        )
        update = {
            "generation": duet.record(timed),
            "latency": duet.latency() if timed else None,
            **_how_it_ran(jobs, loaded),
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
