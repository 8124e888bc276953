"""The schemes that a region could have, and the room and time that each is expected to take."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from quantcli.quantize.allocate.regions import Region, assigned
from quantcli.quantize.embedding.split import head_input
from quantcli.quantize.part import Part
from quantcli.quantize.plan.choices import DEFAULT_BLOCK, fitting_block
from quantcli.quantize.plan.plan import LayerPlan
from quantcli.quantize.settings import NodeSettings
from quantcli.targets.scheme import FLOAT, FLOAT_COST, W4, W8, W8_SPLIT, Kernel, Scheme
from quantcli.targets.target import Target

# The nodes and names that a layer adds to the file. An error here costs a trial and no accuracy,
# since sizes are measured and the estimate is then corrected.
_NODE_BYTES = {"integer": 600, "packed": 400, "at load": 300, "simulated": 300, "float": 0}
# A kernel without a cost of its own dequantizes its weights on every run.
_UNKNOWN_COST = replace(FLOAT_COST, weight=50)


@dataclass(frozen=True)
class Cost:
    """What one choice adds to a model. Time is in the target's units."""

    bytes: float = 0
    time: float = 0
    integer_weights: int = 0
    # The kind of work that the time is for. A clock corrects each kind by its own factor.
    work: str = ""


def settings_of(region: Region, part: Part) -> NodeSettings:
    return region.table.settings if region.table else part.engine.settings.nodes[region.names[0]]


def other_schemes(region: Region, part: Part) -> list[Scheme]:
    """The target's, that keep the activations at least as exact. Its own widths stand."""
    own, target = settings_of(region, part), part.engine.settings.target
    if region.table:
        schemes = list(_of_table(region))
    else:
        listed = dict.fromkeys((*target.schemes, *target.dense_schemes))
        schemes = [x for x in listed if _suits(x, region, own, target)]
    return [] if own.has_own_bits else [scheme for scheme in schemes if scheme != region.scheme]


def _of_table(region: Region) -> Iterator[Scheme]:
    assert region.table is not None
    table, own = region.table.table, region.table.settings
    yield FLOAT
    if own.codec == "auto":
        yield W8
        if not table.tied:
            yield W4
        elif head_input(table):
            yield W8_SPLIT


def _suits(scheme: Scheme, region: Region, own: NodeSettings, target: Target) -> bool:
    if scheme.activation_bits is not None:
        bits = region.scheme.activation_bits
        if bits is None or scheme.activation_bits < bits or scheme.dynamic != region.scheme.dynamic:
            return False
    if scheme.at_load and own.block_size:
        return False
    for planned in region.layers:
        layer, kernel = planned.layer, target.kernel(planned.layer, scheme)
        if kernel.cost is None:
            return False
        # A layer that the plan keeps off its kernel is decoded at load, whatever its scheme says.
        is_held = planned.scheme.at_load and not own.scheme.at_load
        if kernel.kind == "packed" and (is_held or not (layer.is_dense and own.per_channel)):
            return False
        if kernel.block_sizes and not fitting_block(layer, own, kernel):
            return False
    return True


def cost_of(region: Region, scheme: Scheme, part: Part) -> Cost:
    if region.table:
        return _table_cost(region, scheme, part)
    settings = part.engine.settings
    target, own = settings.target, settings.nodes[region.names[0]]
    stored, time, integer_weights = {}, 0.0, 0
    for planned in region.layers:
        layer, kernel = planned.layer, target.kernel(planned.layer, scheme)
        # A packed weight is stored in each graph that reads it, as in both branches of an If.
        copy = layer.weight, layer.node.graph if kernel.kind == "packed" else None
        stored[copy] = _weight_bytes(planned, scheme, kernel, own)
        unknown = FLOAT_COST if kernel.kind in ("at load", "float") else _UNKNOWN_COST
        time += part.engine.costs.of_layer(planned, kernel.cost or unknown)
        if kernel.kind == "integer":
            time += part.engine.costs.of_unfused(planned)
            integer_weights += layer.weights
    nodes = _NODE_BYTES[kernel.kind] * len(region.layers)
    shape = "depthwise" if layer.is_depthwise else "pointwise" if layer.is_pointwise else "other"
    work = f"{kernel.kind} {'dense' if layer.is_dense else shape}".replace("at load", "float")
    return Cost(sum(stored.values()) + nodes, time, integer_weights, work)


def _weight_bytes(planned: LayerPlan, scheme: Scheme, kernel: Kernel, own: NodeSettings) -> float:
    layer = planned.layer
    if scheme == FLOAT:
        return layer.tensor.nbytes
    codes = layer.weights * scheme.weight_bits / 8
    if kernel.kind == "packed" and (scheme.weight_bits == 4 or own.block_size):
        block = fitting_block(layer, own, kernel) or own.block_size or DEFAULT_BLOCK
        return codes + layer.weights / block * (kernel.scale_bytes + scheme.weight_bits / 8)
    outputs = layer.weights // layer.depth if own.per_channel else 1
    return codes + outputs * (
        8 if kernel.kind == "integer" else 4
    )  # an integer bias has scales too


def _table_cost(region: Region, scheme: Scheme, part: Part) -> Cost:
    assert region.table is not None
    table = region.table.table
    if scheme == FLOAT:
        return Cost(table.stored_bytes)
    settings = assigned(part.engine.settings, region.part, {region: scheme})
    solved = part.engine.table(table.name, settings, part.methods.quick)
    return Cost(solved.record.bytes_after, integer_weights=table.size if table.integer_head else 0)
