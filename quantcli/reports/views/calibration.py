"""What `calibrate` did to each layer, and what its methods and search gained."""

import math
from collections import Counter
from collections.abc import Sequence

from quantcli.evaluate.record import KernelRecord
from quantcli.quantize.record import (
    NO_FASTER,
    ActivationRecord,
    AimRecord,
    CalibrationRecord,
    LayerRecord,
    RegionRecord,
    TuneRecord,
)
from quantcli.reports.blocks import (
    Block,
    Cell,
    Histogram,
    Histograms,
    Note,
    Profile,
    Table,
    counted,
    number,
    share,
)
from quantcli.reports.views.drift import decibels
from quantcli.reports.views.summary import kernel_name

_BRIEF_ROWS = 5
_BRIEF_FLOAT_ROWS = 3


def facts(record: CalibrationRecord) -> list[tuple[str, str | Cell]]:
    rows: list[tuple[str, str | Cell]] = []
    if record.samples:
        text = counted(record.samples, "sample")
        if record.steering_samples:
            text += f", and {record.steering_samples:,} more to check choices on"
        rows.append(("Fitted on", text))
    if cache := record.cache:
        rebuilt = f", {cache.rebuilt} damaged and rebuilt" if cache.rebuilt else ""
        rows.append(
            ("Cache", f"{cache.reused} statistics reused, {cache.collected} collected{rebuilt}")
        )
    if any(region.reason for region in record.regions):
        schemes = Counter(region.scheme for region in record.regions).most_common()
        rows.append(("Schemes", ", ".join(f"{count} {scheme}" for scheme, count in schemes)))
    if record.aim and (told := _aim(record.aim, record.regions)):
        rows.append(("Aim", told))
    used = (method.name.rpartition(": ")[2] for method in record.methods if method.kept)
    if record.methods:
        rows.append(("Methods", ", ".join(dict.fromkeys(used)).replace("_", " ") or "none helped"))
    return rows


def _aim(aim: AimRecord, regions: Sequence[RegionRecord]) -> str | None:
    """What was given up, and why; nothing, if the fastest model is all integer and was enough."""
    parts = []
    if slow := sum(region.reason == NO_FASTER for region in regions):
        parts.append(f"Integers would be no faster in {counted(slow, 'layer')}.")
    if aim.fastest_db is not None:
        is_slower = aim.time_ratio >= 1.01
        price = f"about {aim.time_ratio - 1:.0%} more time" if is_slower else "more room"
        parts.append(
            f"The fastest model had {aim.fastest_db:.1f} dB, under the aim of {aim.aim_db:g}. "
            f"This one has {aim.reached_db:.1f} dB, for {price}."
        )
    elif aim.reached_db < aim.aim_db:
        parts.append(
            f"It has {aim.reached_db:.1f} dB. The aim of {aim.aim_db:g} would take too much time "
            "or room."
        )
    return " ".join([*parts, "For integers throughout, add --bits 8."]) if parts else None


def blocks(record: CalibrationRecord, kernels: KernelRecord | None) -> list[Block]:
    """Layers with the most error first."""
    kernel_of = {x.name: kernel_name(x) for x in kernels.layers} if kernels else {}
    layers = sorted(record.layers, key=lambda layer: layer.sqnr_db)
    ports = [port for layer in record.layers for port in (layer.input, layer.output) if port]
    tensors = {tensor.name: tensor for tensor in (*ports, *record.activations)}
    activations = sorted(tensors.values(), key=lambda tensor: tensor.sqnr_db)
    routine = [layer for layer in record.left_in_float if layer.is_routine]
    notable = [layer for layer in record.left_in_float if not layer.is_routine]
    return [
        Profile("Error by depth", [(layer.name, layer.sqnr_db) for layer in record.layers]),
        _layers(layers, kernel_of, _BRIEF_FLOAT_ROWS if record.tune else _BRIEF_ROWS),
        Table(
            "Left in float",
            ["layer", "type", "reason"],
            [[layer.name, layer.op_type, layer.reason] for layer in (*notable, *routine)],
            min(_BRIEF_FLOAT_ROWS, len(notable)),
        ),
        _alphas(activations),
        *_regions(record.regions, _BRIEF_FLOAT_ROWS if record.tune else 0),
        *([_tuning(record.tune)] if record.tune else ()),
        Table(
            "Methods",
            ["method", "kept", "gain dB", "note"],
            [
                [
                    method.name,
                    "yes" if method.kept else "no",
                    number(method.gain_db, "+z.1f"),
                    method.note,
                ]
                for method in record.methods
            ],
            brief=0,
        ),
        Histograms("Activations and their chosen ranges", [_histogram(t) for t in activations]),
        _activations(activations),
    ]


