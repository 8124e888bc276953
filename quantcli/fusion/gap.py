"""How far a value is from the original's, and whether that is more than rounding."""

import math
from dataclasses import dataclass

import numpy as np

from quantcli.core.samples import Array
from quantcli.drift.masks import without_masks

_NEGLIGIBLE = 2e-6  # the runtime's own Sigmoid and Tanh are no closer than this near zero
_TIED_SHARE = 1e-3  # of integer outputs, which a near tie may flip


@dataclass
class Gap:
    """Sums for one value over all batches."""

    signal: float = 0.0
    noise: float = 0.0
    largest: float = 0.0
    compared: int = 0
    flipped: int = 0
    fault: str | None = None

    def add(self, want: Array, got: Array) -> None:
        if (want.shape, want.dtype.kind) != (got.shape, got.dtype.kind):
            self.fault = f"is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
        elif want.dtype.kind != "f":
            self.compared += want.size
            self.flipped += int(np.count_nonzero(want != got))
        elif want.size:
            want, got = without_masks(want.astype(np.float64), got.astype(np.float64))
            usual = np.isfinite(want)
            kept = np.array_equal(got[~usual], want[~usual], equal_nan=True)
            if not kept or not np.isfinite(got[usual]).all():
                self.fault = "has NaN or infinity in other places"
                return
            wanted = want[usual].astype(np.float64)
            error = got[usual] - wanted
            self.compared += wanted.size
            self.signal += float(wanted @ wanted)
            self.noise += float(error @ error)
            self.largest = max(self.largest, float(np.abs(error).max(initial=0)))

    @property
    def sqnr_db(self) -> float:
        return 10 * math.log10(max(self.signal, 1e-30) / self.noise) if self.noise else math.inf

    def objection(self, least_db: float) -> str | None:
        if self.flipped > _TIED_SHARE * self.compared:
            return self.fault or f"differs in {self.flipped} of {self.compared} elements"
        if self.sqnr_db < least_db and self.largest > _NEGLIGIBLE:
            return self.fault or f"differs by up to {self.largest:.3g} ({self.sqnr_db:.1f} dB)"
        return self.fault
