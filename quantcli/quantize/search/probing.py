"""Measuring what one layer's rounding error alone does to the task, for every layer.

Each layer of the float model gets one more term, x @ E, where E is an input. It is that layer's
error in one run and a column of zeros in all others, so the model is loaded only once.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.outputs import Results
from quantcli.graph.edit import Editor
from quantcli.numerics.arrays import Array
from quantcli.quantize.plan.plan import LayerPlan
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.solve.solver import Solution
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Runtime, Session
from quantcli.system.progress import step
from quantcli.system.threads import mapped

_MOST_WORKERS = 4

Group = tuple[LayerPlan, ...]


def harms(
    model: ir.Model,
    solution: Solution,
    groups: Sequence[Group],
    validation: Validation,
    runtime: Runtime,
) -> list[float]:
    """For each group of dense layers of the float `model`, the noise over signal that it causes."""
    layers = [planned for group in groups for planned in group]
    probed, inputs = _with_error_inputs(model, layers)
    # Short runs side by side use the cores better than one run on all of them.
    workers, task = min(runtime.cores, _MOST_WORKERS), validation.task
    session = Session(seeded(probed), replace(runtime, threads=runtime.cores // workers))
    batch = task.shortened(validation.batches[0])
    zeros = {inputs[x.layer.name]: np.zeros((x.layer.depth, 1), np.float32) for x in layers}

    def outputs(errors: Mapping[str, Array]) -> Results:
        return Results(session.run(replace(batch, feeds={**batch.feeds, **zeros, **errors})))

    def harm(group: Group) -> float:
        got = outputs({inputs[x.layer.name]: _error(x, solution) for x in group})
        signal, noise = task.loss(want, got, batch).T
        return float(np.sum(noise / np.where(signal > 0, signal, 1)))

    want, found = outputs({}), []
    with step("Measuring what each layer costs", len(groups)) as advance:
        for each in mapped(harm, groups, workers):
            found.append(each)
            advance(1)
    return found


def _error(planned: LayerPlan, solution: Solution) -> Array:
    """The stored weight less the float one, for inputs in their own units."""
    solved = solution.layers[planned.layer.label]
    rounded = solved.qparams.decode(solved.codes.numpy()[None])[0]
    if planned.entry and (transform := solution.quantizers[planned.entry].transform):
        rounded *= transform.gain[:, None]
    return np.asarray(rounded - planned.layer.matrix()[0])


def _with_error_inputs(
    model: ir.Model, layers: Sequence[LayerPlan]
) -> tuple[ir.Model, dict[str, str]]:
    model, inputs = model.clone(), {}
    editor, nodes = Editor(model), {node.name: node for node in model.graph.all_nodes()}
    for layer in (planned.layer for planned in layers):
        node = nodes[layer.name]
        name = inputs[layer.name] = editor.fresh(f"{layer.name}_error")
        model.graph.inputs.append(error := ir.val(name, ir.DataType.FLOAT, (layer.depth, None)))
        term = editor.before(node, "MatMul", [node.inputs[0], error], name)
        node.append(add := editor.node("Sum", [None, term], name))
        editor.take_over(node.outputs[0], add.outputs[0])
        add.replace_input_with(0, node.outputs[0])
    return model, inputs
