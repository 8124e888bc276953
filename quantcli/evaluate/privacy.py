"""Keeping the user's data out of a report, which CI systems publish."""

from quantcli.evaluate.record import Answer, ChangedSample, Measurements
from quantcli.registry import task_named


def without_samples(measured: Measurements) -> Measurements:
    """Each changed sample keeps its place in the data, and an answer that does not quote it.

    Masks and boxes go with the picture, since they trace what it shows.
    """
    task, generation = measured.task, measured.generation
    if task and measured.drift:
        has_text = any(output.kind == "text" for output in measured.drift.outputs)
        quotes = has_text or task_named(task.name).quotes_data
        changed = tuple(
            ChangedSample(
                source=sample.source,
                before=Answer(text="" if quotes else sample.before.text),
                after=Answer(text="" if quotes else sample.after.text),
            )
            for sample in task.changed
        )
        task = task.model_copy(update={"changed": changed})
    if generation:
        texts = dict.fromkeys(("prompt", "text_before", "text_after"), "")
        generation = generation.model_copy(update=texts)
    return measured.model_copy(update={"task": task, "generation": generation})
