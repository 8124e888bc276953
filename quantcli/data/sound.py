"""Decoding recordings."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError

# Over all channels of one file, before and after resampling: 23 minutes of mono at 48 kHz.
MAX_VALUES = 1 << 26
_MOST_HERTZ = 768_000
# What libsndfile gives as the length of a file whose header has none, as from a pipe.
_UNKNOWN_LENGTH = (1 << 63) - 1
_BLOCK = 1 << 16
# A float recording may pass full scale a little. One that is this far over has another scale.
_LOUDEST = 8.0


def _library() -> Any:
    try:
        import soundfile
    except (ImportError, OSError) as error:
        raise DataError(
            "Sound needs soundfile. Install quantcli with the extra: pip install '.[audio]'."
        ) from error
    return soundfile


def length_of(path: Path, rate: int) -> int:
    """How many samples `decode` gives, from the header where that says."""
    with _opened(path) as sound:
        frames, channels, own_rate = sound.frames, sound.channels, sound.samplerate
        if frames == _UNKNOWN_LENGTH:
            frames = len(_samples(sound))
    length = math.ceil(frames * rate / own_rate)
    if max(frames * channels, length) > MAX_VALUES or own_rate > _MOST_HERTZ:
        raise DataError(
            f"{path} is over the limit of {MAX_VALUES:,} values, or of {_MOST_HERTZ:,} Hz. "
            "Cut it into shorter files, or resample it."
        )
    if not length:
        raise DataError(f"{path} holds no sound. Remove it.")
    return int(length)


def decode(path: Path, rate: int) -> Array:
    """The mean of the channels, from -1 to 1, at `rate`."""
    with _opened(path) as sound:
        channels, own_rate = _samples(sound), sound.samplerate
    if (peak := np.abs(channels).max(initial=0)) > _LOUDEST:
        raise DataError(
            f"{path} holds values up to {peak:g}, where sound runs from -1 to 1. Scale it to that, "
            "or give .npz files if the model takes such values."
        )
    if own_rate == rate:
        return np.asarray(channels.mean(1))
    from scipy.signal import resample_poly

    return np.asarray(resample_poly(channels.mean(1), rate, own_rate), np.float32)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    library = _library()
    try:
        with path.open("rb") as file, library.SoundFile(file) as sound:
            # soundfile seeks after each read, which fails at an end that the header does not state.
            sound.seekable = lambda: False
            yield sound
    except (RuntimeError, OSError, TypeError) as error:
        reason = str(getattr(error, "error_string", error)).rstrip(".")
        raise DataError(
            f"{path} is not a readable WAV or FLAC file ({reason}). Remove it."
        ) from error


def _samples(sound: Any) -> Array:
    """As [samples, channels], to the file's end or to just over the limit."""
    blocks = [sound.read(_BLOCK, "float32", always_2d=True)]
    while len(blocks[-1]) == _BLOCK and len(blocks) * blocks[0].size <= MAX_VALUES:
        blocks.append(sound.read(_BLOCK, "float32", always_2d=True))
    return np.concatenate(blocks)
