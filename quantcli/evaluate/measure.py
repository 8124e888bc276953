"""Running a finished model beside its original, with one load of each."""

import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from itertools import chain
from pathlib import Path

import onnx_ir as ir

from quantcli.config.target import target_of
from quantcli.data.batches import Batches
from quantcli.data.companions import Companions
from quantcli.data.generation import OneByOne
from quantcli.data.likeness import Sketches
from quantcli.evaluate import kernels
from quantcli.evaluate.compare import tally
from quantcli.evaluate.decoding import measure_generation
from quantcli.evaluate.job import Job
from quantcli.evaluate.joining import joined_kernels
from quantcli.evaluate.latency import measure_latency, on_one_thread
from quantcli.evaluate.record import GenerationRecord, KernelRecord, LatencyRecord, Measurements
from quantcli.evaluate.tasks import recognise
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.stated import Stated
from quantcli.evaluate.tasks.task import Task
from quantcli.evaluate.trust import unused_labels, weak_data
from quantcli.model.generating import Generating
from quantcli.model.outputs import Outputs, Recording, Results
from quantcli.model.runner import Rewritten, Runner, observed
from quantcli.runtime.decoding import DECODER
from quantcli.runtime.samples import Batch, Origin
from quantcli.runtime.seeding import is_random, seeded
from quantcli.runtime.session import Session, input_specs
from quantcli.runtime.states import is_cache, recurrent_inputs, state_pairs
from quantcli.system import memory
from quantcli.system.errors import ConfigError, DataError, ModelError
from quantcli.system.load import Load
from quantcli.system.progress import step, track
from quantcli.system.scratch import working_folder

_LARGE_BYTES = 500_000_000
# A still larger model is not timed beside the candidate, unless a gate needs that.
_PACKED_BELOW_BYTES = 1 << 30
_CACHED_TEXTS = 2
# Outputs beyond this, such as a language model's logits, cost more to keep than the model does.
_SPOOLED_BELOW_BYTES = 1 << 30
_TOO_LARGE = "both models would not fit in memory as they really run; --max-latency times them"

# The files that a candidate's graphs are written to, by their part.
Files = Mapping[str, Path]


class Candidate:
    """The model under test: its runner, and what the runtime made of its graphs."""

    def __init__(self, job: Job, graphs: Rewritten, files: Files, scratch: Path) -> None:
        self._job, self.graphs, device = job, graphs, job.device
        # Other providers may compile nodes, after which the runtime refuses to save its graph.
        saves = device.provider in ("CPUExecutionProvider", "CUDAExecutionProvider")
        needed = [
            part
            for part, graph in graphs.items()
            if not device.foreign and kernels.depends_on_optimizer(graph)
        ]
        self._knows_kernels = saves or not needed
        self._optimized = {x: scratch / f"optimized{i}.onnx" for i, x in enumerate(needed) if saves}
        sessions = {}
        with step("Loading the result"):
            for part, graph in graphs.items():
                # With seeds, it draws the same numbers as the original.
                path = None if is_random(graph) else files.get(part)
                optimized = self._optimized.get(part)
                sessions[part] = Session(
                    seeded(graph),
                    device,
                    packed=_is_gated(job) or None,
                    path=path,
                    optimized=optimized,
                )
        self.runner = Runner(job.model.driver, sessions)
        self.placement = None
        if not device.is_cpu:
            counts = (Counter(session.placement()) for session in sessions.values())
            self.placement = dict(sum(counts, Counter[str]()))
            if not self.placement.get(device.provider):
                raise ConfigError(
                    f"{device.provider} runs none of the model's nodes, so the figures would be "
                    "the CPU's. Check its options, the --target, and whether it needs a fixed "
                    "--shape."
                )

    def observing(self) -> Runner:
        """Its runner, which also shows the inner values if the model has any."""
        graphs = {part: observed(self._job.model, x) for part, x in self.graphs.items()}
        if all(graphs[part] is graph for part, graph in self.graphs.items()):
            return self.runner
        sessions = {part: Session(seeded(x), self._job.device) for part, x in graphs.items()}
        return replace(self.runner, exposed=sessions)

    def unload(self) -> None:
        vars(self).pop("runner", None)

    def finish(self) -> KernelRecord | None:
        """Unload the model, and read which kernels it ran on."""
        self.unload()
        if not self._knows_kernels:
            return None
        records = {
            part: kernels.read_kernels(graph, self._optimized.get(part), self._job.device.foreign)
            for part, graph in self.graphs.items()
        }
        return joined_kernels(self._job.model, records)


