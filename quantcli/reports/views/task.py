"""What the model was taken for, how far the two agree on that, and where they differ most."""

from quantcli.evaluate.record import DriftRecord, TaskRecord
from quantcli.reports.blocks import Block, Cell, Comparisons, Table, counted, number

_BRIEF_CLASSES = 3


def facts(task: TaskRecord, drift: DriftRecord | None) -> list[tuple[str, str | Cell]]:
    told = f"{task.name}, since {task.reason}"
    rows: list[tuple[str, str | Cell]] = [
        ("Task", f"{told}. {' '.join(task.sources)}" if task.sources else told)
    ]
    if task.agreement is not None and task.interval and drift:
        low, high = task.interval
        text = f"{task.agreement:.1%} {task.measure} ({low:.1%} to {high:.1%}"
        rows.append(("Agreement", f"{text} on {counted(drift.independent, 'independent sample')})"))
    if task.kept is not None:
        rows.append(("Boxes", f"{task.kept:,} kept, {task.lost:,} lost, {task.new:,} new"))
    if task.mean_cosine is not None:
        rows.append(
            ("Cosine", f"{task.worst_cosine:.5f} at worst, {task.mean_cosine:.5f} on average")
        )
    if task.character_edits is not None:
        rows.append(("Edits", f"{task.character_edits:.2%} of the characters"))
    if task.kl is not None:
        ends = " ({:.3g} to {:.3g})".format(*task.kl_interval) if task.kl_interval else ""
        rows.insert(1, ("KL", f"{task.kl:.3g} nats a token{ends}"))
    if task.words_changed is not None:
        rows.append(("Words", f"{task.words_changed:.1%} changed in the model's own output"))
    if task.mel_distance_db is not None:
        spectrum = f"{task.mel_distance_db:.2f} dB off in the log-mel spectrum"
        rows.append(("Sound", f"{spectrum}, and {task.length_change:.1%} in length, on average"))
    if task.perplexity_before is not None:
        rows.append(("Perplexity", f"{task.perplexity_before:.4g} -> {task.perplexity_after:.4g}"))
    return rows


def blocks(task: TaskRecord) -> list[Block]:
    rows: list[list[str | Cell]] = [
        [each.name, *(number(count, ",") for count in (each.kept, each.lost, each.new))]
        for each in task.classes
    ]
    title = f"{'Pixels' if task.kept is None else 'Boxes'} by class"
    brief = _BRIEF_CLASSES if len(rows) > 1 else 0
    return [
        Table(title, ["class", "kept", "lost", "new"], rows, brief),
        Comparisons("The samples that changed most", task.changed),
    ]
