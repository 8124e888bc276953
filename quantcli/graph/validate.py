"""onnx's checker, without reading the weights."""

import onnx
import onnx_ir as ir

from quantcli.graph import storage


def checker_objection(model: ir.Model) -> str | None:
    """What `onnx.checker`'s full check finds wrong with `model`, if anything."""
    storage.spill(model)
    large = [pair for pair in storage.initializers(model) if storage.is_large(pair[1])]
    try:
        for value, tensor in large:
            # The checker looks for no file behind a location that starts with "#".
            shape = ir.Shape(tensor.shape.numpy())
            value.const_value = ir.ExternalTensor("#", 0, 0, tensor.dtype, shape=shape, name="")
        content = ir.serde.serialize_model(model).SerializeToString()
    finally:
        for value, tensor in large:
            value.const_value = tensor
    try:
        onnx.checker.check_model(content, full_check=True)
    except Exception as error:  # the errors of its C++ side share no base class
        return " ".join(str(error).split())[:300].rstrip(".")
    return None
