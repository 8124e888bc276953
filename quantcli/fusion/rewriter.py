"""The edits that rules are made of. Each leaves no dead node behind to pass for a consumer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from quantcli.graph import storage
from quantcli.graph.edit import Editor, is_constant, operand, opset, subgraphs
from quantcli.numerics.arrays import Array

_CHUNK_ELEMENTS = 1 << 20
_STORED_FROM_BYTES = 256 << 10


class Rewriter(Editor):
    """An editor that keeps names, copies shared weights on write and clears up as it goes."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self._removed: list[str] = []
        self._heir: ir.Node | None = None

    def take_merges(self) -> dict[str, str]:
        """For each node removed since the last call, any node that now does its work."""
        heir, removed = self._heir, self._removed
        self._heir, self._removed = None, []
        if heir is None or heir.name is None:
            return {}
        return {name: heir.name for name in removed if name != heir.name}

    def constant(self, content: ArrayLike | ir.TensorProtocol, stem: str) -> ir.Value:
        """A new initializer. A large one goes straight to disk, so that they do not pile up."""
        if isinstance(content, np.ndarray) and content.nbytes >= _STORED_FROM_BYTES:
            content = storage.store([content], ir.DataType.from_numpy(content.dtype), content.shape)
        return super().constant(content, stem)

    def replace(
        self,
        last: ir.Node,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        named: ir.Node | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Node:
        """Compute `last`'s result by one new node, which takes the name of `named` or `last`."""
        named = named or last
        node = self.node(op_type, inputs, "fused", domain, **attributes)
        last.prepend(node)
        node.doc_string = named.doc_string
        node.metadata_props.update(named.metadata_props)
        self.take_over(last.outputs[0], node.outputs[0])
        self.prune(last)
        node.name = named.name if named.graph is None else self.fresh(f"{named.name}_{op_type}")
        self._heir = node
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        return node

    def along(self, anchor: ir.Node, op_type: str, value: ir.Value, axes: list[int]) -> ir.Value:
        """Insert a Squeeze or Unsqueeze, in the form of the model's opset."""
        stem = f"{anchor.name}_{op_type}"
        if opset(self.model) < 13:
            return self.before(anchor, op_type, [value], stem, axes=axes)
        return self.before(anchor, op_type, [value, self.constant(axes, f"{stem}_axes")], stem)

    def bypass(self, old: ir.Value, new: ir.Value) -> None:
        """Read `new` wherever `old` was read. If `old` is a graph output, `new` takes its name."""
        if old.is_graph_output():
            self.take_over(old, new)
        else:
            old.replace_all_uses_with(new)
        self.prune(old.producer())

    def fix(self, value: ir.Value, content: Array) -> None:
        """Replace a computed value by a constant of the same name."""
        self.take_over(value, self.constant(content, "fixed"))
        self.prune(value.producer())

    def absorb(self, node: ir.Node, follower: ir.Node) -> None:
        """Drop `follower`, whose work `node` now does."""
        self._heir = self._heir or node
        self.take_over(follower.outputs[0], node.outputs[0])
        self.prune(follower)

    def rewire(self, node: ir.Node, index: int, value: ir.Value | None) -> None:
        old, self._heir = operand(node, index), self._heir or node
        if index >= len(node.inputs):
            node.resize_inputs(index + 1)
        node.replace_input_with(index, value)
        if old is not None:
            self._drop_if_unused(old)
            self.prune(old.producer())

    def set_constant(
        self, node: ir.Node, index: int, content: ArrayLike | ir.TensorProtocol, role: str
    ) -> None:
        """Give `node` this constant: under the old one's name if no other node reads that."""
        old = operand(node, index)
        new = self.constant(content, f"{node.name}_{role}")
        self.rewire(node, index, new)
        if old is not None and is_constant(old) and not old.is_initializer():
            new.name = old.name

    def scale_constant(self, node: ir.Node, index: int, factor: ArrayLike) -> None:
        """Multiply a constant input by a broadcast factor, a few rows at a time."""
        value = node.inputs[index]
        assert value is not None and value.const_value is not None
        if np.all(np.asarray(factor) == 1):
            return
        weight: Array = value.const_value.numpy()
        if weight.size <= _CHUNK_ELEMENTS:
            self.set_constant(node, index, (weight * np.asarray(factor)).astype(weight.dtype), "w")
            return
        factors = np.broadcast_to(factor, weight.shape)
        rows = max(1, _CHUNK_ELEMENTS // math.prod(weight.shape[1:]))
        chunks = (
            (weight[i : i + rows] * factors[i : i + rows]).astype(weight.dtype)
            for i in range(0, len(weight), rows)
        )
        scaled = storage.store(chunks, value.const_value.dtype, weight.shape)
        self.set_constant(node, index, scaled, "w")

    def prune(self, start: ir.Node | None) -> None:
        """Remove `start` if nothing reads it, then whatever only it read."""
        pending = [start]
        while pending:
            node = pending.pop()
            if node is None or node.graph is None:
                continue
            if any(value.uses() or value.is_graph_output() for value in node.outputs):
                continue
            nested = [inner for graph in subgraphs(node) for inner in graph.all_nodes()]
            sources = [v for reader in (node, *nested) for v in reader.inputs if v is not None]
            for inner in nested:
                inner.resize_inputs(0)
            node.graph.remove(node, safe=True)
            self._removed.append(node.name or "")
            for value in sources:
                self._drop_if_unused(value)
                pending.append(value.producer())

    def _drop_if_unused(self, value: ir.Value) -> None:
        unused = not (value.uses() or value.is_graph_output() or value.is_graph_input())
        if unused and value.is_initializer() and value.graph is not None:
            del value.graph.initializers[value.name or ""]
