"""Layers that are one layer, written twice: they read one weight in the two branches of an If.

A merged decoder has such a pair for nearly every weight. The layer in the else branch, which is a
decoder's first step, is fitted. Its twin takes the same numbers, so the weight is stored once.
"""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.graph.edit import attribute, is_op
from quantcli.quantize.plan.plan import LayerPlan, Plan


def with_twins(plan: Plan, owner_of: Mapping[ir.Graph, ir.Node]) -> Plan:
    by_weight = defaultdict(list)
    for planned in plan.layers:
        by_weight[planned.layer.weight].append(planned)
    leaders = {
        second.layer.label: first
        for pair in by_weight.values()
        if len(pair) == 2
        for first, second in (pair, pair[::-1])
        if _are_twins(first, second, owner_of)
    }
    # A twin's input takes the units of its leader's, which no other reader would undo.
    operated = {x for operator in plan.operators for x in operator.inputs.values()}
    for quantizer, readers in plan.readers().items():
        entries = {x.entry if (x := leaders.get(each.layer.label)) else None for each in readers}
        if None in entries or len(entries) > 1 or not operated.isdisjoint([quantizer, *entries]):
            for each in readers:
                leaders.pop(each.layer.label, None)
    leading = {x.layer.label for x in leaders.values()}
    layers = (
        replace(x, leads=x.layer.label in leading, twin_of=leaders.get(x.layer.label))
        for x in plan.layers
    )
    return replace(plan, layers=tuple(layers)) if leaders else plan


def _are_twins(first: LayerPlan, second: LayerPlan, owner_of: Mapping[ir.Graph, ir.Node]) -> bool:
    ours, theirs = first.layer.node.graph, second.layer.node.graph
    owner = owner_of.get(ours) if ours else None
    if owner is None or not is_op(owner, "If") or ours is not attribute(owner, "else_branch"):
        return False
    one, other = (
        np.zeros(0) if (b := x.layer.bias_vector()) is None else b for x in (first, second)
    )
    return (
        theirs is attribute(owner, "then_branch")
        and _form(first) == _form(second)
        and all(x.layer.is_dense and not x.output for x in (first, second))
        and not any(x.entry and x.entry.at_source for x in (first, second))
        and np.array_equal(one, other)
    )


def _form(planned: LayerPlan) -> tuple[object, ...]:
    layer, entry = planned.layer, planned.entry
    grid = entry and (entry.format, entry.axis)
    return layer.output_axis, attribute(layer.node, "alpha", 1.0), planned.weights, grid
