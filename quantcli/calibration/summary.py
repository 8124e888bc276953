"""A solution as the report tells it."""

import numpy as np

from quantcli.calibration.grids import SolvedSite
from quantcli.calibration.plan import LayerPlan, Site
from quantcli.calibration.record import (
    ActivationRecord,
    FloatRecord,
    HistogramRecord,
    LayerRecord,
    WeightRecord,
)
from quantcli.calibration.solve import Solution, SolvedLayer
from quantcli.core.arithmetic import sqnr_db

_BINS = 64


def summarise(solution: Solution) -> tuple[tuple[LayerRecord, ...], tuple[ActivationRecord, ...]]:
    """Every layer, and the quantized tensors that belong to none."""
    plan = solution.plan
    sites = {site: _activation(site, solved) for site, solved in solution.sites.items()}
    layers = tuple(_layer(x, solution.layers[x.layer.name], sites) for x in plan.layers)
    ports = {site for planned in plan.layers for site in (planned.input, planned.output)}
    return layers, tuple(record for site, record in sites.items() if site not in ports)


def left_in_float(solution: Solution) -> tuple[FloatRecord, ...]:
    """The layers that the plan leaves, and then the float paths of outlier channels."""
    paths = (
        FloatRecord(
            name=f"{name}_outliers",
            op_type="MatMul",
            reason=f"it takes {len(solved.outlier_weight)} outlier channels past the quantizer",
        )
        for name, solved in solution.layers.items()
        if solved.outlier_weight is not None
    )
    return *solution.plan.left_in_float, *paths


def _layer(
    planned: LayerPlan, solved: SolvedLayer, sites: dict[Site, ActivationRecord]
) -> LayerRecord:
    scheme, scales = planned.weights, solved.grid.scale
    granularity = "channel" if scheme.per_channel else "tensor"
    weight = WeightRecord(
        dtype=scheme.type.name,
        granularity=f"block {scheme.block_size}" if scheme.block_size else granularity,
        scale_min=float(scales.min()),
        scale_max=float(scales.max()),
        sqnr_db=solved.sqnr_db,
    )
    entry, exit_ = (sites[site] if site else None for site in (planned.input, planned.output))
    noise = sum(10 ** (-part.sqnr_db / 10) for part in (weight, entry, exit_) if part)
    return LayerRecord(
        name=planned.layer.name,
        op_type=planned.layer.op_type,
        weight=weight,
        input=entry,
        output=exit_,
        sqnr_db=sqnr_db(1.0, noise),
        methods=solved.methods,
    )


def _activation(site: Site, solved: SolvedSite) -> ActivationRecord:
    grid, seen = solved.grid, solved.histogram
    signal, noise, clipped = seen.errors(grid)
    if (transform := solved.transform) is not None and transform.shift is not None:
        # What the shift took out is still part of the signal, and arrives exactly.
        signal += seen.size * float(np.square(transform.shift * transform.gain, dtype=float).mean())
    low, high = min(seen.low, grid.low), max(seen.high, grid.high)
    values, weights = seen.occupied()
    counts, _ = np.histogram(values, _BINS, (low, max(high, low + 1e-12)), weights=weights)
    before, after = solved.alphas or (None, None)
    return ActivationRecord(
        name=site.tensor,
        dtype=grid.type.name,
        scale=grid.scale,
        zero_point=grid.zero_point,
        low=grid.low,
        high=grid.high,
        observer=site.scheme.observer.name,
        clipped=clipped,
        sqnr_db=sqnr_db(signal, noise),
        histogram=HistogramRecord(low=low, high=high, counts=np.ceil(counts).astype(int).tolist()),
        alpha_before=before,
        alpha_after=after,
    )
