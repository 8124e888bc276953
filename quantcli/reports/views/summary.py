"""The first lines of a report: sizes, kernels and latency."""

from collections import Counter

from quantcli.api.report import ClientRecord, Report
from quantcli.evaluate.latency import is_clearly_slower
from quantcli.evaluate.record import KernelRecord, LatencyRecord, LayerKernel
from quantcli.reports.blocks import Cell, counted, size

_FILES_SHOWN = 6


def facts(report: Report) -> list[tuple[str, str | Cell]]:
    before, after = report.reference, report.candidate
    first, second = ("Reference", "Candidate") if report.command == "compare" else ("Model", "")
    rows: list[tuple[str, str | Cell]] = [("Models" if report.models else first, before.path)]
    if after and second:
        rows.append((second, after.path))
    sizes = size(before.bytes).text
    if after:
        sizes += f" -> {size(after.bytes).text} ({after.bytes / before.bytes:.1%})"
    rows.append(("Size", sizes))
    if report.kernels and report.kernels.layers and _is_about_kernels(report, report.kernels):
        rows.append(("Kernels", _kernels(report.kernels)))
    if report.placement:
        parts = (f"{counted(n, 'node')} on {name}" for name, n in report.placement.items())
        rows.append(("Ran", ", ".join(parts)))
    if after and after.opset and before.opset and after.opset > before.opset:
        rows.append(("Opset", f"raised from {before.opset} to {after.opset}"))
    if report.latency and not report.program:
        rows.append(("Speed", latency_cell(report.latency)))
    if report.untimed:
        rows.append(("Speed", f"not timed, since {report.untimed}"))
    if report.client:
        rows.append(("Load with", _client(report.client, report)))
    rows += [("Data", " ".join(report.preprocessing))] if report.preprocessing else []
    if report.calibration and report.embedding and (tables := report.embedding.tables):
        worst = min(table.sqnr_db for table in tables)
        text = f"{len(tables)} compressed, the worst at {worst:.1f} dB"
        if wide := sum(table.wide_rows or 0 for table in tables):
            text += f"; split into {wide:,} common rows at 8 bits and the rest at 5.3"
        rows.append(("Tables", text))
    if report.folder and (names := [each.name for each in report.folder.left_out]):
        more = f" and {len(names) - _FILES_SHOWN} more" if len(names) > _FILES_SHOWN else ""
        rows.append(("Left out", ", ".join(names[:_FILES_SHOWN]) + more))
    return rows


def latency_cell(latency: LatencyRecord) -> Cell:
    text = f"{1 / latency.ratio:.2f} times the original's: {_duration(latency.before_ms)} -> "
    text += f"{_duration(latency.after_ms)}, or {latency.ratio:.2f} of its time"
    text += f" ({latency.note})" if latency.note else ""
    return Cell(text, tone="warn" if is_clearly_slower(latency) else "plain")


def _client(client: ClientRecord, report: Report) -> str:
    options = client.model_dump(include={"dtype", "device", "model_file_name"}, exclude_none=True)
    listed = ", ".join(f'{key}: "{value}"' for key, value in options.items())
    text = f"{{ {listed} }} in transformers.js"
    if report.written and not report.folder:
        text += f", which looks for onnx/model{client.suffix}.onnx"
    return f"{text}. {client.note}".rstrip()


def _duration(ms: float) -> str:
    return f"{ms:.3g} ms" if ms < 999.5 else f"{ms / 1000:,.2f} s"


def _is_about_kernels(report: Report, kernels: KernelRecord) -> bool:
    quantized = any(layer.kernel != "float" for layer in kernels.layers)
    return quantized or report.command not in ("fuse", "quant-embedding")


def kernel_name(layer: LayerKernel) -> str:
    return "decoded" if layer.at_load else layer.kernel.replace("_", "-")


def _kernels(kernels: KernelRecord) -> Cell:
    counts = Counter(kernel_name(layer) for layer in kernels.layers)
    text = f"{kernels.integer_layers} of {counted(len(kernels.layers), 'layer')} on integer kernels"
    text += f" ({kernels.integer_share or 0:.1%} of weights)"
    if counts["weight-only"]:
        text += f", {counts['weight-only']} weight-only"
    if counts["decoded"]:
        text += f", {counts['decoded']} decoded to float at load"
    if counts["simulated"]:
        text += f", {counts['simulated']} simulated in float"
    if kernels.target:
        text += f", as the graph asks of {kernels.target}"
    if kernels.dynamic:
        text += ", dynamic scales"
    return Cell(text)
