"""Solving layers in order, each from the rows that reach it in the model quantized so far."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.graph.edit import is_op, subgraphs
from quantcli.graph.layers.patches import sample_rows
from quantcli.numerics.arithmetic import dequantize
from quantcli.numerics.arrays import Array
from quantcli.quantize.emit.graph import Emitter
from quantcli.quantize.methods.method import Method
from quantcli.quantize.plan.plan import LayerPlan, Plan
from quantcli.quantize.solve.solver import Solution, Solver, of_twins
from quantcli.quantize.statistics.collect import Observing
from quantcli.quantize.statistics.requests import Rows
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Runtime, saturates
from quantcli.runtime.stepper import Stepper
from quantcli.system.progress import step


def solve_in_order(
    base: ir.Model,
    solution: Solution,
    solver: Solver,
    methods: Sequence[Method],
    observing: Observing,
) -> Solution:
    """`solution` with all its layers. `base` is the float model with the solution's tables."""
    plan, collector = solution.plan, solver.collector
    plans = defaultdict(list)
    for planned in (x for x in plan.layers if not x.twin_of):
        plans[planned.layer.name].append(planned)
    storage.spill(base)
    emitter = Emitter(seeded(base), solution)
    replayed = range(0, len(observing.batches), collector.position(0).stride)
    batches = {index: observing.batches[index] for index in replayed}
    as_written = not _fuses_exactly(plan, observing.runtime)
    stepper, reachable = Stepper(emitter.model, batches, observing.runtime, as_written), set[str]()
    del batches

    def seen(planned: LayerPlan) -> Array | None:
        """The rows that the statistics hold of the float model; None if they cannot be found."""
        if planned.layer.name not in reachable:
            return None
        node, request, rows = emitter.nodes[planned.layer.name], Rows.of(planned), []
        qparams = solution.quantizers[planned.input].qparams if planned.input else None
        value = node.inputs[0]
        if planned.input and qparams:
            whole_bytes = qparams.type.bits >= 8
            value = (emitter.activations.codes if whole_bytes else emitter.activations.read)(
                planned.input, node
            )
            qparams = qparams if whole_bytes else None
        elif planned.entry:
            value = emitter.activations.transformed(planned.entry, node)
        assert value is not None
        column, zero = stepper.fetch(value), qparams.zero_point if qparams else 0
        for index, size, count in collector[request].draws:
            if index not in stepper.active or (x := column[index]).size != size:
                return None
            rng = collector.position(index).rng(request.key)
            rows.append(sample_rows(x, request.window, count, rng, zero))
        found = (
            dequantize(np.concatenate(rows), qparams.scale, zero)
            if qparams
            else np.concatenate(rows)
        )
        return found if np.isfinite(found.sum()) else None

    def layers_in(graph: ir.Graph, runs: bool) -> Iterator[LayerPlan]:
        for node in list(graph):
            inner = [
                each for body in subgraphs(node) for each in body.all_nodes() if each.name in plans
            ]
            if (name := node.name or "") in plans and emitter.nodes[name] is node:
                reachable.update([name] if runs else ())
                yield from plans[name]
            elif inner and runs and is_op(node, "If"):
                for branch in stepper.branches(node):
                    yield from layers_in(branch, bool(stepper.active))
            elif inner:
                for body in subgraphs(node):
                    yield from layers_in(body, False)

    inputs = solver.inputs_of(solution.quantizers, methods, observing.runtime.cores, seen)
    layers = dict(solution.layers)
    with step("Fitting the layers in order", len(plan.layers)) as advance:
        for planned in layers_in(emitter.model.graph, True):
            if (label := planned.layer.label) not in layers:
                layers[label] = solver.layer(planned, solution.quantizers, methods, inputs)
            emitter.layers.rewrite(planned, layers[label])
            advance(1)
    return replace(solution, layers=layers | of_twins(plan.layers, layers))


def _fuses_exactly(plan: Plan, runtime: Runtime) -> bool:
    """Integer kernels are faster. Other plans need the target's final passes to run correctly."""
    if plan.quantizers and all(x.format.kind == "float" for x in plan.quantizers):
        return True
    if plan.is_mixed_width or (plan.target.pair_bound is None and saturates(runtime)):
        return False
    on_integers = [x.fuses or x.dynamic for x in plan.layers]
    return any(on_integers) and all(x.fuses for x in plan.layers if x.input)
