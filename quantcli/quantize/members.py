"""`calibrate` on a recording, whose models are quantized and judged one by one."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from quantcli.config.gates import Gates
from quantcli.config.schema import Config
from quantcli.evaluate.gates import limits_drift
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.members import member_job, with_gates_that_apply
from quantcli.evaluate.staging import staged_graphs
from quantcli.model.layout import WHOLE
from quantcli.model.recorded import Recorded
from quantcli.model.runner import Runner
from quantcli.quantize.allocate.tuned import joined_config
from quantcli.quantize.part import Part
from quantcli.quantize.pipeline import check_names, quantize_parts
from quantcli.quantize.plan import refusals
from quantcli.quantize.samples import open_samples
from quantcli.system.errors import DataError, InputError, ModelError
from quantcli.system.progress import step


@dataclass
class _Unchanged:
    """Why each model is copied as it is, by its part; and the warnings among those reasons."""

    job: Job
    reasons: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def add(self, part: str, error: InputError) -> None:
        if isinstance(error, refusals.NothingToQuantize):
            self.reasons[part] = error.reason
            return
        self.reasons[part] = f"it could not be quantized. {error}"
        self.warnings.append(f"{self.job.model.prefix(part)}{self.reasons[part]}")


def quantize_members(job: Job, driver: Recorded) -> Draft:
    unchanged = _Unchanged(job)
    for name, entry in driver.entries.items():
        if not entry.kept:
            unchanged.reasons[name] = next(iter(entry.problems), "the program never ran it")
            unchanged.warnings += [f"{entry.name} is not quantized: {x}." for x in entry.problems]
        elif name not in job.model.graphs:
            unchanged.reasons[name] = "it was not named with --graph"
    parts = _prepared(job, driver, unchanged)
    jobs = {name: part.job for name, part in parts.items()}
    if limits_drift(job.config.gates):
        jobs = with_gates_that_apply(job, jobs, {k: x.as_it_is() for k, x in parts.items()})

    members: dict[str, tuple[Job, Draft]] = {}
    waiting = {name: jobs[name].model.stored_bytes for name in parts}
    written = job.model.stored_bytes - sum(waiting.values())
    # The smallest come first, so that the largest can make up for any that miss their share.
    for name in sorted(waiting, key=waiting.__getitem__):
        own = _within_share(job, jobs[name], written, sum(waiting.values()))
        size = waiting.pop(name)
        try:
            with step(f"Quantizing {driver.name_of(name)}"):
                draft, size = _smaller(own, parts.pop(name))
            members[name] = jobs[name], draft
        except refusals.NothingToQuantize as error:
            unchanged.add(name, error)
        written += size
    _check_any(job, members, unchanged)

    members = {name: members[name] for name in job.model.graphs if name in members}
    tuned = {name: (own.config, x.tuned) for name, (own, x) in members.items() if x.tuned}
    return Draft(
        {name: draft.graphs[WHOLE] for name, (_, draft) in members.items()},
        warnings=unchanged.warnings,
        tuned=joined_config(job, tuned) if tuned else None,
        members=members,
        unchanged=unchanged.reasons,
    )


def _prepared(job: Job, driver: Recorded, unchanged: _Unchanged) -> dict[str, Part]:
    """The parts that have something to quantize. Damage to the recording is an error."""
    every, parts = {}, {}
    for name in job.model.graphs:
        own, calls = member_job(job, name), driver.calls_of(name, job.config)
        try:
            samples = open_samples(own.model, _untuned(own.config), calls, None)
            Runner.load(own.model, job.runtime, packed=False).run(samples.fitting[0])
            every[name] = part = Part(own, samples, samples.fitting, has_data=True)
            refusals.check_not_empty(own, [part.draft])
            refusals.check_draft(part.engine.draft, samples, "Its recorded input")
            parts[name] = part
        except (ModelError, DataError) as error:
            unchanged.add(name, error)
    check_names(job, every)
    _check_any(job, parts, unchanged)
    refusals.check_settings(job.config, [part.draft for part in parts.values()])
    return parts


def _untuned(config: Config) -> Config:
    """A search must not move the split, or the config that it saves would give other models."""
    return config.model_copy(update={"tune": Config().tune})


def _check_any(job: Job, quantized: Mapping[str, object], unchanged: _Unchanged) -> None:
    if not quantized:
        reasons = unchanged.reasons.items()
        listed = " ".join(f"{job.model.prefix(name)}{why.rstrip('.')}." for name, why in reasons)
        raise ModelError(f"{job.model.path} has nothing to quantize. {listed}")


def _within_share(job: Job, own: Job, written: int, waiting: int) -> Job:
    """With the gates on costs. The room that is left is shared by the bytes that are `waiting`."""
    gates = job.config.gates
    limits = {key: getattr(gates, key) for key in ("max_latency_ratio", "min_integer_share")}
    if gates.max_size_ratio is not None:
        limits["max_size_ratio"] = max(gates.max_size_ratio * job.model.stored_bytes - written, 1)
        limits["max_size_ratio"] /= waiting
    return _with_gates(own, own.config.gates.model_copy(update=limits))


def _with_gates(job: Job, gates: Gates) -> Job:
    return replace(job, config=job.config.model_copy(update={"gates": gates}))


def _smaller(job: Job, part: Part) -> tuple[Draft, int]:
    """One model's draft, and its size."""
    draft, gates = quantize_parts(job, part.samples, {WHOLE: part}), job.config.gates
    tune = draft.sections["calibration"].tune
    if tune and "max_size_ratio" in tune.conflict and limits_drift(gates):
        # Its share is no gate of the user's, and the larger models may make up for it.
        unlimited = _with_gates(job, gates.model_copy(update={"max_size_ratio": None}))
        draft = quantize_parts(unlimited, part.samples, {WHOLE: part.with_unfolded(())})
    with staged_graphs(job, draft.graphs, is_trial=True) as written:
        size = written[WHOLE].stored_bytes
    if size >= job.model.stored_bytes:
        reason = "quantizing would make it no smaller"
        raise refusals.NothingToQuantize(reason, reason)
    return draft, size
