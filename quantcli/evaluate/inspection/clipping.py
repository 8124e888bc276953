"""What each activation quantizer of a finished model does to the values that reach it."""

import math
from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import onnx_ir as ir

from quantcli.evaluate.error import Error
from quantcli.evaluate.inspection.record import ObservedRecord
from quantcli.numerics.arithmetic import QParams
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch, InputSpec
from quantcli.runtime.session import Runtime, Session, input_specs
from quantcli.runtime.taps import tapped
from quantcli.system.progress import step

_RUNS = 16
_BINS = 48
# The histogram reaches this far past each end of the grid; its last bins hold what is beyond.
_MARGIN = 0.25
_RELU6 = 6.0


class _Watch:
    def __init__(self, qparams: QParams) -> None:
        self.qparams = qparams
        margin = _MARGIN * (qparams.high - qparams.low)
        self.span = qparams.low - margin if qparams.low else 0.0, qparams.high + margin
        self.counts = np.zeros(_BINS, np.int64)
        self.clipped, self.error = 0, Error()

    def add(self, tensor: Array) -> None:
        # In float64, since a grid that spans a mask of -3e38 has margins beyond float32.
        qparams, values = self.qparams, tensor[np.isfinite(tensor)].astype(np.float64)
        # Tools drop a Relu or Relu6 and leave its work to the quantizer: that is not an error.
        if qparams.low == 0:
            values = values.clip(
                0, _RELU6 if math.isclose(qparams.high, _RELU6, rel_tol=1e-4) else None
            )
        self.counts += np.histogram(values.clip(*self.span), _BINS, self.span)[0]
        outside = (values < qparams.low - qparams.scale / 2) | (
            values > qparams.high + qparams.scale / 2
        )
        self.clipped += int(np.count_nonzero(outside))
        with np.errstate(over="ignore"):
            self.error.add(values, qparams.snap(values))

    def record(self) -> ObservedRecord:
        return ObservedRecord(
            sqnr_db=self.error.sqnr_db,
            grid=(self.qparams.low, self.qparams.high),
            clipped=self.clipped / int(self.counts.sum()),
            span=self.span,
            counts=tuple(self.counts.tolist()),
        )


def observe(
    model: ir.Model,
    qparams: Sequence[tuple[str, QParams]],
    batches: Sequence[Batch],
    runtime: Runtime,
) -> dict[tuple[str, QParams], ObservedRecord]:
    """Watch the named float32 tensors, each against a grid, on the first few samples."""
    if not qparams:
        return {}
    watches = {key: _Watch(key[1]) for key in qparams}
    with step("Looking inside the candidate"):
        opened, outputs = tapped(model, dict.fromkeys(name for name, _ in qparams))
        session = Session(opened, runtime)
        for batch in islice(_singly(batches, input_specs(model)), _RUNS):
            seen = session.run(batch, list(outputs.values()))
            for (name, _), watch in watches.items():
                found = seen[outputs[name]]
                for tensor in found if isinstance(found, list) else [found]:
                    watch.add(tensor)
    return {key: watch.record() for key, watch in watches.items() if watch.counts.any()}


def _singly(batches: Sequence[Batch], specs: Sequence[InputSpec]) -> Iterator[Batch]:
    """One sample at a time where the model allows, since every tensor is in memory at once."""
    free = all(not spec.shape or not isinstance(spec.shape[0], int) for spec in specs)
    for batch in batches:
        if free and all(array.shape[:1] == (batch.size,) for array in batch.feeds.values()):
            for i in range(batch.size):
                yield Batch({k: v[i : i + 1] for k, v in batch.feeds.items()}, 1, batch.source)
        else:
            yield batch
