"""Reading a model's graphs, and applying what the config says of their inputs."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from pathlib import Path

import onnx_ir as ir

from quantcli.config.schema import Config
from quantcli.graph.load import Source
from quantcli.graph.symbols import Dim, dimensions
from quantcli.model.layout import WHOLE, Layout
from quantcli.model.model import Model
from quantcli.runtime.session import load
from quantcli.runtime.states import join_states, name_states
from quantcli.system.errors import did_you_mean


def open_model(path: Path, layout: Layout, config: Config) -> Model:
    graphs = {part: load(file) for part, file in layout.items()}
    if WHOLE in graphs:
        _check_states(config, graphs[WHOLE])
        name_states(graphs[WHOLE].model, config.data.states)
    elif config.data.states:
        message = "is for one graph. Name a file, or remove it."
        raise config._origin.error(("data", "states"), message)
    model = Model.of(path, graphs, config.data)
    _check_graph_methods(config, model)
    shapes = _shapes_by_graph(model, config)
    graphs = {part: _with_shapes(x, shapes[part], config) for part, x in graphs.items()}
    join_states([source.model for source in graphs.values()])
    return Model.of(path, graphs, config.data)


def _hint(name: str, known: Collection[str]) -> str:
    listed = list(dict.fromkeys(known))
    return did_you_mean(name, listed) or f" It has {', '.join(listed[:10])}."


def _check_graph_methods(config: Config, model: Model) -> None:
    files = [model.driver.name_of(part) for part in model.graphs]
    for file in config.graph_methods:
        if not model.has_parts:
            message = "is for a model of several graphs. Use `methods`."
            raise config._origin.error(("graph_methods",), message)
        if file not in files:
            message = f"the model has no such graph.{_hint(file, files)}"
            raise config._origin.error(("graph_methods", file), message)


def _check_states(config: Config, source: Source) -> None:
    graph = source.model.graph
    for fed, made in config.data.states.items():
        for name, kind, values in ((fed, "input", graph.inputs), (made, "output", graph.outputs)):
            if name not in (known := [value.name or "" for value in values]):
                message = f"the model has no {kind} {name!r}.{_hint(name, known)}"
                raise config._origin.error(("data", "states", fed), message)


def _shapes_by_graph(model: Model, config: Config) -> dict[str, dict[str, tuple[int, ...]]]:
    """A shape is for each graph that has the input, unless its driver varies the size there."""
    inputs = {
        part: [value.name or "" for value in source.model.graph.inputs]
        for part, source in model.graphs.items()
    }
    found: dict[str, dict[str, tuple[int, ...]]] = {part: {} for part in inputs}
    for name, sizes in config.shapes.items():
        parts = [part for part, names in inputs.items() if name in names]
        if not parts:
            known = [each for names in inputs.values() for each in names]
            message = f"the model has no such input.{_hint(name, known)}"
            raise config._origin.error(("shapes", name), message)
        if not (fixable := [part for part in parts if model.driver.can_fix(part, name)]):
            message = "its size changes from step to step as the model generates. Remove it."
            raise config._origin.error(("shapes", name), message)
        for part in fixable:
            found[part][name] = sizes
    return found


def _with_shapes(source: Source, shapes: Mapping[str, tuple[int, ...]], config: Config) -> Source:
    """Fix these inputs, and whatever shares a symbol with them."""
    inputs = {value.name or "": value for value in source.model.graph.inputs}
    symbols: dict[Dim, Dim] = {}
    for name, sizes in shapes.items():
        dims = dimensions(inputs[name])
        dims = [None] * len(sizes) if dims is None else dims
        for dim, size in zip(dims, sizes, strict=False):
            known = symbols.setdefault(dim, size) if isinstance(dim, str) else dim
            if len(dims) != len(sizes) or known not in (None, size):
                message = f"does not fit {inputs[name].shape}, or another shape. Change it."
                raise config._origin.error(("shapes", name), message)
        inputs[name].shape = ir.Shape(sizes)
    for value in (*inputs.values(), *source.model.graph.outputs):
        if symbols and (dims := dimensions(value)) is not None:
            value.shape = ir.Shape(symbols.get(dim, dim) for dim in dims)
    return replace(source, has_new_shapes=bool(shapes))
