"""Models quantized by another tool: onnxruntime's own quantizer."""

from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from onnxruntime import quantization

from tests.nets import Feeds, Net


def small_classifier() -> Net:
    """Two convolutions and a Gemm, giving `logits`."""
    net = Net("classifier")
    x = net.op("Relu", net.conv(net.image(), 4, 16))
    x = net.op("Flatten", net.op("Relu", net.conv(x, 16, 16)))
    net.output(net.op("Gemm", x, net.random(1024, 10, scale=0.03), net.random(10), out="logits"))
    return net


def quantize_static(model: Path, output: Path, batches: Sequence[Feeds], **options: Any) -> Path:
    """QDQ with uint8 activations and 7-bit weights, unless `options` say otherwise."""
    feeds = iter(batches)
    reader = SimpleNamespace(get_next=lambda: next(feeds, None))
    defaults = {"activation_type": quantization.QuantType.QUInt8, "reduce_range": True}
    quantization.quantize_static(model, output, reader, **defaults | options)
    return output
