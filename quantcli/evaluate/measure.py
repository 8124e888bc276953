"""Running a finished model beside its original, with one load of each."""

import tempfile
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from quantcli.data.likeness import Sketches
from quantcli.evaluate import kernels
from quantcli.evaluate.compare import compare
from quantcli.evaluate.job import Job
from quantcli.evaluate.latency import latency_of, measure_latency
from quantcli.evaluate.outputs import Outputs, Recording, run_outputs
from quantcli.evaluate.record import KernelRecord, LatencyRecord, Measurements
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import unused_labels, weak_data
from quantcli.runtime.samples import Batch, Origin
from quantcli.runtime.seeding import is_random, seeded
from quantcli.runtime.session import Runtime, Session
from quantcli.runtime.states import recurrent_inputs, state_pairs
from quantcli.system.errors import ConfigError, ModelError
from quantcli.system.progress import step, track
from quantcli.system.scratch import working_folder

# A larger model is gone before the candidate is loaded, unless a gate needs both to be timed.
_TOGETHER_BELOW_BYTES = 1 << 30
# Outputs beyond this, such as a language model's logits, cost more to keep than the model does.
_SPOOLED_BELOW_BYTES = 1 << 30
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
    """The original's outputs, and how long it took for them."""

    def __init__(self, job: Job, batches: Sequence[Batch]) -> None:
        size, gated = job.source.stored_bytes, job.config.gates.max_latency_ratio is not None
        together = gated or size < _TOGETHER_BELOW_BYTES
        with step("Loading the original"):
            session = Session(seeded(job.source.model), job.runtime, packed=together)
        self.session, self.seconds = session if together else None, session.seconds
        self.outputs: Iterable[Outputs] = run_outputs(session, batches)
        if not together:
            running = run_outputs(session, track(batches, "Running the original"))
            first = next(running)
            self.outputs = chain([first], running)
            if len(batches) * sum(x.nbytes for x in first.values()) < max(
                size, _SPOOLED_BELOW_BYTES
            ):
                self.outputs = Recording(self.outputs)

    def latency(self, job: Job, candidate: Session, batch: Batch) -> LatencyRecord | None:
        if job.runtime.foreign or job.device != job.runtime:
            return None
        if self.session is None:
            pairs = list(zip(self.seconds, candidate.seconds, strict=False))
            return latency_of(pairs[1:] or pairs, candidate, _APART)
        gated, elapsed = (
            job.config.gates.max_latency_ratio is not None,
            time.monotonic() - job.started,
        )
        return measure_latency(self.session, candidate, batch, elapsed, gated)


def measure(
    job: Job,
    model: ir.Model,
    path: Path | None,
    batches: Sequence[Batch],
    origin: Origin,
    task: Task | None = None,
) -> tuple[Measurements, list[str]]:
    """Drift and the task's agreement on `batches`, kernels and latency; and what the data lacks."""
    original, sketches = job.source.model, Sketches(states=recurrent_inputs(job.source.model))
    if is_random(model):  # both then draw the same numbers
        model, path = seeded(model), None

    def task_of(batch: Batch, outputs: Outputs) -> Task | None:
        made_up = origin == "generated" and job.config.task == "auto"
        return (
            None
            if made_up
            else task or recognise(Evidence(original, batch, outputs), job.config.task)
        )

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
        latency = reference.latency(job, candidate.session, batches[0])
        measured = measured.model_copy(
            update={
                "latency": latency,
                "kernels": candidate.finish(),
                "placement": candidate.placement,
            }
        )
    flag = {"eval_data": "--eval-data", "data": "--data"}.get(origin)
    notes = list(weak_data(sketches, flag)) if flag else []
    notes += unused_labels(measured, batches[0])
    return measured, notes


def try_out(
    job: Job, model: ir.Model, path: Path, batches: Sequence[Batch], origin: Origin
) -> tuple[Measurements, list[str]]:
    """Load the result, and run and time one batch; with a warning if it takes none."""
    latency, reason = None, None if batches else "no inputs could be made up"
    reference = None
    with suppress(ModelError):  # the original may refuse inputs that were made up for the result
        reference = Reference(job, [batches[0]] * 2) if batches else None
    with open_candidate(model, path, job.device) as candidate:
        try:
            for batch in [*batches[:1]] * 2:
                candidate.session.run(batch)
        except ModelError as error:
            if origin != "generated":
                raise
            reason = str(error).rstrip(".")
        if reference and not reason:
            with suppress(ModelError):
                deque(reference.outputs, maxlen=0)
                latency = reference.latency(job, candidate.session, batches[0])
        warning = f"The result loads, but has not been run ({reason}). Give --data to check it."
        return Measurements(
            kernels=candidate.finish(), latency=latency, placement=candidate.placement
        ), [warning] if reason else []


def check_original(job: Job, batches: Sequence[Batch]) -> None:
    """Raise if the original cannot run either, to tell whose fault a failure is."""
    try:
        original = Session(job.source.model, job.runtime)
        for batch in batches:
            original.run(batch)
    except ModelError as error:
        raise ModelError(f"{job.source.path}: {error}") from error
