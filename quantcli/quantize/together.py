"""`calibrate` on a model of several graphs. Each is fitted to what the float model feeds it."""

from dataclasses import replace

from quantcli.config.gates import Gates
from quantcli.data.open import DataSource
from quantcli.data.steps import record_steps
from quantcli.data.text import DECODER_TEXT
from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.job import Draft, Job
from quantcli.evaluate.together import Jobs, joined, original_of
from quantcli.quantize.pipeline import quantize
from quantcli.quantize.plan.refusals import check_settings
from quantcli.quantize.samples import Samples, open_samples
from quantcli.runtime.decoding import DECODER, ENCODER
from quantcli.system.errors import ConfigError, ModelError


def open_sources(jobs: Jobs, data: DataSource | None, eval_data: DataSource | None) -> Samples:
    """The encoder's samples, or without an encoder the decoder's texts."""
    first = jobs.get(ENCODER, jobs[DECODER])
    return open_samples(
        first.source, first.config, data, eval_data, None if ENCODER in jobs else DECODER_TEXT
    )


def quantize_together(jobs: Jobs, samples: Samples) -> tuple[dict[str, Draft], Draft]:
    """A draft of each graph, and one with what the report says of them all."""
    config = jobs[DECODER].config
    if config.tune.enabled and needs_data(config.gates):
        raise ConfigError(
            "--tune can aim a model of several graphs at --max-size only. Remove the other gates, "
            "and check them afterwards with `quantcli compare`."
        )
    drafts = {
        part: quantize(_alone(jobs, part), own) for part, own in _divided(jobs, samples).items()
    }
    sections = {
        name: joined(jobs, {part: x.sections[name] for part, x in drafts.items()})
        for name in drafts[DECODER].sections
    }
    counts = {"samples": samples.fitting.samples, "steering_samples": samples.validation.samples}
    assert sections["calibration"] is not None
    sections["calibration"] = sections["calibration"].model_copy(update=counts)
    whole = Draft(
        drafts[DECODER].model,
        verdicts=[verdict for x in drafts.values() for verdict in x.verdicts],
        warnings=[*samples.notes, *(text for x in drafts.values() for text in x.warnings)],
        remarks=samples.fitting.remarks,
        sections=sections,
    )
    _check_effect(jobs[DECODER], whole)
    return drafts, whole


def _divided(jobs: Jobs, samples: Samples) -> dict[str, Samples]:
    if not samples.fitting:
        return dict.fromkeys(jobs, Samples())
    original = original_of(jobs)
    fitting, validation = (
        record_steps(*original, x) for x in (samples.fitting, samples.validation)
    )
    return {
        k: Samples(fitting[k], validation[k], fitting[k], is_single=samples.is_single) for k in jobs
    }


def _alone(jobs: Jobs, part: str) -> Job:
    """The gates are for the whole. A pattern has to fit a name in only one of the graphs."""
    job = jobs[part]
    update = {
        "gates": Gates(max_size_ratio=job.config.gates.max_size_ratio),
        "task": "none" if part == ENCODER else "language-model",
    }
    others = (x.source.model for x in jobs.values() if x is not job)
    return replace(job, config=job.config.model_copy(update=update), siblings=tuple(others))


def _check_effect(job: Job, whole: Draft) -> None:
    layers, tables = whole.sections["calibration"].layers, whole.sections["embedding"]
    tables = tables.tables if tables else ()
    if not (layers or tables or job.config.float_type == "float16"):
        raise ModelError(
            f"{job.source.path.parent} has nothing to quantize. Start from the float model, and "
            "check `exclude` and `quantize_op_types`."
        )
    check_settings(job.config, any("block" in x.weight.granularity for x in layers), tables)
