"""How one weighted node is quantized: on integers, in storage alone, or not at all."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from quantcli.config.quantization import Observer
from quantcli.graph.activations import is_angle, spectrum_reader
from quantcli.graph.edit import is_constant, is_op
from quantcli.graph.layers import Layer, read_layer, stored_layers
from quantcli.graph.layers.layer import QUANTIZED, Origin, is_weight
from quantcli.graph.layers.stored import Lookup, Stored
from quantcli.numerics.arithmetic import IntType
from quantcli.quantize.plan.plan import ActivationScheme, WeightScheme
from quantcli.quantize.settings import NodeSettings
from quantcli.targets.target import Target

WEIGHTLESS = "it multiplies two activations, and has no weight"
_FILTER_BANK = "it is a filter bank before a Log, which would magnify the noise in quiet bands"
_SPECTRUM = "it gives a spectrum, whose quiet bands one scale would crush"
_ANGLES = "it gives angles for a Sin or Cos, where a small relative error is a large one in phase"
_NO_BLOCKS = "the target takes 4 bits only in a matrix that whole blocks divide"
_DEFAULT_BLOCK = 32
# Under this many weights, a decoder takes more room than the codes save.
_WORTH_DECODING, _SMALLEST_TABLE = 256, 4096


@dataclass(frozen=True)
class Choice:
    layer: Layer
    settings: NodeSettings
    scheme: ActivationScheme | None = None
    dynamic: bool = False
    # The target has a kernel for these widths.
    is_integer: bool = False

    def weight_scheme(self, target: Target, on_integers: bool) -> WeightScheme:
        """If any reader of the weight is `on_integers`, all keep its bound, and share its codes."""
        layer, own = self.layer, self.settings
        stacked = not (layer.is_dense or layer.channel_axis == 1 or isinstance(layer, Stored))
        per_channel, block = own.per_channel and not stacked, None
        if layer.is_dense and per_channel and own.activation_bits is None and not own.at_load:
            block = own.block_size or (_DEFAULT_BLOCK if own.weight_bits == 4 else None)
        if isinstance(layer, Stored) and target.is_foreign:  # a DequantizeLinear has one axis
            per_channel &= sum(size > 1 for size in layer.scale_shape) == 1
        # Unsigned blocks have zero points, which are worth most where there are only 16 codes.
        signed = target.symmetric or block is None or own.weight_bits != 4
        bound = target.pair_bound if on_integers and own.weight_bits == 8 and not block else None
        return WeightScheme(IntType(own.weight_bits, signed), per_channel, block, bound)

    @property
    def unfixed_scheme(self) -> ActivationScheme | None:
        """For an input that has no static scale, but whose channels are worth rescaling."""
        own = self.settings
        if self.dynamic and self.layer.is_plain:
            return ActivationScheme(8, "uint8", own.observer, None, "dynamic")
        alone = own.activation_bits is None and self.layer.is_dense and not own.at_load
        if alone and own.per_channel and (own.weight_bits == 4 or own.widened):
            return ActivationScheme(16, "uint8", Observer(), None, "float")
        return None

    def is_decoded_at_load(self, weights: WeightScheme, target: Target) -> bool:
        if (
            target.is_foreign
            or self.scheme
            or self.dynamic
            or weights.block_size
            or weights.type.bits < 8
        ):
            return False
        has_kernel = self.layer.is_dense and weights.type.bits == 8
        return self.settings.at_load or (target.decodes_at_load and not has_kernel)


def static_scheme(own: NodeSettings) -> ActivationScheme | None:
    if own.activation_bits is None or own.dynamic:
        return None
    return ActivationScheme(own.activation_bits, own.activation_dtype, own.observer, own.threshold)


def choose(
    node: ir.Node,
    own: NodeSettings,
    target: Target,
    hidden: str | None,
    origins: Mapping[ir.Value, Origin],
    total: int,
) -> tuple[list[Choice], str | None]:
    """A choice for each weight that is quantized, and why the node computes in float if it does."""
    if (layer := read_layer(node)) is None:
        decoded = read_layer(node, origins)
        quantized = decoded is not None and decoded.origin.quantized
        return [], own.float_reason or (QUANTIZED if quantized else WEIGHTLESS)
    if (
        why := own.float_reason
        or layer.refusal()
        or (None if own.full else target.skips(layer, layer.weights / max(total, 1)))
    ):
        return [], why
    spectrum = None if target.all_integer else spectrum_reader(layer.output)
    if spectrum == "Log":
        return [], _FILTER_BANK
    if not target.all_integer and is_angle(layer.output):
        return [], _ANGLES
    storing = replace(own, weight_bits=max(own.weight_bits, 8), activation_bits=None, at_load=True)
    if type(layer) is Layer or (why := layer.obstacle() or hidden):
        stored = stored_layers(node, why or "")
        why = stored[0].obstacle() if stored else WEIGHTLESS
        found = [Choice(x, storing) for x in stored if x.weights >= _WORTH_DECODING]
        return found, why and _stored_because(why, storing) if found else why
    if why := own.compute_reason or (_SPECTRUM if spectrum and own.activation_bits else None):
        return [Choice(layer, storing)], _stored_because(why, storing)
    if target.block_sizes and own.activation_bits is None and own.weight_bits == 4:
        sizes = [own.block_size] if own.block_size else target.block_sizes
        if not (layer.is_dense and (fitting := [x for x in sizes if layer.depth % x == 0])):
            return [Choice(layer, storing)], _stored_because(_NO_BLOCKS, storing)
        own = replace(own, block_size=fitting[0])
    if layer.op_type not in target.layers and not own.full:
        return [Choice(layer, own)], None
    dynamic = own.dynamic and own.activation_bits == own.weight_bits == 8
    scheme, dynamic = static_scheme(own), dynamic and node.op_type != "ConvTranspose"
    on_integers = scheme is not None and scheme.bits in target.kernel_bits and own.weight_bits == 8
    return [Choice(layer, own, scheme, dynamic, on_integers)], None


def lookup(node: ir.Node, own: NodeSettings) -> Choice | None:
    """For a target that dequantizes a table whole, and then looks rows up."""
    table = node.inputs[0] if is_op(node, "Gather") and not own.float_reason else None
    if table is None or not is_constant(table) or not is_weight(table):
        return None
    size = table.const_value.size if table.const_value is not None else 0
    storing = replace(own, weight_bits=8, activation_bits=None, at_load=True)
    layer = Lookup(node, 0, Origin(table, size, False), size)
    return Choice(layer, storing) if size >= _SMALLEST_TABLE else None


def _stored_because(why: str, own: NodeSettings) -> str:
    return f"{why}; its weights are stored in {own.weight_bits} bits"
