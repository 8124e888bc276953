"""Decoding recordings, and the features that speech models take."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError

# Over all channels of one file, before and after resampling: 23 minutes of mono at 48 kHz.
MAX_VALUES = 1 << 26
_MOST_HERTZ = 768_000


def _library() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise DataError(
            "Sound needs soundfile. Install quantcli with the extra: pip install '.[audio]'."
        ) from error
    return soundfile


def _unreadable(path: Path, error: Exception) -> DataError:
    reason = str(getattr(error, "error_string", error)).rstrip(".")
    return DataError(f"{path} is not a readable WAV or FLAC file ({reason}). Remove it.")


def length_of(path: Path, rate: int) -> int:
    """How many samples `decode` gives, from the header alone."""
    library = _library()
    try:
        with path.open("rb") as file:
            info = library.info(file)
    except (RuntimeError, OSError, TypeError) as error:
        raise _unreadable(path, error) from error
    length = math.ceil(info.frames * rate / info.samplerate)
    if max(info.frames * info.channels, length) > MAX_VALUES or info.samplerate > _MOST_HERTZ:
        raise DataError(
            f"{path} is over the limit of {MAX_VALUES:,} values, or of {_MOST_HERTZ:,} Hz. "
            "Cut it into shorter files, or resample it."
        )
    if not length:
        raise DataError(f"{path} holds no sound. Remove it.")
    return int(length)


def decode(path: Path, rate: int) -> Array:
    """The mean of the channels, from -1 to 1, at `rate`."""
    library = _library()
    try:
        with path.open("rb") as file:
            channels, own_rate = library.read(file, dtype="float32", always_2d=True)
    except (RuntimeError, OSError, TypeError) as error:
        raise _unreadable(path, error) from error
    if own_rate == rate:
        return np.asarray(channels.mean(1))
    from scipy.signal import resample_poly

    return np.asarray(resample_poly(channels.mean(1), rate, own_rate), np.float32)


@dataclass(frozen=True)
class LogMel:
    """Whisper's features (Radford et al. 2022), as [bands, frames]."""

    rate: int
    bands: int
    window: int
    hop: int

    def __call__(self, wave: Array) -> Array:
        padded = np.pad(wave, self.window // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(padded, self.window)[:: self.hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(self.window + 1)[:-1])) ** 2
        levels = np.log10(np.maximum(self._filters() @ power.T, 1e-10))
        return np.asarray((np.maximum(levels, levels.max() - 8) + 4) / 4, np.float32)

    def _filters(self) -> Array:
        """Triangles of equal area on Slaney's scale, which is linear below 1 kHz, up to 8 kHz."""
        step = math.log(6.4) / 27
        mels = np.linspace(0, 15 + math.log(8) / step, self.bands + 2)[:, None]
        edges = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * step))
        low, middle, high = edges[:-2], edges[1:-1], edges[2:]
        hertz = np.fft.rfftfreq(self.window, 1 / self.rate)
        sides = np.minimum((hertz - low) / (middle - low), (high - hertz) / (high - middle))
        return np.asarray(np.maximum(sides, 0) * 2 / (high - low))


def standardised(wave: Array) -> Array:
    """As wav2vec 2.0 takes it."""
    return np.asarray((wave - wave.mean()) / np.sqrt(wave.var() + 1e-7))
