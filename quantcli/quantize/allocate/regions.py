"""What the allocator decides on: regions, and the quantized tensors between them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.numerics.sets import connected
from quantcli.quantize.plan.plan import LayerPlan, Plan, Quantizer, TablePlan
from quantcli.quantize.settings import Settings
from quantcli.targets.scheme import FLOAT, W8_SPLIT, Scheme

_FLOAT_REASON = "rounding its weights does too much harm"
# An activation, a scale, a shift and a sum or a join.
_MOST_BETWEEN = 5


@dataclass(frozen=True, eq=False)
class Region:
    """A table, or the layers that read one weight. They change scheme together."""

    # The graph that it is in.
    part: str
    # The one that the config gives it.
    scheme: Scheme
    layers: tuple[LayerPlan, ...] = ()
    table: TablePlan | None = None
    # Operators without weights that the config puts on integers whatever their neighbours do. They
    # go with the last layer before them.
    operators: tuple[str, ...] = ()

    @property
    def layer_weights(self) -> int:
        return sum(planned.layer.weights for planned in self.layers)

    @property
    def names(self) -> tuple[str, ...]:
        if self.table:
            return (self.table.table.name,)
        return tuple(dict.fromkeys(planned.layer.name for planned in self.layers))


@dataclass(frozen=True, eq=False)
class Link:
    """An activation that is quantized as long as its `writer` or one of its `readers` asks."""

    part: str
    quantizer: Quantizer
    writer: Region | None
    readers: tuple[Region, ...]

    @property
    def regions(self) -> tuple[Region, ...]:
        return (self.writer, *self.readers) if self.writer else self.readers


# The scheme of each region that does not have the config's.
Assignment = Mapping[Region, Scheme]


def regions_and_links(part: str, plan: Plan, settings: Settings) -> tuple[list[Region], list[Link]]:
    """Those of one graph. `plan` has the config's schemes."""
    last_layers = _last_layers(plan, settings)
    following = defaultdict(list)
    for operator, layer in last_layers.items():
        if settings.nodes[operator].full or settings.nodes[operator].named:
            following[layer].append(operator)

    regions: list[Region] = []
    region_of: dict[str, Region] = {}
    for layers in _sharing(plan.layers):
        names = dict.fromkeys(planned.layer.name for planned in layers)
        operators = tuple(operator for name in names for operator in following[name])
        regions.append(Region(part, layers[0].scheme, layers, operators=operators))
        region_of |= dict.fromkeys(names, regions[-1])
    region_of |= {operator: region_of[layer] for operator, layer in last_layers.items()}
    for planned in plan.tables:
        own = planned.settings
        scheme = W8_SPLIT if own.codec == "split" else Scheme(own.scheme.weight_bits)
        regions.append(Region(part, scheme, table=planned))
    return regions, _links(part, plan, region_of)


def _sharing(layers: Sequence[LayerPlan]) -> list[tuple[LayerPlan, ...]]:
    """The sets of layers that have a weight or a node in common."""
    indices = defaultdict(list)
    for index, planned in enumerate(layers):
        indices[id(planned.layer.weight)].append(index)
        indices[id(planned.layer.node)].append(index)
    sets = connected(range(len(layers)), indices.values())
    return [tuple(layers[index] for index in members) for members in sets]


def _last_layers(plan: Plan, settings: Settings) -> dict[str, str]:
    """For each integer operator, the last layer before it, or the graph's first."""
    if not plan.layers:
        return {}
    layers = {planned.layer.name for planned in plan.layers}
    operators = {operator.name for operator in plan.operators}
    found, last = {}, plan.layers[0].layer.name
    for name in settings.nodes:
        if name in layers:
            last = name
        elif name in operators:
            found[name] = last
    return found


def _links(part: str, plan: Plan, region_of: Mapping[str, Region]) -> list[Link]:
    writers: dict[Quantizer | None, Region] = {}
    readers: dict[Quantizer | None, list[Region]] = defaultdict(list)
    for planned in plan.layers:
        readers[planned.entry].append(region_of[planned.layer.name])
        writers[planned.output] = region_of[planned.layer.name]
    for operator in plan.operators:
        if region := region_of.get(operator.name):
            writers[operator.output] = region
            for quantizer in operator.inputs.values():
                readers[quantizer].append(region)
    links = (
        Link(part, quantizer, writers.get(quantizer), tuple(dict.fromkeys(readers[quantizer])))
        for quantizer in plan.quantizers
        if quantizer.format.kind != "float"
    )
    return [link for link in links if link.regions]


def neighbours(regions: Sequence[Region]) -> Iterator[tuple[Region, Region, LayerPlan, float]]:
    """Convolutions with only a few plain operators between them.

    Each pair comes with its second layer, and the share of that one's input that the first gives.
    """
    planned = {x.layer.node: (region, x) for region in regions for x in region.layers}
    for region, second in planned.values():
        found, nodes = set[ir.Node](), [second.layer.input.producer()]
        for _ in range(_MOST_BETWEEN if second.layer.window else 0):
            found |= {node for node in nodes if node and node in planned}
            plain = (node for node in nodes if node and node not in planned)
            nodes = list(dict.fromkeys(x.producer() for node in plain for x in node.inputs if x))
        for node in sorted(found, key=lambda node: node.name or ""):
            first, layer = planned[node]
            if layer.layer.window and first is not region:
                yield first, region, second, 1 / len(found)


def assigned(settings: Settings, part: str, assignment: Assignment) -> Settings:
    """One graph's `settings`, with the assignment's schemes."""
    edits: dict[str, dict[str, object]] = {}
    for region, scheme in assignment.items():
        if region.part != part or scheme == region.scheme:
            continue
        if scheme == FLOAT:
            fields: dict[str, object] = {"float_reason": _FLOAT_REASON}
        elif scheme.split:
            fields = {"codec": "split"}
        else:
            widened = settings.default.scheme.weight_bits == 4 and scheme.weight_bits == 8
            fields = {"scheme": scheme, "widened": widened}
        edits |= dict.fromkeys((*region.names, *region.operators), fields)
    return settings.edited(edits) if edits else settings
