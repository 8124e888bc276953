"""Running a finished model beside its original, with one load of each."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from quantcli.evaluate import kernels
from quantcli.evaluate.compare import compare, measure_latency
from quantcli.evaluate.job import Job
from quantcli.evaluate.outputs import Outputs, Recording, run_outputs
from quantcli.evaluate.record import KernelRecord, Measurements, Origin
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import is_random, seeded
from quantcli.runtime.session import Runtime, Session
from quantcli.system.errors import ModelError
from quantcli.system.progress import step, track
from quantcli.system.scratch import working_folder

# Two models this small can be loaded together, which saves writing the outputs of one to disk.
_TOGETHER_BELOW_BYTES = 16 << 20
# Outputs beyond this, such as a language model's logits, cost more to keep than the model does.
_SPOOLED_BELOW_BYTES = 1 << 30


class Candidate:
    """The model under test: its session, and what the runtime made of its graph."""

    def __init__(self, model: ir.Model, path: Path | None, runtime: Runtime, scratch: Path) -> None:
        # Other providers may compile nodes, after which the runtime refuses to save its graph.
        saves = runtime.provider in ("CPUExecutionProvider", "CUDAExecutionProvider")
        needed = kernels.depends_on_optimizer(model)
        self._model, self._knows = model, saves or not needed
        self._optimized = scratch / "optimized.onnx" if saves and needed else None
        with step("Loading the result"):
            self.session = Session(model, runtime, path=path, optimized=self._optimized)

    def finish(self) -> KernelRecord | None:
        del self.session
        return kernels.read_kernels(self._model, self._optimized) if self._knows else None


@contextmanager
def open_candidate(model: ir.Model, path: Path | None, runtime: Runtime) -> Iterator[Candidate]:
    """`model`, loaded from `path` if it is given."""
    with working_folder(Path(tempfile.gettempdir())) as scratch:
        yield Candidate(model, path, runtime, scratch)


class Reference:
    """The original's outputs. Its session is gone before the candidate's, unless both must live."""

    def __init__(self, job: Job, batches: Sequence[Batch], timed: bool) -> None:
        model = seeded(job.source.model)
        with step("Loading the original"):
            session = Session(model, job.runtime, packed=timed or None)
        self.session = session if timed else None
        self.outputs: Iterable[Outputs] = run_outputs(session, batches)
        if timed or job.source.stored_bytes < _TOGETHER_BELOW_BYTES:
            return
        running = run_outputs(session, track(batches, "Running the original"))
        first = next(running)
        expected_bytes = len(batches) * sum(array.nbytes for array in first.values())
        if expected_bytes < max(job.source.stored_bytes, _SPOOLED_BELOW_BYTES):
            self.outputs = Recording(chain([first], running))


def measure(
    job: Job,
    model: ir.Model,
    path: Path | None,
    batches: Sequence[Batch],
    origin: Origin,
    timed: bool = False,
) -> Measurements:
    """Drift on `batches`, kernels, and latency on the first batch if it is asked for or gated."""
    timed = timed or job.config.gates.max_latency_ratio is not None
    if is_random(model):  # both then draw the same numbers
        model, path = seeded(model), None
    reference = Reference(job, batches, timed)
    original = reference.session
    with open_candidate(model, path, job.runtime) as candidate:
        drift = compare(
            reference.outputs,
            candidate.session,
            batches,
            origin=origin,
            metrics=job.metrics,
            seed=job.config.seed,
        )
        latency = measure_latency(original, candidate.session, batches[0]) if original else None
        return Measurements(drift=drift, latency=latency, kernels=candidate.finish())


def check_original(job: Job, batches: Sequence[Batch]) -> None:
    """Raise if the original cannot run either, to tell whose fault a failure is."""
    try:
        original = Session(job.source.model, job.runtime)
        for batch in batches:
            original.run(batch)
    except ModelError as error:
        raise ModelError(f"{job.source.path}: {error}") from error
