"""The nodes that fusion merges into others, and keeping some of them out of it."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from quantcli.fusion.steps import read_step
from quantcli.graph.layers import kernel_of

# Fusion leaves alone every node that has a mark of quantcli's.
_KEPT = "quantcli.kept"


@dataclass(frozen=True)
class InputFold:
    """A `node` that scaled the input of a `layer`, and its largest scale over its least."""

    node: str
    layer: str
    scale_ratio: float


def keep_out_of_fusion(model: ir.Model, names: Collection[str]) -> None:
    """Mark these nodes, and no others."""
    for node in model.graph.all_nodes():
        if node.name in names:
            node.metadata_props[_KEPT] = ""
        else:
            node.metadata_props.pop(_KEPT, None)


def layer_names(model: ir.Model) -> set[str]:
    return {node.name or "" for node in model.graph.all_nodes() if kernel_of(node)}


def input_folds(unfused: ir.Model, heirs: Mapping[str, str]) -> Iterator[InputFold]:
    """`heirs` has the node that each of the others was merged into."""
    pending: dict[str, list[ir.Node]] = {}
    for node in unfused.graph.all_nodes():
        name = node.name or ""
        if name in heirs:
            pending.setdefault(heirs[name], []).append(node)
        elif kernel_of(node):
            for earlier in pending.get(name, ()):
                step = read_step(earlier)
                if step is not None and (scales := np.abs(step.scale[step.scale != 0])).size:
                    yield InputFold(earlier.name or "", name, float(scales.max() / scales.min()))
