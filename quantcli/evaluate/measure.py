"""Running a finished model beside its original, with one load of each."""

import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.data.generation import Generation
from quantcli.data.likeness import Sketches
from quantcli.evaluate import kernels
from quantcli.evaluate.compare import compare
from quantcli.evaluate.decoding import Duet
from quantcli.evaluate.job import Job
from quantcli.evaluate.latency import latency_of, measure_latency
from quantcli.evaluate.outputs import Outputs, Recording, run_outputs
from quantcli.evaluate.record import GenerationRecord, KernelRecord, LatencyRecord, Measurements
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import unused_labels, weak_data
from quantcli.runtime.decoding import DECODER, Generator, Graph
from quantcli.runtime.made_up import made_up_batches
from quantcli.runtime.samples import Batch, Origin
from quantcli.runtime.seeding import is_random, seeded
from quantcli.runtime.session import Runtime, Session, input_specs
from quantcli.runtime.states import is_cache, recurrent_inputs, state_pairs
from quantcli.system import memory
from quantcli.system.errors import ConfigError, DataError, ModelError
from quantcli.system.progress import step, track
from quantcli.system.scratch import working_folder

_LARGE_BYTES = 500_000_000
# A still larger model is not timed beside the candidate, unless a gate needs that.
_PACKED_BELOW_BYTES = 1 << 30
_CACHED_TEXTS = 2
# Outputs beyond this, such as a language model's logits, cost more to keep than the model does.
_SPOOLED_BELOW_BYTES = 1 << 30
_UNPACKED = "the original without packed weights, to save memory"
_APART = "not paired, and without packed weights, to save memory"


class Candidate:
    """The model under test: its session, and what the runtime made of its graph."""

    def __init__(self, model: ir.Model, path: Path | None, runtime: Runtime, scratch: Path) -> None:
        # Other providers may compile nodes, after which the runtime refuses to save its graph.
        saves = runtime.provider in ("CPUExecutionProvider", "CUDAExecutionProvider")
        needed = not runtime.foreign and kernels.depends_on_optimizer(model)
        self._target = runtime.foreign
        self._model, self._knows = model, saves or not needed
        self._optimized = scratch / "optimized.onnx" if saves and needed else None
        with step("Loading the result"):
            self.session = Session(model, runtime, path=path, optimized=self._optimized)
        self.placement = None if runtime.is_cpu else self.session.placement()
        if self.placement is not None and not self.placement.get(runtime.provider):
            raise ConfigError(
                f"{runtime.provider} runs none of the model's nodes, so the figures would be the "
                "CPU's. Check its options, the --target, and whether it needs a fixed --shape."
            )

    def finish(self) -> KernelRecord | None:
        del self.session
        return (
            kernels.read_kernels(self._model, self._optimized, self._target)
            if self._knows
            else None
        )


@contextmanager
def open_candidate(model: ir.Model, path: Path | None, runtime: Runtime) -> Iterator[Candidate]:
    """`model`, loaded from `path` if it is given."""
    with working_folder(Path(tempfile.gettempdir())) as scratch:
        yield Candidate(model, path, runtime, scratch)


class Reference:
    """The original's outputs, and how long it takes for them.

    A large one is gone while the candidate's drift is measured, and is loaded again to be timed.
    """

    def __init__(self, job: Job, batches: Sequence[Batch]) -> None:
        self._job, size = job, job.source.stored_bytes
        self._gated = job.config.gates.max_latency_ratio is not None
        self._packed = self._gated or size < _PACKED_BELOW_BYTES
        session = self._loaded
        self.seconds = session.seconds
        self.outputs: Iterable[Outputs] = run_outputs(session, batches)
        if size >= _LARGE_BYTES:
            del self._loaded
            running = run_outputs(session, track(batches, "Running the original"))
            first = next(running)
            self.outputs = chain([first], running)
            if len(batches) * sum(x.nbytes for x in first.values()) < max(
                size, _SPOOLED_BELOW_BYTES
            ):
                self.outputs = Recording(self.outputs)

    @cached_property
    def _loaded(self) -> Session:
        with step("Loading the original"):
            return Session(seeded(self._job.source.model), self._job.runtime, packed=self._packed)

    @property
    def _is_timed(self) -> bool:
        return not self._job.runtime.foreign and self._job.device == self._job.runtime

    def latency(self, candidate: Session, batch: Batch) -> LatencyRecord | None:
        if not self._is_timed:
            return None
        if not self._packed:
            pairs = list(zip(self.seconds, candidate.seconds, strict=False))
            return latency_of(pairs[1:] or pairs, candidate, _APART)
        elapsed = time.monotonic() - self._job.started
        return measure_latency(self._loaded, candidate, batch, elapsed, self._gated)

    def generation(self, candidate: Session, batches: Sequence[Batch]) -> GenerationRecord:
        companions, inputs = Companions(self._job.source), input_specs(self._job.source.model)
        first, second = (
            Generator({DECODER: Graph(session, inputs)}, companions.head_size)
            for session in (self._loaded, candidate)
        )
        duet = Duet(first, second, Generation(companions, self._job.config.data))
        return duet.through_cache(batches, self._is_timed, "" if self._packed else _UNPACKED)