@contextmanager
def open_candidate(job: Job, graphs: Rewritten, files: Files | None = None) -> Iterator[Candidate]:
    """`graphs` on the job's device, each loaded from its file if it has one."""
    with working_folder(Path(tempfile.gettempdir())) as scratch:
        yield Candidate(job, graphs, files or {}, scratch)


class Reference:
    """The original's outputs, and how long it takes for them.

    A large one is gone while the candidate's drift is measured, and is loaded again to be timed.
    """

    def __init__(self, job: Job, batches: Sequence[Batch]) -> None:
        self._job, size = job, job.model.stored_bytes
        self._packed = _is_gated(job) or size < _PACKED_BELOW_BYTES
        runner, self._load = self._loaded, Load()
        self.outputs: Iterable[Results] = map(runner.run, batches)
        if size >= _LARGE_BYTES:
            del self._loaded
            running = map(runner.run, track(batches, "Running the original"))
            first = next(running)
            self.outputs = chain([first], running)
            output_bytes = len(batches) * sum(x.nbytes for x in first.values())
            if output_bytes < max(size, _SPOOLED_BELOW_BYTES):
                self.outputs = Recording(self.outputs)

    @cached_property
    def _loaded(self) -> Runner:
        with step("Loading the original"):
            return Runner.load(self._job.model, self._job.runtime, packed=self._packed)

    @property
    def untimed(self) -> str | None:
        """Why times are missing that this machine could have given."""
        return target_of(self._job.config).untimed or (None if self._packed else _TOO_LARGE)

    def side_by_side(
        self, candidate: Candidate, batch: Batch, texts: Sequence[Batch] = ()
    ) -> tuple[LatencyRecord | None, GenerationRecord | None]:
        """The times for `batch`, and how a decoder generates after the `texts`."""
        job = self._job
        is_timed = not self.untimed and not job.runtime.foreign and job.device == job.runtime

        def measured(
            original: Runner, other: Runner
        ) -> tuple[LatencyRecord | None, GenerationRecord | None]:
            elapsed, latency = time.monotonic() - job.started, None
            if is_timed:
                latency = measure_latency(original, other, batch, elapsed, _is_gated(job))
            return latency, _generation(job, original, other, texts, is_timed) if texts else None

        if not (is_timed or texts):
            return None, None
        load, may_repeat = Load(), is_timed and job.runtime.is_cpu
        if not (may_repeat and self._load.is_busy()):
            found = measured(self._loaded, candidate.runner)
            if not (may_repeat and load.is_busy()):
                return found
        self.outputs = ()
        vars(self).pop("_loaded", None)
        candidate.unload()
        return measured(*on_one_thread(job, candidate.graphs))


def _generation(
    job: Job, original: Runner, candidate: Runner, texts: Sequence[Batch], is_timed: bool
) -> GenerationRecord | None:
    """Also for a decoder of one graph, whose drift is measured without its cache."""
    model = job.model
    if not isinstance(model.driver, Generating):
        if not _has_cache(model.main.model, texts[0]):
            return None
        driver = Generating({DECODER: model.main}, job.config.data)
        original, candidate = (
            Runner(driver, {DECODER: x.sessions[model.driver.main]}) for x in (original, candidate)
        )
        texts = driver.samples(texts)
    return measure_generation(original, candidate, texts[:_CACHED_TEXTS], is_timed)


def _is_gated(job: Job) -> bool:
    return job.config.gates.max_latency_ratio is not None


def _has_cache(model: ir.Model, batch: Batch) -> bool:
    """Whether it is a decoder that needs nothing but tokens, and whose cache grows from nothing."""
    caches = [name for name in state_pairs(model).values() if is_cache(name)]
    others = [name for name in batch.feeds if name not in caches]
    starts = bool(caches) and not any(batch.feeds[x].size for x in caches if x in batch.feeds)
    lengths = [spec.shape[-1] for spec in input_specs(model) if spec.name in others and spec.shape]
    is_free = not any(isinstance(length, int) for length in lengths)
    return starts and is_free and set(others) <= {"input_ids", "attention_mask", "position_ids"}


