"""Speech synthesis: the same log-mel spectrum and length. A waveform's phase moves harmlessly."""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.tasks.evidence import Evidence
from quantcli.evaluate.tasks.task import Finding, Loss, Task
from quantcli.model.outputs import Outputs, inner_of
from quantcli.numerics.arrays import Array
from quantcli.runtime.inner import ROUNDED
from quantcli.runtime.samples import Batch

# A sentence is the same within this mean distance of the spectra, and this share of its length.
_SAME_DB, _SAME_LENGTH = 2.0, 0.03
# The usual analysis of vocoders. Where no rate is stated, a wrong one only shifts the bands.
_WINDOW, _HOP, _BANDS, _TOP_HERTZ, _USUAL_RATE = 1024, 256, 80, 8000, 22_050
# Silence is raised to this far under the sentence's loudest band, where nobody hears a change.
_RANGE_DB = 80.0
# A phoneme lasts for hundreds of samples, where other outputs have a few values for each token.
_SAMPLES_A_TOKEN = 64
# Noise that is as strong as the signal moves a spectrum by about this much.
_RUIN_DB = 6.0


class Speech(Task):
    name, needs = "speech", "a waveform for each sample"
    measure, least_agreement = "same sentences, by spectrum and length", 0.8
    quotes_data = False
    least_sqnr_db = None

    def __init__(self, evidence: Evidence, reason: str, output: str) -> None:
        super().__init__(evidence, reason, output)
        stated = evidence.stated.config.get("sampling_rate")
        rate = str(stated or evidence.model.metadata_props.get("sample_rate", ""))
        self._rate = int(rate) if rate.isdecimal() and 4 <= len(rate) <= 6 else _USUAL_RATE

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        return evidence.stated.architecture("VitsModel", "HifiGan")

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        tokens = evidence.batch.feeds[evidence.tokens].shape[1] if evidence.tokens else None
        for name, x in evidence.floats(1, 2, 3, 4):
            if x.size != evidence.batch.size * max(x.shape):
                continue
            is_long = tokens is not None and max(x.shape) >= max(_SAMPLES_A_TOKEN * tokens, _WINDOW)
            swings = -1.5 <= x.min() < 0 < x.max() <= 1.5
            if (evidence.forced and max(x.shape) >= _HOP) or (is_long and swings):
                return cls(evidence, f"{name} is a long waveform that is made from tokens", name)
        return None

    def can_read(self, want: Outputs, got: Outputs) -> bool:
        waves = [side.get(self.outputs[0]) for side in (want, got)]
        return all(x is not None and np.isfinite(x).all() for x in waves)

    def _distances(
        self, want: Outputs, got: Outputs, batch: Batch
    ) -> Iterator[tuple[Array, float]]:
        """For each sample: how many dB each band of each frame is off, and the length's change."""
        before, after = (x[self.outputs[0]].reshape(batch.size, -1) for x in (want, got))
        lengths = np.full(batch.size, after.shape[1] / max(before.shape[1], 1))
        # Aligned outputs have one length, and the durations say what it would have been.
        theirs, ours = inner_of(want), inner_of(got)
        for name in (x for x in theirs if x.startswith(ROUNDED) and x in ours):
            rows = batch.size if theirs[name].shape[:1] == (batch.size,) else 1
            first, second = (x[name].reshape(rows, -1).sum(1) for x in (theirs, ours))
            lengths *= np.divide(second, first, out=np.ones(rows), where=first > 0)
        for a, b, length in zip(before, after, lengths.tolist(), strict=True):
            first, second = _mel_powers(a, self._rate), _mel_powers(b, self._rate)
            frames = np.linspace(0, len(second) - 1, len(first)).round().astype(int)
            quietest = max(first.max() * 10 ** (-_RANGE_DB / 10), 1e-20)
            yield 10 * np.log10((second[frames] + quietest) / (first + quietest)), length - 1

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        for off, longer in self._distances(want, got, batch):
            distance = float(np.abs(off).mean())
            change = max(distance / _SAME_DB, abs(longer) / _SAME_LENGTH)
            counts = change < 1, 1, distance, abs(longer)
            yield Finding(counts, change, partial(_answers, distance, longer))

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        _, count, distance, change = sums.total
        return {"mel_distance_db": distance / count, "length_change": change / count}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        noise = [np.square(off).mean() for off, _ in self._distances(want, got, batch)]
        return [(len(noise) * _RUIN_DB**2, float(np.sum(noise)))]


def _mel_powers(wave: Array, rate: int) -> Array:
    """As [frames, bands]."""
    padded = np.pad(wave.astype(np.float32), _WINDOW // 2)
    frames = sliding_window_view(padded, _WINDOW)[::_HOP] * np.hanning(_WINDOW)
    return np.asarray(np.square(np.abs(np.fft.rfft(frames))) @ _mel_filters(rate))


@lru_cache(maxsize=2)
def _mel_filters(rate: int) -> Array:
    """Triangles at equal steps of O'Shaughnessy's mel scale, as [frequencies, bands]."""
    mels = np.log1p(np.fft.rfftfreq(_WINDOW, 1 / rate) / 700)
    step = np.log1p(min(_TOP_HERTZ, rate / 2) / 700) / (_BANDS + 1)
    return np.asarray((1 - np.abs(mels[:, None] / step - np.arange(1, _BANDS + 1))).clip(0))


def _answers(distance: float, longer: float) -> tuple[Answer, Answer]:
    return Answer(text="the original"), Answer(
        text=f"{distance:.1f} dB off, {longer:+.1%} in length"
    )
