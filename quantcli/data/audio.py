"""A folder of recordings, cut into the frames that a model takes."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from quantcli.data import sound
from quantcli.data.companions import PREPROCESSOR, read_settings
from quantcli.data.labels import labels_of_files
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.data.stream import carried_states, with_states
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

MAX_FRAMES = 200_000
_USUAL_RATE, _LONGEST_SECONDS = 16_000, 30
# The inputs beside the sound that can be filled in, by their names.
_ROLES = {"rate": r"^sr$|rate", "mask": r"mask", "length": r"len"}


@dataclass(frozen=True)
class _Recipe:
    rate: int
    # Every frame is padded to this length, if there is one.
    frame: int | None
    features: Callable[[Array], Array] = np.asarray


def read_sounds(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    states = carried_states(reading)
    spec, others = _inputs(root, reading, states)
    recipe = _recipe(spec, reading)
    if states and recipe.frame is None:
        raise DataError(
            f"The model carries a state, and leaves the length of {spec.name!r} open. Set "
            "`data.audio.frame` to the samples in one run, and `data.audio.hop` if frames overlap."
        )
    length = recipe.frame or _LONGEST_SECONDS * recipe.rate
    clips, starts, seconds = _frames(root, files, reading, recipe, bool(states))
    decoded = lru_cache(1)(lambda clip: sound.decode(files[clip], recipe.rate))

    def frame(row: int) -> dict[str, Array]:
        wave = decoded(clips[row])[starts[row] : starts[row] + length]
        padded = np.pad(wave, (0, (recipe.frame or len(wave)) - len(wave)))
        values = _shaped(recipe.features(padded), spec)
        extras = {
            "rate": np.asarray(recipe.rate),
            "mask": (np.linspace(0, len(padded), values.shape[-1], False) < len(wave)).astype(int),
            "length": np.asarray(values.shape[-1] * len(wave) // len(padded)),
        }
        return {spec.name: values} | {x.name: _shaped(extras[role], x) for x, role in others}

    def read(rows: Array) -> dict[str, Array]:
        frames = [frame(row) for row in rows]
        return {name: np.stack([each[name] for each in frames]) for name in frames[0]}

    names = [f"{files[c]} at {at / recipe.rate:.2f} s" for c, at in zip(clips, starts, strict=True)]
    shapes = {name: array.shape for name, array in frame(0).items()}
    labels = None if states else labels_of_files(root, files, reading)
    piece = sample_list(
        str(root), names, shapes, read, None if labels is None else labels[clips], ragged=True
    )
    piece = replace(piece, clips=clips, seconds=seconds, remedy="Check `data.audio` in the config.")
    return [with_states(piece, states, reading) if states else piece]


def _inputs(
    root: Path, reading: Reading, states: dict[str, str]
) -> tuple[InputSpec, list[tuple[InputSpec, str]]]:
    """The input for the sound, and the others with their roles."""
    sounds, others = [], []
    for spec in (x for x in reading.inputs if not x.optional and x.name not in states):
        roles = [role for role, words in _ROLES.items() if re.search(words, spec.name.lower())]
        if roles:
            others.append((spec, roles[0]))
        else:
            sounds.append(spec)
    if len(sounds) != 1 or sounds[0].dtype.kind != "f":
        listed = ", ".join(f"{spec.name!r} ({spec.dtype})" for spec in sounds) or "none"
        raise DataError(
            f"{root} can feed one input of floats, with its rate, mask, length and states. This "
            f"model has {listed}. Name any states under `data.states`, or use .npz files."
        )
    return sounds[0], others


def _recipe(spec: InputSpec, reading: Reading) -> _Recipe:
    given, path = reading.settings.audio, reading.companions.find(PREPROCESSOR)
    saved, last = read_settings(path), (spec.shape or [None])[-1]
    kind = str(saved.get("feature_extractor_type", ""))

    def number(key: str, usual: int, most: int) -> int:
        if type(value := saved.get(key, usual)) is not int or not 0 < value <= most:
            raise DataError(f"{path}: `{key}` is not a number from 1 to {most:,}. Copy it again.")
        return value

    rate = given.sample_rate or number("sampling_rate", _USUAL_RATE, 384_000)
    frame = given.frame or (last if isinstance(last, int) and last > 1 else None)
    if kind.startswith("Whisper"):
        sizes = number("feature_size", 80, 512), number("n_fft", 400, 1 << 14)
        features = sound.LogMel(rate, *sizes, number("hop_length", 160, 1 << 14))
        reading.remarks.append(f"Sound becomes log-mel features at {rate:,} Hz, as {path} says.")
        return _Recipe(rate, given.frame or number("chunk_length", 30, 600) * rate, features)
    widths = [dim for dim in (spec.shape or ())[:-1] if isinstance(dim, int) and dim > 1]
    if widths or saved.get("feature_size", 1) != 1 or "num_mel_bins" in saved:
        raise DataError(
            f"Input {spec.name!r} does not take one waveform. Of features, quantcli makes only "
            f"Whisper's, from a {PREPROCESSOR} beside the model. Give others as .npz files."
        )
    source = f", as {path} says" if saved else ""
    reading.remarks.append(f"Sound is fed as a mono waveform at {rate:,} Hz{source}.")
    return _Recipe(rate, frame, sound.standardised if saved.get("do_normalize") else np.asarray)


def _frames(
    root: Path, files: Sequence[Path], reading: Reading, recipe: _Recipe, streams: bool
) -> tuple[Array, Array, Array]:
    """Each frame's file, start and new seconds. A short end is dropped, unless it is all."""
    length = recipe.frame or _LONGEST_SECONDS * recipe.rate
    hop, kept = reading.settings.audio.hop or length, length if streams else length // 2
    lengths = np.array([sound.length_of(file, recipe.rate) for file in files])
    counts = np.maximum(lengths - kept, 0) // hop + 1
    if reading.max_samples:  # whole clips, so that a stream's frames follow each other
        order = np.random.default_rng(reading.seed).permutation(len(files))
        counts[order] = np.diff(np.minimum(counts[order].cumsum(), reading.max_samples), prepend=0)
    if counts.sum() > MAX_FRAMES:
        raise DataError(f"{root} gives over {MAX_FRAMES:,} frames. Set `max_samples`.")
    clips = np.repeat(np.arange(len(files)), counts)
    starts = hop * np.concatenate([np.arange(count) for count in counts])
    return clips, starts, np.minimum(lengths[clips] - starts, min(hop, length)) / recipe.rate


def _shaped(values: Array, spec: InputSpec) -> Array:
    """With the axes of size 1 that the input has around them."""
    shape = spec.shape if spec.shape is not None else (1, *values.shape)
    if values.ndim == 1 and len(shape) > 2 and shape[-1] == 1:
        values = values[:, None]
    return values[(None,) * (len(shape) - values.ndim)]