def _layers(layers: list[LayerRecord], kernel_of: dict[str, str], brief: int) -> Table:
    columns = ["layer", "SQNR dB", "input scale", "zero point", "clipped", "kernel"]
    extra = ["type", "input", "weights", "weight scales", "weight dB", "methods"]
    shown: Sequence[int] = range(len(columns + extra))
    if not any(layer.input for layer in layers):  # the weights are all that there is to tell of
        shown = (0, 1, 8, 9, 10, 5, 6, 11)
    rows: list[list[str | Cell]] = [
        [
            layer.name,
            decibels(layer.sqnr_db),
            number(layer.input.scale if layer.input else None, ".3g"),
            number(layer.input.zero_point if layer.input else None, "d"),
            share(layer.input.clipped if layer.input else None),
            kernel_of.get(layer.name, "-"),
            layer.op_type,
            layer.input.dtype if layer.input else "-",
            f"{layer.weight.dtype}/{layer.weight.granularity}",
            scales(layer.weight.scale_min, layer.weight.scale_max),
            decibels(layer.weight.sqnr_db),
            ", ".join(layer.methods),
        ]
        for layer in layers
    ]
    headings, rows = [(columns + extra)[i] for i in shown], [[x[i] for i in shown] for x in rows]
    return Table("Layers, most error first", headings, rows, brief, len(columns))


def scales(low: float | None, high: float | None) -> Cell:
    """One scale, or the ends of many."""
    if low is None or low == high:
        return number(low, ".3g")
    return Cell(f"{low:.2g}..{high:.2g}", high)


def _activations(tensors: list[ActivationRecord]) -> Table:
    columns = ["tensor", "SQNR dB", "type", "scale", "zero point", "low", "high", "clipped"]
    rows: list[list[str | Cell]] = [
        [
            tensor.name,
            decibels(tensor.sqnr_db),
            tensor.dtype,
            number(tensor.scale, ".3g"),
            number(tensor.zero_point, "d"),
            number(tensor.low),
            number(tensor.high),
            share(tensor.clipped),
            tensor.observer,
        ]
        for tensor in tensors
    ]
    return Table("Activations", [*columns, "observer"], rows, brief=0)


def _alphas(tensors: list[ActivationRecord]) -> Table:
    rows: list[list[str | Cell]] = [
        [tensor.name, number(tensor.alpha_before), number(tensor.alpha_after)]
        for tensor in tensors
        if tensor.alpha_after is not None
    ]
    return Table("PACT", ["tensor", "alpha before", "alpha after"], rows, _BRIEF_FLOAT_ROWS)


def _histogram(tensor: ActivationRecord) -> Histogram:
    caption = f"{tensor.sqnr_db:.1f} dB, {share(tensor.clipped).text} clipped, {tensor.observer}"
    found = tensor.histogram
    return Histogram(
        tensor.name, caption, found.counts, (found.low, found.high), (tensor.low, tensor.high)
    )


def _regions(regions: Sequence[RegionRecord], brief: int) -> list[Block]:
    """The most sensitive come first. A brief report has so many of those that were changed."""
    ranked = sorted(regions, key=lambda x: -math.inf if x.alone_db is None else x.alone_db)
    columns = ["layer", "scheme", "reason", "output dB with it alone"]

    def rows(is_changed: bool) -> list[list[str | Cell]]:
        return [
            [x.name, x.scheme, x.reason or "it is the config's", decibels(x.alone_db)]
            for x in ranked
            if (x.reason is not None) == is_changed
        ]

    return [
        Table("Schemes that were changed", columns, rows(True), brief, 3),
        Table("Other schemes", columns, rows(False), brief=0),
    ]


def _tuning(tune: TuneRecord) -> Note:
    text = f"Tuned in {counted(tune.trials, 'trial')}"
    if tune.timed_out:
        text += ", until time ran out"
    text += f". The choices are in {tune.config_file}" if tune.config_file else "."
    return Note(text, "plain" if tune.met else "bad")
