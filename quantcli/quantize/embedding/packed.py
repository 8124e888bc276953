"""Reading a table with onnxruntime's operators for blocks, which a GPU runs on the packed codes.

Lookups and a head share one copy of the codes.
"""

import onnx_ir as ir

from quantcli.graph.edit import RUNTIME_DOMAIN
from quantcli.quantize.embedding.stored import Stored
from quantcli.quantize.embedding.writer import Writer, ints


def packed_rows(write: Writer, stored: Stored, ids: ir.Value) -> ir.Value:
    """Float32 rows [*ids, width]. An id out of range gives zeros, where a Gather would fail."""
    coding = stored.coding
    codes = write.op("Reshape", stored.codes, ints([stored.table.height, -1]))
    sizes = {"bits": coding.bits, "block_size": coding.block, "quantize_axis": 1}
    scales = write.widened(stored.scales)
    rows = write.op("GatherBlockQuantized", codes, ids, scales, domain=RUNTIME_DOMAIN, **sizes)
    if stored.gain is not None:
        rows = write.op("Mul", rows, stored.gain)
    if stored.shares is None:
        return rows
    shares = write.op("Gather", write.along("Unsqueeze", write.widened(stored.shares), 1), ids)
    return write.op("Add", rows, write.op("Mul", shares, stored.centre))


def packed_product(write: Writer, stored: Stored, x: ir.Value) -> ir.Value:
    """x @ table.T, without what the rows have in common."""
    coding, scales = stored.coding, write.widened(stored.scales)
    sizes = {"K": coding.width, "N": stored.table.height, "bits": coding.bits}
    scaled = x if stored.gain is None else write.op("Mul", x, stored.gain)
    return write.op(
        "MatMulNBits",
        scaled,
        stored.codes,
        scales,
        domain=RUNTIME_DOMAIN,
        block_size=coding.block,
        **sizes,
    )
