"""One model of a recording as a job of its own, with the gates that concern it."""

from collections.abc import Mapping
from dataclasses import replace

from quantcli.config.gates import DRIFT_GATES, Gates
from quantcli.evaluate.gates import judge_drift
from quantcli.evaluate.job import Job
from quantcli.evaluate.metric import Metric
from quantcli.evaluate.record import Measurements

# These gates are for the models that have such answers. The others are held to the floor.
_ON_SOME = ("min_agreement", "max_kl", "max_perplexity_ratio", "min_top1_agreement")


def member_job(job: Job, part: str) -> Job:
    """Gates on size, time and kernels are about all models together, so it has none of those."""
    own, prefix, gates = job.for_graph(part), job.model.prefix(part), job.config.gates
    metrics = []
    for metric in job.metrics:
        if (output := metric.gate.output) is None:
            metrics.append(metric)
        elif output.startswith(prefix):
            gate = metric.gate.model_copy(update={"output": output.removeprefix(prefix)})
            metrics.append(Metric(gate, metric.function))
    limits = {key: getattr(gates, key) for key in (*DRIFT_GATES, "tolerance")} | {
        "metrics": tuple(metric.gate for metric in metrics),
        "outputs": {
            name.removeprefix(prefix): own_gates
            for name, own_gates in gates.outputs.items()
            if name.startswith(prefix)
        },
    }
    config = own.config.model_copy(update={"gates": Gates().model_copy(update=limits)})
    baseline = job.baseline and job.baseline.of_model(job.model.driver.name_of(part))
    return replace(own, config=config, metrics=tuple(metrics), baseline=baseline)


def with_gates_that_apply(
    job: Job, members: Mapping[str, Job], originals: Mapping[str, Measurements]
) -> dict[str, Job]:
    """`originals` has each model measured against itself, which shows what can be measured."""
    void: dict[str, dict[str, None]] = {part: {} for part in members}
    for key in (key for key in _ON_SOME if getattr(job.config.gates, key) is not None):
        unfit = [part for part in members if not _applies(key, originals[part])]
        if len(unfit) == len(members):
            message = (
                "fits no model of the recording. Remove it; replay judges the program's lines."
            )
            raise job.config._origin.error(("gates", key), message)
        for part in unfit:
            void[part][key] = None
    found = {}
    for part, own in members.items():
        gates = own.config.gates.model_copy(update=void[part])
        found[part] = replace(own, config=own.config.model_copy(update={"gates": gates}))
    return found


def _applies(key: str, measured: Measurements) -> bool:
    if key == "min_top1_agreement":
        return measured.drift is not None and any(x.classifier for x in measured.drift.outputs)
    return all(x.value is not None for x in judge_drift(Gates.model_validate({key: 1}), measured))