def _has_cache(model: ir.Model, batch: Batch) -> bool:
    """Whether it is a decoder that needs nothing but tokens, and whose cache grows from nothing."""
    caches = [name for name in state_pairs(model).values() if is_cache(name)]
    others = [name for name in batch.feeds if name not in caches]
    starts = bool(caches) and not any(batch.feeds[x].size for x in caches if x in batch.feeds)
    lengths = [spec.shape[-1] for spec in input_specs(model) if spec.name in others and spec.shape]
    is_free = not any(isinstance(length, int) for length in lengths)
    return starts and is_free and set(others) <= {"input_ids", "attention_mask", "position_ids"}


def measure(
    job: Job,
    model: ir.Model,
    path: Path | None,
    batches: Sequence[Batch],
    origin: Origin,
    task: Task | None = None,
) -> tuple[Measurements, list[str]]:
    """Drift and the task's agreement on `batches`, kernels and latency; and what the data lacks."""
    original, clips = job.source.model, batches.clips if isinstance(batches, Batches) else None
    sketches = Sketches(states=recurrent_inputs(original), clips=clips)
    if is_random(model):  # both then draw the same numbers
        model, path = seeded(model), None

    # Answers to made-up inputs show no task, but states and unordered rows still have to be known.
    has_task = origin != "generated" or job.config.task != "auto"

    def task_of(batch: Batch, outputs: Outputs) -> Task:
        nonlocal task
        name = job.config.task if has_task else Task.name
        task = task or recognise(Evidence(original, batch, outputs), name)
        return task

    if is_large := job.source.stored_bytes >= _LARGE_BYTES:
        memory.release(thorough=True)
        runtime, device = (replace(x, keeps_memory=False) for x in (job.runtime, job.device))
        job = replace(job, runtime=runtime, device=device)
    reference = Reference(job, batches)
    with open_candidate(model, path, job.device) as candidate:
        measured = compare(
            reference.outputs,
            candidate.session,
            batches,
            task_of,
            origin=origin,
            metrics=job.metrics,
            seed=job.config.seed,
            sketches=sketches,
            states=state_pairs(original),
        )
        few = [task.shortened(x) if task else x for x in batches[:_CACHED_TEXTS]]
        latency = reference.latency(candidate.session, few[0] if is_large else batches[0])
        generation = None
        if measured.task and task and task.decodes and _has_cache(original, few[0]):
            generation = reference.generation(candidate.session, few)
        measured = measured.model_copy(
            update={
                "task": measured.task if has_task else None,
                "latency": latency,
                "generation": generation,
                "kernels": candidate.finish(),
                "placement": candidate.placement,
            }
        )
    flag = {"eval_data": "--eval-data", "data": "--data"}.get(origin)
    notes = list(weak_data(sketches, flag)) if flag else []
    notes += unused_labels(measured, batches[0])
    return measured, notes


def made_up_inputs(job: Job) -> Sequence[Batch]:
    """What to compare on without data. With none, the result fails the floor as unchecked."""
    with suppress(DataError), step("Making up inputs"):
        head_size = Companions(job.source).head_size
        return made_up_batches(
            job.source.model, job.config.seed, job.runtime, for_drift=True, head_size=head_size
        )
    return ()


def try_out(job: Job, model: ir.Model, path: Path, batches: Sequence[Batch]) -> Measurements:
    """Load the result, and run and time it on the first batch if there is one."""
    reference = Reference(job, [batches[0]] * 2) if batches else None
    latency = None
    with open_candidate(model, path, job.device) as candidate:
        if reference:
            for _ in reference.outputs:
                candidate.session.run(batches[0])
            latency = reference.latency(candidate.session, batches[0])
        return Measurements(
            kernels=candidate.finish(), latency=latency, placement=candidate.placement
        )


def look_at(job: Job) -> tuple[Measurements, list[str]]:
    """The kernels of the job's own model, or why it does not load."""
    try:
        with open_candidate(job.source.model, None, job.device) as loaded:
            return Measurements(kernels=loaded.finish(), placement=loaded.placement), []
    except ModelError as error:
        return Measurements(), [str(error)]


def check_original(job: Job, batches: Sequence[Batch]) -> None:
    """Raise if the original cannot run either, to tell whose fault a failure is."""
    try:
        original = Session(job.source.model, job.runtime)
        for batch in batches:
            original.run(batch)
    except ModelError as error:
        raise ModelError(f"{job.source.path}: {error}") from error
