"""A solution as the report tells it."""

import numpy as np

from quantcli.numerics.arithmetic import sqnr_db
from quantcli.quantize.plan.plan import LayerPlan, Quantizer
from quantcli.quantize.record import (
    OUTLIERS,
    ROTATES,
    ActivationRecord,
    FloatRecord,
    HistogramRecord,
    LayerRecord,
    WeightRecord,
)
from quantcli.quantize.solve.activations import SolvedQuantizer
from quantcli.quantize.solve.solver import Solution, SolvedLayer

_BINS = 64


def summarise(solution: Solution) -> tuple[tuple[LayerRecord, ...], tuple[ActivationRecord, ...]]:
    """Every layer, and the quantized tensors that belong to none."""
    plan = solution.plan
    quantizers = {
        quantizer: _activation(quantizer, solved)
        for quantizer, solved in solution.quantizers.items()
    }
    layers = tuple(_layer(x, solution.layers[x.layer.label], quantizers) for x in plan.layers)
    ports = {quantizer for planned in plan.layers for quantizer in (planned.entry, planned.output)}
    return layers, tuple(
        record for quantizer, record in quantizers.items() if quantizer not in ports
    )


def left_in_float(solution: Solution) -> tuple[FloatRecord, ...]:
    """The layers that the plan leaves, and then the small float products that methods add."""
    paths = (
        FloatRecord(
            name=f"{name}_outliers",
            op_type="MatMul",
            reason=f"{OUTLIERS}, {len(solved.outlier_weight)} of them",
        )
        for name, solved in solution.layers.items()
        if solved.outlier_weight is not None
    )
    rotations = (
        FloatRecord(name=f"{readers[0].layer.name}_rotation", op_type="MatMul", reason=ROTATES)
        for quantizer, readers in solution.plan.readers().items()
        if (transform := solution.quantizers[quantizer].transform) and transform.rotated_rank
    )
    return *solution.plan.left_in_float, *paths, *rotations


def _layer(
    planned: LayerPlan, solved: SolvedLayer, quantizers: dict[Quantizer, ActivationRecord]
) -> LayerRecord:
    format_, scales = planned.weights, solved.qparams.scale
    granularity = "channel" if format_.per_channel else "tensor"
    weight = WeightRecord(
        dtype=format_.type.name,
        granularity=f"block {format_.block_size}" if format_.block_size else granularity,
        scale_min=float(scales.min()),
        scale_max=float(scales.max()),
        sqnr_db=solved.sqnr_db,
    )
    entry, exit_ = (
        quantizers[quantizer] if quantizer else None
        for quantizer in (planned.entry if planned.dynamic else planned.input, planned.output)
    )
    noise = sum(10 ** (-part.sqnr_db / 10) for part in (weight, entry, exit_) if part)
    return LayerRecord(
        name=planned.layer.label,
        op_type=planned.layer.op_type,
        weight=weight,
        input=entry if planned.input else None,
        output=exit_,
        sqnr_db=sqnr_db(1.0, noise),
        methods=solved.methods,
    )


def _activation(quantizer: Quantizer, solved: SolvedQuantizer) -> ActivationRecord:
    qparams, seen = solved.qparams, solved.histogram
    signal, noise, clipped = seen.errors(qparams)
    if (transform := solved.transform) is not None and transform.shift is not None:
        # What the shift took out is still part of the signal, and arrives exactly.
        signal += seen.size * float(np.square(transform.shift * transform.gain, dtype=float).mean())
    low, high = min(seen.low, qparams.low), max(seen.high, qparams.high)
    values, weights = seen.occupied()
    counts, _ = np.histogram(values, _BINS, (low, max(high, low + 1e-12)), weights=weights)
    before, after = solved.alphas or (None, None)
    return ActivationRecord(
        name=quantizer.tensor,
        dtype=qparams.type.name,
        scale=qparams.scale,
        zero_point=qparams.zero_point,
        low=qparams.low,
        high=qparams.high,
        observer=quantizer.format.observer.name,
        clipped=clipped,
        sqnr_db=sqnr_db(signal, noise),
        histogram=HistogramRecord(low=low, high=high, counts=np.ceil(counts).astype(int).tolist()),
        alpha_before=before,
        alpha_after=after,
    )
