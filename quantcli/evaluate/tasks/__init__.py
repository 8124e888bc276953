"""What a model is for, which decides what counts as damage to it: one file a task."""

import onnx_ir as ir

from quantcli import registry
from quantcli.evaluate.tasks.task import Task


def recognise(model: ir.Model) -> Task:
    found = (registry.load(entry).recognise(model) for entry in registry.TASKS.values())
    task: Task = next(filter(None, found))
    return task