def task_of(job: Job, batch: Batch, outputs: Outputs) -> Task:
    """The task that the config or the driver names, or that the original's `outputs` show."""
    evidence = Evidence(job.source.model, batch, outputs, Stated(Companions(job.source)))
    if job.config.task != "auto":
        return recognise(evidence, job.config.task)
    return recognise(evidence, job.model.driver.task, is_named=False)


def measure(
    job: Job,
    graphs: Rewritten,
    files: Files,
    data: Sequence[Batch],
    origin: Origin,
    task: Task | None = None,
) -> tuple[Measurements, list[str]]:
    """Drift and the task's agreement on `data`, kernels and latency; and what the data lacks."""
    original = job.source.model
    batches = job.model.driver.samples(data)
    clips = batches.clips if isinstance(batches, Batches | OneByOne) else None
    sketches = Sketches(states=recurrent_inputs(original), clips=clips)
    # Answers to made-up inputs show no task, but states and unordered rows still have to be known.
    has_task = origin != "generated" or (job.config.task != "auto" and not job.model.has_parts)

    def task_from(batch: Batch, outputs: Outputs) -> Task:
        nonlocal task
        if task is None and has_task:
            task = task_of(job, batch, outputs)
        task = task or recognise(Evidence(original, batch, outputs), Task.name)
        return task

    if is_large := job.model.stored_bytes >= _LARGE_BYTES:
        memory.release(thorough=True)
        runtime, device = (replace(x, keeps_memory=False) for x in (job.runtime, job.device))
        job = replace(job, runtime=runtime, device=device)
    reference = Reference(job, batches)
    with open_candidate(job, graphs, files) as candidate:
        measured = tally(
            candidate.observing().beside(reference.outputs, track(batches, "Measuring drift")),
            task_from,
            origin=origin,
            metrics=job.metrics,
            seed=job.config.seed,
            sketches=sketches,
        )
        few = [task.shortened(x) if task else x for x in batches[:_CACHED_TEXTS]]
        texts = few if measured.task and measured.task.kl is not None else []
        timed_on = few[0] if is_large else batches[0]
        latency, generation = reference.side_by_side(candidate, timed_on, texts)
        measured = measured.model_copy(
            update={
                "task": measured.task if has_task else None,
                "latency": latency,
                "untimed": reference.untimed,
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
        return job.model.driver.made_up(job.config.seed, job.runtime)
    return ()


def try_out(job: Job, graphs: Rewritten, files: Files, data: Sequence[Batch]) -> Measurements:
    """Load the result, and run and time it on the first batch if there is one."""
    batches = job.model.driver.samples(data)
    twice = [batches[0]] * 2 if batches else []
    reference = Reference(job, twice) if twice else None
    latency = None
    with open_candidate(job, graphs, files) as candidate:
        if reference:
            for _ in candidate.runner.beside(reference.outputs, twice):
                pass
            latency, _ = reference.side_by_side(candidate, twice[0])
        return Measurements(
            kernels=candidate.finish(),
            latency=latency,
            untimed=reference.untimed if reference else None,
            placement=candidate.placement,
        )


def look_at(job: Job) -> tuple[Measurements, list[str]]:
    """The kernels of the job's own model, or why it does not load."""
    graphs = {part: source.model for part, source in job.model.graphs.items()}
    try:
        with open_candidate(job, graphs) as loaded:
            return Measurements(kernels=loaded.finish(), placement=loaded.placement), []
    except ModelError as error:
        return Measurements(), [str(error)]


def check_original(job: Job, data: Sequence[Batch]) -> None:
    """Raise if the original cannot run either, to tell whose fault a failure is."""
    try:
        original = Runner.load(job.model, job.runtime)
        for batch in job.model.driver.samples(data):
            original.run(batch)
    except ModelError as error:
        raise ModelError(f"{job.model.path}: {error}") from error
