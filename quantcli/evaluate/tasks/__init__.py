"""What a model is for, which decides what counts as damage to it: one file a task."""

from dataclasses import replace

from quantcli import registry
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Task
from quantcli.system.errors import ConfigError


def recognise(evidence: Evidence, name: str = "auto", is_named: bool = True) -> Task:
    """The first task that takes the model for its own, or the one that the user names."""
    if name == "auto":
        found = (registry.load(entry).recognise(evidence) for entry in registry.TASKS.values())
        task: Task = next(filter(None, found))
        return task
    kind: type[Task] = registry.load(registry.TASKS[name])
    if named := kind.recognise(evidence) or kind.recognise(replace(evidence, forced=True)):
        named.reason = "it was named with --task" if is_named else named.reason
        return named
    shapes = ", ".join(f"{k} {list(x.shape)}" for k, x in list(evidence.results.items())[:4])
    raise ConfigError(
        f"The task {name} needs {kind.needs}, but the model gives {shapes}. Name another."
    )
