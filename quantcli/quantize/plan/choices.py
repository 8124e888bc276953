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
from quantcli.quantize.plan.plan import ActivationFormat, WeightFormat
from quantcli.quantize.record import WEIGHTLESS
from quantcli.quantize.settings import NodeSettings
from quantcli.targets.scheme import FLOAT, W8_AT_LOAD, Kernel, Scheme
from quantcli.targets.target import Target

_FILTER_BANK = "it is a filter bank before a Log, which would magnify the noise in quiet bands"
_SPECTRUM = "it gives a spectrum, whose quiet bands one scale would crush"
_ANGLES = "it gives angles for a Sin or Cos, where a small relative error is a large one in phase"
_NO_BLOCKS = "the target takes 4 bits only in a matrix that whole blocks divide"
DEFAULT_BLOCK = 32
# Under this many weights, a decoder takes more room than the codes save.
_WORTH_DECODING, _SMALLEST_TABLE = 256, 4096


@dataclass(frozen=True)
class Choice:
    layer: Layer
    settings: NodeSettings
    format: ActivationFormat | None = None
    dynamic: bool = False
    # The target has a kernel for these widths.
    is_integer: bool = False

    def weight_format(self, target: Target, on_integers: bool) -> WeightFormat:
        """If any reader of the weight is `on_integers`, all keep its bound, and share its codes."""
        layer, own, scheme = self.layer, self.settings, self.settings.scheme
        stacked = not (layer.is_dense or layer.channel_axis == 1 or isinstance(layer, Stored))
        per_channel, block = own.per_channel and not stacked, None
        if layer.is_dense and per_channel and scheme.activation_bits is None and not scheme.at_load:
            block = own.block_size or (DEFAULT_BLOCK if scheme.weight_bits == 4 else None)
        if isinstance(layer, Stored) and target.kernel(layer, scheme).kind != "at load":
            per_channel &= sum(size > 1 for size in layer.scale_shape) == 1  # as DequantizeLinear
        bits = scheme.weight_bits
        # Unsigned blocks have zero points, which are worth most where there are only 16 codes.
        signed = target.symmetric or block is None or bits != 4
        bound = target.pair_bound if on_integers and bits == 8 and not block else None
        return WeightFormat(IntType(bits, signed), per_channel, block, bound)

    @property
    def scheme(self) -> Scheme:
        """That of its settings, less any activations that it has no use for."""
        scheme = self.settings.scheme
        return scheme if self.format or self.dynamic else scheme.weights_alone

    @property
    def unfixed_format(self) -> ActivationFormat | None:
        """For an input that has no static scale, but whose channels are worth rescaling."""
        own, scheme = self.settings, self.settings.scheme
        if self.dynamic and self.layer.is_plain:
            return ActivationFormat(8, "uint8", own.observer, None, "dynamic")
        alone = scheme.activation_bits is None and self.layer.is_dense and not scheme.at_load
        if alone and own.per_channel and (scheme.weight_bits == 4 or own.widened):
            return ActivationFormat(16, "uint8", Observer(), None, "float")
        return None

    def is_decoded_at_load(self, weights: WeightFormat, target: Target) -> bool:
        return target.kernel(self.layer, self.scheme).kind == "at load" and not weights.block_size


def static_format(own: NodeSettings) -> ActivationFormat | None:
    if own.scheme.activation_bits is None or own.scheme.dynamic:
        return None
    bits = own.scheme.activation_bits
    return ActivationFormat(bits, own.activation_dtype, own.observer, own.threshold)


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
    if why := own.float_reason or layer.refusal():
        return [], why
    if not own.full and (why := target.skips(layer, layer.weights / max(total, 1))):
        return [], why
    spectrum = None
    if FLOAT in target.schemes:
        if (spectrum := spectrum_reader(layer.output)) == "Log":
            return [], _FILTER_BANK
        if is_angle(layer.output):
            return [], _ANGLES

    scheme = own.scheme
    storing = replace(own, scheme=Scheme(max(scheme.weight_bits, 8), at_load=True))
    if type(layer) is Layer or (why := layer.obstacle() or hidden):
        stored = stored_layers(node, why or "")
        why = stored[0].obstacle() if stored else WEIGHTLESS
        found = [Choice(x, storing) for x in stored if x.weights >= _WORTH_DECODING]
        return found, why and _stored_because(why, storing) if found else why
    if why := own.compute_reason or (_SPECTRUM if spectrum and scheme.activation_bits else None):
        return [Choice(layer, storing)], _stored_because(why, storing)

    kernel = target.kernel(layer, scheme)
    if kernel.block_sizes:
        if (size := fitting_block(layer, own, kernel)) is None:
            return [Choice(layer, storing)], _stored_because(_NO_BLOCKS, storing)
        own = replace(own, block_size=size)
    if layer.op_type not in target.layers and not own.full:
        return [Choice(layer, own)], None
    is_integer = kernel.kind == "integer"
    dynamic = is_integer and scheme.dynamic and node.op_type != "ConvTranspose"
    return [Choice(layer, own, static_format(own), dynamic, is_integer and scheme.is_static)], None


def fitting_block(layer: Layer, own: NodeSettings, kernel: Kernel) -> int | None:
    """For a kernel that takes only some sizes of block: the first that divides the layer's axis."""
    sizes = [own.block_size] if own.block_size else kernel.block_sizes
    return next((size for size in sizes if layer.is_dense and layer.depth % size == 0), None)


def lookup(node: ir.Node, own: NodeSettings) -> Choice | None:
    """For a target that dequantizes a table whole, and then looks rows up."""
    table = node.inputs[0] if is_op(node, "Gather") and not own.float_reason else None
    if table is None or not is_constant(table) or not is_weight(table):
        return None
    size = table.const_value.size if table.const_value is not None else 0
    storing = replace(own, scheme=W8_AT_LOAD)
    layer = Lookup(node, 0, Origin(table, size, False), size)
    return Choice(layer, storing) if size >= _SMALLEST_TABLE else None


def _stored_because(why: str, own: NodeSettings) -> str:
    return f"{why}; its weights are stored in {own.scheme.weight_bits} bits"
