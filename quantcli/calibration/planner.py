"""Deciding what to quantize, and saying why not for the rest."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.calibration.layers import LAYER_TYPES, WEIGHTLESS, Layer, read_layer
from quantcli.calibration.operators import OPERATORS, absorbed_clamp, data_inputs, has_integer_form
from quantcli.calibration.plan import ActivationScheme, LayerPlan, Plan, WeightScheme
from quantcli.calibration.record import FloatRecord
from quantcli.calibration.sites import SiteTable
from quantcli.config.matching import matches, settings_for
from quantcli.config.schema import Config
from quantcli.core.arithmetic import IntType
from quantcli.core.targets import TARGETS, Target
from quantcli.graph import taps
from quantcli.graph.edit import is_op

_DEFAULT_BLOCK = 32
_LARGE = 1 << 16
# Operators whose weights can be much of a model, but which have no QDQ form.
_OTHER_WEIGHTED = ("LSTM", "GRU", "RNN", "Einsum", "DeformConv")


@dataclass(frozen=True)
class _Choice:
    layer: Layer
    settings: Config
    scheme: ActivationScheme | None
    dynamic: bool

    @property
    def is_integer(self) -> bool:
        return self.scheme is not None and self.scheme.bits == self.settings.bits.weights == 8


def make_plan(
    model: ir.Model,
    config: Config,
    skip: frozenset[str] = frozenset(),
    refused: Mapping[str, str] | None = None,
) -> Plan:
    """Plan `model`. Nodes in `skip` are not ours; those in `refused` stay float for its reason."""
    target, owner_of = TARGETS[config.target], taps.owners(model)
    choices: dict[ir.Node, _Choice] = {}
    candidates: dict[ir.Node, ActivationScheme] = {}
    left: list[FloatRecord] = []
    refused = refused or {}
    for node in model.graph.all_nodes():
        name = node.name or ""
        is_layer = is_op(node, *LAYER_TYPES, *_OTHER_WEIGHTED)
        if name not in skip and not is_layer and (held := _large_constant(node)):
            note = f"its constant {held.name!r} is not the weight of a layer"
            left.append(FloatRecord(name=name, op_type=node.op_type, reason=note))
        if name in skip or not (is_layer or has_integer_form(node)):
            continue
        reason = refused.get(name) or _ruled_out(node, config, owner_of)
        settings = settings_for(config, [name], [node.op_type])
        layer = (reason or read_layer(node)) if is_layer else None
        if isinstance(layer, Layer):
            choices[node] = _choose(layer, settings, target)
        elif not reason and _is_candidate(node, config) and (scheme := _static(settings, target)):
            candidates[node] = scheme
        elif why := layer or refused.get(name) or _unmet(node, settings, reason):
            left.append(FloatRecord(name=name, op_type=node.op_type, reason=why))
    left.sort(key=lambda record: record.reason == WEIGHTLESS)  # the least news last
    operators = _integer_operators(candidates, choices, config)
    free_sizes = any(map(_has_free_size, model.graph.inputs))
    return _assemble(choices, operators, left, config, free_sizes)


def _large_constant(node: ir.Node) -> ir.Value | None:
    """Such as a position embedding. Tables have a report of their own."""
    for value in () if is_op(node, "Gather") else node.inputs:
        tensor = value.const_value if value else None
        if tensor is not None and tensor.dtype.is_floating_point() and tensor.size >= _LARGE:
            return value
    return None


def _ruled_out(node: ir.Node, config: Config, owner_of: dict[ir.Graph, ir.Node]) -> str | None:
    for pattern in config.exclude:
        if matches(pattern, node.name or ""):
            return f"excluded by {pattern}"
    if node.op_type in _OTHER_WEIGHTED:
        return f"{node.op_type} has no quantized form in standard ONNX"
    if config.quantize_op_types is not None and node.op_type not in config.quantize_op_types:
        return f"{node.op_type} is not in quantize_op_types"
    for graph in taps.nesting(node.graph, owner_of):
        if not is_op(owner_of[graph], "If", "Loop"):
            return f"tensors inside {owner_of[graph].op_type} cannot be observed"
    return None


def _static(settings: Config, target: Target) -> ActivationScheme | None:
    bits = settings.bits.activations
    if bits == "float" or settings.activation_scales == "dynamic":
        return None
    dtype = settings.activation_dtype or target.activation_dtype
    return ActivationScheme(bits, dtype, settings.observer, settings.threshold)


def _choose(layer: Layer, settings: Config, target: Target) -> _Choice:
    if layer.op_type not in target.integer_layers and settings.mode != "full":
        return _Choice(layer, settings, None, dynamic=False)
    dynamic = (
        settings.activation_scales == "dynamic"
        and settings.bits.activations == settings.bits.weights == 8
        and layer.op_type != "ConvTranspose"
    )
    return _Choice(layer, settings, _static(settings, target), dynamic)


def _is_requested(node: ir.Node, config: Config) -> bool:
    """Whether the user wants `node` quantized wherever it stands."""
    return config.mode == "full" or (
        not OPERATORS[node.op_type].smart
        and node.op_type not in ("MatMul", "Relu", "Clip")
        and node.op_type in (config.quantize_op_types or ())
    )


def _unmet(node: ir.Node, settings: Config, reason: str | None) -> str | None:
    """Why an operator that the user asked for stays in float."""
    if not _is_requested(node, settings):
        return None
    return reason or "without weights, it can be quantized only with static activation scales"


def _is_candidate(node: ir.Node, config: Config) -> bool:
    return has_integer_form(node) and (OPERATORS[node.op_type].smart or _is_requested(node, config))


def _integer_operators(
    candidates: dict[ir.Node, ActivationScheme], choices: dict[ir.Node, _Choice], config: Config
) -> dict[ir.Node, ActivationScheme]:
    """Keep the operators whose inputs are quantized anyway, and whose output would have to be."""
    integer = {node: choice.layer for node, choice in choices.items() if choice.is_integer}
    offered = {layer.input for layer in integer.values()}
    offered |= {absorbed_clamp(x.output)[0] for x in integer.values() if x.op_type != "MatMul"}
    inside_layers = {choice.layer.bias_add for choice in choices.values()}
    kept = {
        node: scheme
        for node, scheme in candidates.items()
        if (scheme.bits == 8 or _is_requested(node, config)) and node not in inside_layers
    }
    result_of = {node: absorbed_clamp(node.outputs[0])[0] for node in kept}
    maker_of = {value: node for node, value in result_of.items()}

    def pays(node: ir.Node) -> bool:
        inputs = data_inputs(node).values()
        return all(value in offered or maker_of.get(value) in kept for value in inputs) and any(
            reader in integer or reader in kept for reader in result_of[node].consumers()
        )

    pending = list(kept)
    while pending:
        node = pending.pop()
        if node in kept and not _is_requested(node, config) and not pays(node):
            del kept[node]
            pending += result_of[node].consumers()
            pending += [maker_of[value] for value in node.inputs if value in maker_of]
    return kept


def _assemble(
    choices: dict[ir.Node, _Choice],
    operators: dict[ir.Node, ActivationScheme],
    left: list[FloatRecord],
    config: Config,
    free_sizes: bool,
) -> Plan:
    target = TARGETS[config.target]
    table = SiteTable(_static(config, target))
    for choice in choices.values():
        layer = choice.layer
        if choice.scheme is None:
            continue
        table.read(layer.node, layer.input, choice.scheme, layer.channel_axis)
        # Conv has no integer kernel with a float output; Gemm and MatMul have.
        feeds_operator = any(n in operators for n in absorbed_clamp(layer.output)[0].consumers())
        if (choice.is_integer or config.mode == "full") and (
            layer.op_type == "Conv" or (layer.op_type == "Gemm" and feeds_operator)
        ):
            table.write(layer.node, layer.output, choice.scheme, layer.channel_axis)
    table.add_operators(operators)
    uses = Counter(choice.layer.weight for choice in choices.values())
    layers = []
    for node, choice in choices.items():
        layer = choice.layer
        fuses = choice.is_integer and target.integer_bias and node.op_type != "ConvTranspose"
        layers.append(
            LayerPlan(
                layer,
                _weight_scheme(choice, target),
                table.input_of(node, layer.input),
                table.output_of(node),
                choice.dynamic,
                fuses,
                integer_bias=fuses and not (free_sizes and _takes_float_bias(layer)),
                shared=uses[layer.weight] > 1,
            )
        )
    planned = table.operator_plans()
    return Plan(target, tuple(layers), planned, table.sites(), table.ties(), tuple(left))


def _has_free_size(value: ir.Value) -> bool:
    return not all(isinstance(dim, int) and dim >= 0 for dim in value.shape or ())


def _takes_float_bias(layer: Layer) -> bool:
    """It is faster, but on a matrix or a fixed shape the runtime would make a float Gemm of it."""
    x = layer.input
    return layer.op_type == "MatMul" and len(x.shape or ()) > 2 and _has_free_size(x)


def _weight_scheme(choice: _Choice, target: Target) -> WeightScheme:
    layer, settings = choice.layer, choice.settings
    bits = settings.bits.weights
    per_channel = settings.granularity == "channel" and (
        layer.is_dense or layer.op_type != "MatMul"
    )
    block = None
    if layer.is_dense and per_channel and settings.bits.activations == "float":
        block = settings.block_size or (_DEFAULT_BLOCK if bits == 4 else None)
    # Unsigned blocks have zero points, which are worth most where there are only 16 codes.
    signed = target.symmetric or block is None or bits != 4
    bound = target.pair_bound if choice.is_integer or choice.dynamic else None
    return WeightScheme(IntType(bits, signed), per_channel, block, bound)
