"""Running a graph a few nodes at a time on a set of batches, while its later nodes still change.

Each node runs once, so the time is linear in the depth. Only values that a later node reads are
kept, and large ones wait in scratch files.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from quantcli.graph import storage
from quantcli.graph.edit import is_constant, is_op, subgraphs
from quantcli.runtime.samples import Batch
from quantcli.runtime.session import Runtime, Session
from quantcli.system.threads import mapped

_IN_MEMORY_BYTES, _MOST_WORKERS = 16 << 20, 4


class _Column:
    """One value, for each batch that has it."""

    def __init__(self) -> None:
        self._items: dict[int, Any] = {}
        self._bytes = 0

    def __getitem__(self, index: int) -> Any:
        item = self._items[index]
        return item.numpy() if isinstance(item, storage.StoredTensor) else item

    def __setitem__(self, index: int, item: Any) -> None:
        if (
            isinstance(item, np.ndarray)
            and item.dtype.kind in "fiub"
            and not storage.is_mapped(item)
        ):
            self._bytes += item.nbytes
            if self._bytes > _IN_MEMORY_BYTES and item.nbytes >= storage.STORED_FROM_BYTES:
                item = storage.store([item], ir.DataType.from_numpy(item.dtype), item.shape)
        self._items[index] = item


class Stepper:
    """Values are known by name. With `as_written`, the runtime fuses no quantized operator."""

    def __init__(
        self, model: ir.Model, batches: Mapping[int, Batch], runtime: Runtime, as_written: bool
    ) -> None:
        # So few nodes keep one thread busy and no more, so the batches run side by side.
        self._workers = min(runtime.cores, _MOST_WORKERS)
        self._runtime = replace(runtime, threads=runtime.cores // self._workers)
        self._model, self._as_written = model, as_written
        self._columns: dict[str, _Column] = {}
        self._values: dict[str, ir.Value] = {}
        self._done: set[ir.Node] = set()
        self._open: list[ir.Graph] = []
        self.active = list(batches)
        self._of_constants: set[ir.Node] = set()
        for node in model.graph.all_nodes():
            if self._reads_only_constants(node):
                self._of_constants.add(node)
        for index, batch in batches.items():
            for value in (v for v in model.graph.inputs if v.name in batch.feeds):
                self._keep(value)[index] = batch.feeds[value.name or ""]

    def _reads_only_constants(self, node: ir.Node) -> bool:
        known = (is_constant(v) or v.producer() in self._of_constants for v in node.inputs if v)
        return bool(node.inputs) and all(known) and not any(subgraphs(node))

    def _is_cheap(self, node: ir.Node | None) -> bool:
        """It is run again with each reader: the runtime fuses the two, or cannot output it."""
        if node is None:
            return False
        last = node.inputs[-1] if is_op(node, "QuantizeLinear") else None
        packed = last is not None and last.dtype is not None and last.dtype.bitwidth < 8
        return is_op(node, "DequantizeLinear") or packed or self._reads_only_constants(node)

    def _keep(self, value: ir.Value) -> _Column:
        self._values[value.name or ""] = value
        return self._columns.setdefault(value.name or "", _Column())

    def fetch(self, value: ir.Value) -> Mapping[int, Any] | _Column:
        """`value` for each of the `active` batches."""
        if value.name not in self._columns and value.const_value is not None:
            return dict.fromkeys(self.active, value.const_value.numpy())
        self._compute([value])
        return self._columns[value.name or ""]

    def branches(self, node: ir.Node) -> Iterator[ir.Graph]:
        """Each branch of an If, with `active` narrowed to the batches that take it."""
        condition, outer = node.inputs[0], self.active
        assert condition is not None
        read = [condition, *_read_by(node)]  # for all batches, since later nodes may read them too
        for value in read:
            read += _read_by(maker) if (maker := value.producer()) and self._is_cheap(maker) else ()
        self._compute(
            [condition, *(value for value in read if not self._is_cheap(value.producer()))]
        )
        taken = self.fetch(condition)
        sides = {index: bool(np.all(taken[index])) for index in outer}
        for side, name in ((True, "then_branch"), (False, "else_branch")):
            branch = node.attributes[name].as_graph()
            self.active = [index for index in outer if sides[index] == side]
            self._open.append(branch)
            yield branch
            for result, output in zip(
                branch.outputs if self.active else (), node.outputs, strict=False
            ):
                given, column = self.fetch(result), self._keep(output)
                for index in self.active:
                    column[index] = given[index]
            self._open.pop()
        self.active = outer
        self._done |= {node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())}

    def _compute(self, wanted: Sequence[ir.Value]) -> None:
        wanted = [v for v in wanted if v.name not in self._columns and v.producer() is not None]
        if not wanted:
            return
        nodes, sources = self._segment(wanted)
        self._done.update(node for node in nodes if not self._is_cheap(node))
        later = (
            v
            for node in nodes
            if not self._is_cheap(node)
            for v in node.outputs
            if self._is_needed(v)
        )
        outputs = list(dict.fromkeys([*wanted, *later]))
        fed = {
            name: self._columns[name] for v in sources if (name := v.name or "") in self._columns
        }
        session = self._session(
            nodes, sources, outputs, {k: x[self.active[0]] for k, x in fed.items()}
        )
        columns = {value.name or "": self._keep(value) for value in outputs}

        def run(index: int) -> None:
            results = session.run(Batch({k: x[index] for k, x in fed.items()}, 1, "the data"))
            for name, column in columns.items():
                column[index] = results[name]

        list(mapped(run, self.active, self._workers))
        for name, value in list(self._values.items()):
            # A later edit may ask for a value again, which then is computed from the inputs.
            if not (value in wanted or value.is_graph_input() or self._is_needed(value)):
                del self._values[name], self._columns[name]

    def _is_needed(self, value: ir.Value) -> bool:
        def waits(node: ir.Node) -> bool:
            return (
                any(map(self._is_needed, node.outputs))
                if self._is_cheap(node)
                else node not in self._done and not _is_unread(node)
            )

        ends_a_branch = value.is_graph_output() and value.graph in self._open
        return bool(value.name) and (ends_a_branch or any(map(waits, value.consumers())))

    def _segment(self, wanted: Sequence[ir.Value]) -> tuple[list[ir.Node], list[ir.Value]]:
        """The nodes that `wanted` needs, in running order, and the values that they start from."""
        nodes: dict[ir.Node, None] = {}
        sources: dict[ir.Value, None] = {}
        pending: list[ir.Value | ir.Node] = list(wanted)
        while pending:
            item = pending.pop()
            if isinstance(item, ir.Node):
                nodes[item] = None
            elif item.name in self._columns or (node := item.producer()) is None:
                sources[item] = None
            elif node not in nodes:
                pending += [node, *_read_by(node)]
        return list(nodes), list(sources)

    def _session(
        self,
        nodes: list[ir.Node],
        sources: list[ir.Value],
        outputs: list[ir.Value],
        fed: dict[str, Any],
    ) -> Session:
        graph = onnx.GraphProto(name="segment", node=map(ir.serde.serialize_node, nodes))
        graph.output.extend(onnx.ValueInfoProto(name=value.name) for value in outputs)
        for value in sources:
            if (name := value.name or "") in fed and not isinstance(value.type, ir.OptionalType):
                graph.input.append(_described(name, fed[name]))
            elif value.const_value is not None:
                graph.initializer.append(ir.serde.serialize_tensor(value.const_value))
                graph.initializer[-1].name = name
            else:  # an optional input
                graph.input.append(ir.serde.serialize_value(value))
        opsets = [onnx.helper.make_opsetid(*each) for each in self._model.opset_imports.items()]
        proto = onnx.ModelProto(graph=graph, opset_import=opsets, ir_version=self._model.ir_version)
        return Session(
            storage.from_proto(proto), self._runtime, as_written=self._as_written, quantizes=False
        )


def _read_by(node: ir.Node) -> Iterable[ir.Value]:
    """Its inputs, and what its subgraphs take from outside."""
    inner = [each for graph in subgraphs(node) for each in graph.all_nodes()]
    inside = {each.graph for each in inner} | set(subgraphs(node))
    read = (value for each in (node, *inner) for value in each.inputs if value is not None)
    return dict.fromkeys(value for value in read if value.graph not in inside)


def _is_unread(node: ir.Node, depth: int = 3) -> bool:
    """Whether it starts a short chain that leads nowhere, as a rewrite may leave behind."""
    return depth > 0 and not any(
        value.is_graph_output() or not all(_is_unread(x, depth - 1) for x in value.consumers())
        for value in node.outputs
    )


def _described(name: str, item: Any) -> onnx.ValueInfoProto:
    if isinstance(item, list):
        kind = (
            onnx.helper.np_dtype_to_tensor_dtype(item[0].dtype) if item else onnx.TensorProto.FLOAT
        )
        return onnx.helper.make_tensor_sequence_value_info(name, kind, None)
    kind = onnx.helper.np_dtype_to_tensor_dtype(item.dtype)
    return onnx.helper.make_tensor_value_info(name, kind, [None] * item.ndim)
