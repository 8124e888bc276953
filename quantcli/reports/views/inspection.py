"""What is in a model: ports, weights, scales and kernels."""

from quantcli.evaluate.inspection.record import InspectionRecord, PortRecord, QuantizerRecord
from quantcli.evaluate.record import KernelRecord
from quantcli.reports.blocks import (
    Block,
    Cell,
    Histogram,
    Histograms,
    Profile,
    Table,
    number,
    share,
    size,
)
from quantcli.reports.views.calibration import scales
from quantcli.reports.views.drift import decibels
from quantcli.reports.views.summary import kernel_name

_BRIEF_ROWS = 5
_BRIEF_FLOAT_ROWS = 3
_OPERATORS_NAMED = 4


def facts(record: InspectionRecord) -> list[tuple[str, str | Cell]]:
    opsets = ", ".join(f"{domain or 'opset'} {v}" for domain, v in record.opsets.items())
    common = ", ".join(f"{n} {op}" for op, n in list(record.operators.items())[:_OPERATORS_NAMED])
    more = ", ..." if len(record.operators) > _OPERATORS_NAMED else ""
    stored = ", ".join(f"{size(n).text} {dtype}" for dtype, n in record.bytes_by_dtype.items())
    return [
        ("Format", opsets + (f"; from {record.producer}" if record.producer else "")),
        ("Nodes", f"{sum(record.operators.values()):,}: {common}{more}"),
        ("Weights", stored or "none"),
    ]


def contents(record: InspectionRecord) -> list[Block]:
    tensors: list[list[str | Cell]] = [
        [tensor.name, tensor.dtype, str(list(tensor.shape)), size(tensor.bytes)]
        for tensor in record.tensors
    ]
    operators: list[list[str | Cell]] = [[op, number(n, ",")] for op, n in record.operators.items()]
    return [
        Table("Inputs", ["name", "type", "shape"], list(map(_port, record.inputs)), _BRIEF_ROWS),
        Table(
            "Outputs",
            ["name", "type", "shape"],
            list(map(_port, record.outputs)),
            _BRIEF_FLOAT_ROWS,
        ),
        Table("Largest tensors", ["name", "type", "shape", "size"], tensors, _BRIEF_FLOAT_ROWS),
        Table("Operators", ["type", "nodes"], operators, brief=0),
    ]


def quantization(record: InspectionRecord, kernels: KernelRecord | None) -> list[Block]:
    """Each layer's scales and kernel; with a reference to compare with, its error too."""
    if not record.layers and not record.activations:
        return []
    layers = kernels.layers if kernels else ()
    in_float: list[list[str | Cell]] = [
        [layer.name, layer.op_type, number(layer.weights, ",")]
        for layer in sorted(layers, key=lambda layer: -layer.weights)
        if layer.kernel == "float"
    ]
    depths = [(layer.name, layer.sqnr_db) for layer in record.layers if layer.sqnr_db is not None]
    observed = sorted((q for q in record.activations if q.observed), key=_error)
    return [
        Profile("Error by depth", depths),
        _layers(record, {layer.name: kernel_name(layer) for layer in layers}),
        Table("Left in float", ["layer", "type", "weights"], in_float, _BRIEF_FLOAT_ROWS),
        Histograms(
            "Activations and their chosen ranges", [*filter(None, map(_histogram, observed))]
        ),
        _activations(record),
    ]


def _port(port: PortRecord) -> list[str | Cell]:
    dims = None if port.shape is None else ["?" if dim is None else str(dim) for dim in port.shape]
    return [port.name, port.dtype, "unknown" if dims is None else f"[{', '.join(dims)}]"]


def _error(quantizer: QuantizerRecord) -> tuple[bool, float]:
    return quantizer.sqnr_db is None, quantizer.sqnr_db or 0


def _grid(quantizer: QuantizerRecord | None) -> list[Cell]:
    """Scale and zero point."""
    if quantizer is None or quantizer.granularity == "dynamic":
        return [Cell("dynamic" if quantizer else "-"), Cell("-")]
    low, high = quantizer.zero_point_min, quantizer.zero_point_max
    zero = number(low, "g") if low == high else Cell(f"{low}..{high}", low)
    return [scales(quantizer.scale_min, quantizer.scale_max), zero]


def _clipped(quantizer: QuantizerRecord | None) -> Cell:
    return share(quantizer.observed.clipped if quantizer and quantizer.observed else None)


def _layers(record: InspectionRecord, kernel_of: dict[str, str]) -> Table:
    measured = any(layer.sqnr_db is not None for layer in record.layers)
    brief = ["input scale", "zero point", "weights", "kernel"]
    rest = ["type", "input", "weight scales", "weight zero point"]
    if measured:
        brief = ["SQNR dB", "input scale", "zero point", "clipped", "kernel"]
        rest += ["weights", "weight dB"]
    rows: list[list[str | Cell]] = []
    for layer in sorted(record.layers, key=lambda x: (x.sqnr_db is None, x.sqnr_db or 0)):
        weight = layer.weight
        cells: dict[str, str | Cell] = {
            "SQNR dB": decibels(layer.sqnr_db),
            **dict(zip(("input scale", "zero point"), _grid(layer.input), strict=True)),
            **dict(zip(("weight scales", "weight zero point"), _grid(weight), strict=True)),
            "clipped": _clipped(layer.input),
            "weights": f"{weight.dtype}/{weight.granularity}" if weight else "-",
            "weight dB": decibels(weight.sqnr_db if weight else None),
            "kernel": kernel_of.get(layer.name, "-"),
            "type": layer.op_type,
            "input": (layer.input.dtype or "-") if layer.input else "float",
        }
        rows.append([layer.name, *(cells[column] for column in brief + rest)])
    title = "Layers, most error first" if measured else "Quantized layers"
    return Table(title, ["layer", *brief, *rest], rows, _BRIEF_ROWS, 1 + len(brief))


def _activations(record: InspectionRecord) -> Table:
    columns = ["tensor", "type", "scale", "zero point", "SQNR dB", "clipped"]
    if not any(quantizer.observed for quantizer in record.activations):
        columns = columns[:-2]
    rows: list[list[str | Cell]] = [
        [q.tensor, q.dtype or "-", *_grid(q), decibels(q.sqnr_db), _clipped(q)]
        for q in sorted(record.activations, key=_error)
    ]
    return Table("Activations", columns, [row[: len(columns)] for row in rows], brief=0)


def _histogram(quantizer: QuantizerRecord) -> Histogram | None:
    seen = quantizer.observed
    if seen is None:
        return None
    caption = f"{quantizer.sqnr_db:.1f} dB, {share(seen.clipped).text} clipped"
    return Histogram(quantizer.tensor, caption, seen.counts, seen.span, seen.grid)
