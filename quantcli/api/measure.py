"""Running a finished model beside its original, with one load of each."""

import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from quantcli.api.job import Job
from quantcli.core.errors import ModelError
from quantcli.core.progress import step, track
from quantcli.core.samples import Batch
from quantcli.core.scratch import working_folder
from quantcli.drift.compare import compare, measure_latency
from quantcli.drift.outputs import Outputs, Recording, run_outputs
from quantcli.drift.record import KernelRecord, LayerKernel, Measurements, Origin
from quantcli.fusion.chance import is_random, seeded
from quantcli.graph import kernels
from quantcli.graph.session import Runtime, Session, options_for

# Two models this small can be loaded together, which saves writing the outputs of one to disk.
_TOGETHER_BELOW_BYTES = 16 << 20
# Outputs beyond this, such as a language model's logits, cost more to keep than the model does.
_SPOOLED_BELOW_BYTES = 1 << 30


class Candidate:
    """The model under test: its session, and what the runtime made of its graph."""

    def __init__(self, model: ir.Model, path: Path | None, runtime: Runtime, scratch: Path) -> None:
        self._model, self._path, self._runtime = model, path, runtime
        self._optimized = scratch / "optimized.onnx"
        self._session: Session | None = None

    @property
    def session(self) -> Session:
        if self._session is None:
            options = options_for(self._model, self._runtime)
            if self._needs_optimized_graph() and self._can_save_graph():
                kernels.save_optimized(options, self._model, self._optimized)
            with step("Loading the result"):
                self._session = Session(self._path or self._model, self._runtime, options=options)
        return self._session

    def _needs_optimized_graph(self) -> bool:
        return kernels.depends_on_optimizer(self._model)

    def _can_save_graph(self) -> bool:
        """Other providers may compile nodes, after which the runtime refuses to save."""
        return self._runtime.provider in ("CPUExecutionProvider", "CUDAExecutionProvider")

    def finish(self) -> KernelRecord | None:
        """Load the model if nothing has yet, release it, and tell its kernels."""
        _ = self.session
        self._session = None
        needed = self._needs_optimized_graph()
        if needed and not self._can_save_graph():
            return None
        found = kernels.read_kernels(self._model, self._optimized if needed else None)
        layers = tuple(
            LayerKernel(name=x.name, op_type=x.node.op_type, weights=x.weights, kernel=kernel)
            for x, kernel in found.layers
        )
        integer = [layer.weights for layer in layers if layer.kernel == "integer"]
        total = sum(layer.weights for layer in layers)
        return KernelRecord(
            integer_layers=len(integer),
            integer_share=sum(integer) / total if total else None,
            dynamic=found.dynamic,
            layers=layers,
        )


@contextmanager
def open_candidate(model: ir.Model, path: Path | None, runtime: Runtime) -> Iterator[Candidate]:
    """`model`, to be loaded when first needed: from `path` if it is given."""
    with working_folder(Path(tempfile.gettempdir())) as scratch:
        yield Candidate(model, path, runtime, scratch)


class Reference:
    """The original's outputs. Its session is gone before the candidate's, unless both must live."""

    def __init__(self, job: Job, batches: Sequence[Batch], timed: bool) -> None:
        model = seeded(job.source.model)
        with step("Loading the original"):
            session = Session(model, job.runtime, options=options_for(model, job.runtime, timed))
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
    recorded: Iterable[Outputs] | None = None,
) -> Measurements:
    """Drift on `batches`, kernels, and latency on the first batch if it is asked for or gated."""
    timed = timed or job.config.gates.max_latency_ratio is not None
    original = None
    if is_random(model):  # both then draw the same numbers
        model, path = seeded(model), None
    if recorded is None or timed:
        reference = Reference(job, batches, timed)
        original, recorded = reference.session, recorded or reference.outputs
    with open_candidate(model, path, job.runtime) as candidate:
        drift = compare(
            recorded,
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
