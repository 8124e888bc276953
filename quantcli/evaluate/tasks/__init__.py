"""What a model is for, which decides what counts as damage to it: one file a task."""

from dataclasses import replace

from quantcli import registry
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.system.errors import ConfigError


def recognise(evidence: Evidence, name: str = "auto", is_named: bool = True) -> Task:
    """The task that the user names, or that the model states, or whose signs it shows."""
    if name != "auto":
        return _named(evidence, registry.load(registry.TASKS[name]), is_named)
    kinds: list[type[Task]] = [registry.load(entry) for entry in registry.TASKS.values()]
    for kind in kinds:
        if (source := kind.stated_by(evidence)) and (task := _taken_for(evidence, kind)):
            task.reason = source
            return task
    return next(filter(None, (kind.recognise(evidence) for kind in kinds)))


def _taken_for(evidence: Evidence, kind: type[Task]) -> Task | None:
    """None if the outputs do not have the shapes that it needs."""
    return kind.recognise(evidence) or kind.recognise(replace(evidence, forced=True))


def _named(evidence: Evidence, kind: type[Task], by_user: bool) -> Task:
    if task := _taken_for(evidence, kind):
        task.reason = "it was named with --task" if by_user else task.reason
        return task
    shapes = ", ".join(f"{k} {list(x.shape)}" for k, x in list(evidence.results.items())[:4])
    raise ConfigError(
        f"The task {kind.name} needs {kind.needs}, but the model gives {shapes}. Name another."
    )
