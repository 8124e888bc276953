"""Deciding what to quantize, and saying why not for the rest."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from quantcli.graph.activations import absorbed_clamp
from quantcli.graph.edit import is_decoder, is_op, subgraphs
from quantcli.graph.layers import KINDS, constant_origins, kernel_of
from quantcli.quantize.embedding.record import Skipped
from quantcli.quantize.embedding.split import head_input
from quantcli.quantize.embedding.table import POOL_BLOCK, Table
from quantcli.quantize.plan.choices import Choice, choose, lookup, static_format
from quantcli.quantize.plan.plan import ActivationFormat, LayerPlan, Plan, TablePlan
from quantcli.quantize.plan.quantizers import QuantizerTable
from quantcli.quantize.plan.twins import with_twins
from quantcli.quantize.record import WEIGHTLESS, FloatRecord
from quantcli.quantize.settings import NodeSettings, Settings
from quantcli.runtime import taps
from quantcli.system.errors import ConfigError
from quantcli.targets.scheme import FLOAT, Scheme
from quantcli.targets.target import Target

_LARGE = 1 << 16
# The highest price of a node at which a correction is worth the Add for a new bias.
_BIAS_WORTH = 3
_NOT_STATIC = "without weights, it can be quantized only with static activation scales"
_TOO_WIDE = "set to 16 bits; tables are compressed to 8 or 4"
_SPLIT = "That is for calibrate with --data, and an 8-bit table that is also the output layer."

_Operators = dict[ir.Node, ActivationFormat]


def make_plan(model: ir.Model, tables: Sequence[Table], settings: Settings, has_data: bool) -> Plan:
    """Plan the layers and operators of `model`, and its `tables`."""
    target, owner_of = settings.target, taps.owners(model)
    plan = Plan(target, *plan_tables(tables, settings, model.graph if has_data else None))
    of_tables = {node for planned in plan.tables for node in planned.table.nodes}
    origins = constant_origins(model)
    total = sum(origin.size for value, origin in origins.items() if origin.stored is value)
    chosen: list[Choice] = []
    candidates: _Operators = {}
    left: list[FloatRecord] = []
    for node in (n for n in model.graph.all_nodes() if n not in of_tables and not is_decoder(n)):
        own, why, hidden = settings.nodes[node.name or ""], None, _hidden(node, owner_of)
        reason = own.float_reason or own.compute_reason or hidden
        if is_layer := kernel_of(node) == "float":
            found, why = choose(node, own, target, hidden, origins, total)
            chosen += found
            if found and not why:
                continue
        elif target.tables == "dequantized" and (table := lookup(node, own)):
            chosen.append(table)
        elif FLOAT not in target.schemes and _computes_floats(node):
            why = reason or f"the target has no integer form of {node.op_type}"
        elif held := _large_constant(node):
            why = f"its constant {held.name!r} is not the weight of a layer"
        if target.has_integer_form(node) and not (is_layer and why != WEIGHTLESS):
            requested = _is_requested(node, own, target)
            traits = target.operators[node.op_type]
            if (requested or traits.smart) and not reason and (format_ := static_format(own)):
                candidates[node] = format_
                if is_layer or traits.stores_constants:
                    why = None
            elif requested or (traits.smart and own.vetoed):
                why = why or reason or _NOT_STATIC
        if why:
            left.append(FloatRecord(name=node.name or "", op_type=node.op_type, reason=why))
    left.sort(key=lambda record: record.reason == WEIGHTLESS)  # the least news last
    operators = _integer_operators(candidates, {x.layer.node: x for x in chosen}, settings)
    plan = replace(plan, left_in_float=tuple(left), usage=settings.usage)
    return with_twins(_assemble(plan, model, chosen, operators, settings, has_data), owner_of)


def _computes_floats(node: ir.Node) -> bool:
    return not is_op(node, "Cast", "ConstantOfShape") and any(
        x.dtype == ir.DataType.FLOAT for x in node.outputs
    )


def _large_constant(node: ir.Node) -> ir.Value | None:
    """Such as a position embedding. Tables have a report of their own."""
    for value in () if is_op(node, "Gather") else node.inputs:
        tensor = value.const_value if value else None
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.size >= _LARGE:
            return value
    return None


def _hidden(node: ir.Node, owner_of: dict[ir.Graph, ir.Node]) -> str | None:
    for graph in taps.nesting(node.graph, owner_of):
        if not is_op(owner_of[graph], "If", "Loop"):
            return f"tensors inside {owner_of[graph].op_type} cannot be observed"
    return None


def _is_requested(node: ir.Node, own: NodeSettings, target: Target) -> bool:
    """Whether the user wants `node` quantized wherever it stands."""
    by_name = not target.operators[node.op_type].smart and node.op_type not in (
        *KINDS,
        "Relu",
        "Clip",
    )
    return own.full or (own.named and by_name)


def _integer_operators(
    candidates: _Operators, choices: dict[ir.Node, Choice], settings: Settings
) -> _Operators:
    """Keep the operators whose inputs are quantized anyway, and whose output would have to be."""
    target = settings.target
    requested = {n for n in candidates if _is_requested(n, settings.nodes[n.name or ""], target)}
    integer = {node: choice.layer for node, choice in choices.items() if choice.is_integer}
    offered = {layer.input for layer in integer.values()}
    giving = (x for x in integer.values() if target.layers.get(x.op_type) != "never")
    offered |= {absorbed_clamp(layer.output)[0] for layer in giving}
    inside_layers = {choice.layer.bias_add for choice in choices.values()}
    kept = {
        node: format_
        for node, format_ in candidates.items()
        if (format_.bits == 8 or node in requested) and node not in inside_layers
    }
    result_of = {node: absorbed_clamp(node.outputs[0])[0] for node in kept}
    maker_of = {value: node for node, value in result_of.items()}

    def pays(node: ir.Node) -> bool:
        inputs = target.data_inputs(node).values()
        return all(value in offered or maker_of.get(value) in kept for value in inputs) and any(
            reader in integer or reader in kept for reader in result_of[node].consumers()
        )

    pending = list(kept)
    while pending:
        node = pending.pop()
        if node in kept and node not in requested and not pays(node):
            del kept[node]
            pending += result_of[node].consumers()
            pending += [maker_of[value] for value in node.inputs if value in maker_of]
    return kept


def _assemble(
    plan: Plan,
    model: ir.Model,
    chosen: list[Choice],
    operators: _Operators,
    settings: Settings,
    has_data: bool,
) -> Plan:
    target = plan.target
    table = QuantizerTable(settings, static_format(settings.default), _before_layers(model))
    uses = Counter(choice.layer.weight for choice in chosen)
    reading = {*operators, *(choice.layer.node for choice in chosen if choice.format)}
    as_matmul = {x.layer.node for x in chosen if _is_matmul(x, reading, uses, target)}
    for choice in chosen:
        layer, node = choice.layer, choice.layer.node
        output = target.layers.get("MatMul" if node in as_matmul else node.op_type)
        if choice.format is None:
            if has_data and (unfixed := choice.unfixed_format):
                table.read(node, layer.input, unfixed, layer.channel_axis)
            continue
        table.read(node, layer.input, choice.format, layer.channel_axis)
        feeds_operator = any(n in operators for n in absorbed_clamp(layer.output)[0].consumers())
        if (choice.is_integer or choice.settings.full) and (
            output == "always" or (output == "for_operators" and feeds_operator)
        ):
            table.write(node, layer.output, choice.format, layer.channel_axis)
    table.add_operators(operators)
    on_integers = {x.layer.weight for x in chosen if x.is_integer or x.dynamic}
    layers = []
    for choice in chosen:
        layer, node = choice.layer, choice.layer.node
        op_type = "MatMul" if node in as_matmul else node.op_type
        bias = target.bias if choice.is_integer and op_type in target.layers else None
        layers.append(
            LayerPlan(
                layer,
                choice.scheme,
                weights := choice.weight_format(target, layer.weight in on_integers),
                table.input_of(node, layer.input),
                table.output_of(node),
                choice.dynamic,
                fuses=bias is not None,
                bias=bias(op_type, layer.input, model) if bias else "float",
                shared=uses[layer.weight] > 1,
                at_load=choice.is_decoded_at_load(weights, target),
                takes_bias=layer.bias is not None or settings.usage.node_price <= _BIAS_WORTH,
                as_matmul=node in as_matmul,
            )
        )
    return replace(
        plan,
        layers=tuple(layers),
        operators=table.operator_plans(),
        quantizers=table.quantizers(),
        ties=table.ties(),
    )


def _is_matmul(
    choice: Choice, reading: set[ir.Node], uses: Counter[ir.Value], target: Target
) -> bool:
    """`reading` are the nodes that take their inputs as codes."""
    layer = choice.layer
    wanted = choice.settings.as_matmul and choice.is_integer and uses[layer.weight] == 1
    spares = target.layers.get(layer.op_type) == "always" != target.layers.get("MatMul", "always")
    unclamped = absorbed_clamp(layer.output)[0] is layer.output
    return wanted and spares and unclamped and reading.isdisjoint(layer.output.consumers())


def _before_layers(model: ir.Model) -> set[ir.Value]:
    """The values that the input of some weighted operator is computed from."""
    found: set[ir.Value] = set()
    for node in reversed(list(model.graph.all_nodes())):
        if kernel_of(node) or not found.isdisjoint(node.outputs):
            found.update(() if is_op(node, "Shape") else filter(None, node.inputs))
            found.update(value for graph in subgraphs(node) for value in graph.outputs)
    return found


def plan_tables(
    tables: Iterable[Table], settings: Settings, observed: ir.Graph | None
) -> tuple[tuple[TablePlan, ...], tuple[Skipped, ...]]:
    """Those to compress, and the others. A head in the `observed` graph can have a static scale."""
    planned, skipped = [], []
    for table in tables:
        own = settings.tables[table.name]
        bits = own.scheme.weight_bits
        if reason := own.float_reason or (_TOO_WIDE if bits == 16 else None):
            skipped.append(Skipped(name=table.name, shape=table.shape, reason=reason))
        else:
            table = replace(table, pool_block=own.block_size or POOL_BLOCK)
            if settings.target.tables == "packed":
                table = _packed(table, own, settings.target)
            heads = _static_heads(table, settings, observed) if table.integer_head else ()
            wanted = own.codec == "split" or (own.widened and own.codec == "auto")
            hidden = head_input(table) if wanted and observed and bits == 8 else None
            if own.codec == "split" and hidden is None:
                raise ConfigError(f"Table {table.name!r} cannot take `codec: split`. {_SPLIT}")
            planned.append(TablePlan(table, own, dict(heads), hidden))
    return tuple(planned), tuple(skipped)


def _packed(table: Table, own: NodeSettings, target: Target) -> Table:
    """In the blocks of a layer of its width. Where none fits, a head decodes it at load."""
    scheme = Scheme(own.scheme.weight_bits)
    sizes = {**target.schemes, **target.dense_schemes}[scheme].block_sizes
    if scheme.weight_bits == 4 and not table.tied:
        sizes = tuple(sorted(sizes))  # to make up for even levels, where a codebook would be used
    fitting = (x for x in ([own.block_size] if own.block_size else sizes) if table.width % x == 0)
    return replace(table, packed_block=None if table.flat else next(fitting, None), float_head=True)


def _static_heads(
    table: Table, settings: Settings, observed: ir.Graph | None
) -> Iterator[tuple[str, str]]:
    for head in (reader.node for reader in table.tied):
        x, name = head.inputs[0], head.name or ""
        if (
            x is not None
            and x.graph is observed
            and x.producer()
            and settings.nodes[name].scheme.is_static
        ):
            yield name, x.name or ""
