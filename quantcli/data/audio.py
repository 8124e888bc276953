"""A folder of recordings, cut into the frames that a model takes."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from quantcli.data import sound
from quantcli.data.features import Waveform, features_for
from quantcli.data.labels import labels_of_files
from quantcli.data.piece import Piece, Reading, sample_list
from quantcli.data.stream import carried_states, with_states
from quantcli.data.stretches import SECONDS
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

MAX_FRAMES = 200_000
# With `max_samples`, a stream is followed for at least so many frames, to let its state settle.
_SHORTEST_RUN = 64
# The inputs beside the sound that can be filled in, by their names.
_ROLES = {"rate": r"^sr$|rate", "mask": r"mask", "length": r"len"}


def read_sounds(root: Path, files: Sequence[Path], reading: Reading) -> list[Piece]:
    states = carried_states(reading)
    spec, others = _inputs(root, reading, states)
    recipe = features_for(spec, any(role == "mask" for _, role in others), reading)
    if states and recipe.frame is None:
        raise DataError(
            f"The model carries a state, and leaves the length of {spec.name!r} open. Set "
            "`data.audio.frame` to the samples in one run, and `data.audio.hop` if frames overlap."
        )
    sources, starts, seconds = _frames(root, files, reading, recipe, bool(states))
    decoded = lru_cache(1)(lambda source: sound.decode(files[source], recipe.rate))

    def frame(row: int) -> dict[str, Array]:
        wave = decoded(sources[row])[starts[row] : starts[row] + recipe.length]
        values, mask = recipe.of(wave)
        extras = {"rate": np.asarray(recipe.rate), "mask": mask, "length": mask.sum()}
        feeds = {x.name: _shaped(np.asarray(extras[role]), x) for x, role in others}
        return {spec.name: _shaped(values, spec), **feeds}

    def read(rows: Array) -> dict[str, Array]:
        frames = [frame(row) for row in rows]
        return {name: np.stack([each[name] for each in frames]) for name in frames[0]}

    names = [
        f"{files[c]} at {at / recipe.rate:.2f} s" for c, at in zip(sources, starts, strict=True)
    ]
    shapes = {name: array.shape for name, array in frame(0).items()}
    labels = None if states else labels_of_files(root, files, reading)
    piece = sample_list(
        str(root), names, shapes, read, None if labels is None else labels[sources], ragged=True
    )
    clips = sources
    if not states and len(starts) == reading.max_samples:
        # Frames that are drawn from all over a recording are alike only within a stretch of it.
        stretches = np.stack([sources, starts // round(SECONDS * recipe.rate)])
        clips = np.unique(stretches, axis=1, return_inverse=True)[1]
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


def _frames(
    root: Path, files: Sequence[Path], reading: Reading, recipe: Waveform, streams: bool
) -> tuple[Array, Array, Array]:
    """Each frame's file, start and new seconds. A short end is dropped, unless it is all."""
    length = recipe.length
    hop, kept = reading.settings.audio.hop or length, length if streams else length // 2
    lengths = np.array([sound.length_of(file, recipe.rate) for file in files])
    counts = np.maximum(lengths - kept, 0) // hop + 1
    total = int(counts.sum())
    wanted = min(reading.max_samples or total, total)
    if wanted > MAX_FRAMES:
        raise DataError(f"{root} gives over {MAX_FRAMES:,} frames. Set `max_samples`.")
    rng, firsts = np.random.default_rng(reading.seed), counts.cumsum() - counts
    if streams:
        runs = zip(firsts, _runs(counts, wanted, rng), strict=True)
        frames = np.concatenate([first + np.arange(run) for first, run in runs])
    else:  # one from each equal stretch of all the sound
        edges = np.arange(wanted + 1) * total // wanted
        frames = rng.integers(edges[:-1], edges[1:])
    sources = np.searchsorted(firsts, frames, "right") - 1
    starts = hop * (frames - firsts[sources])
    return sources, starts, np.minimum(lengths[sources] - starts, min(hop, length)) / recipe.rate


def _runs(counts: Array, wanted: int, rng: np.random.Generator) -> Array:
    """How many frames to take from the start of each recording. A state needs them in order."""
    lengths = range(_SHORTEST_RUN, max(counts.max(), _SHORTEST_RUN) + 1)
    longest = lengths[bisect_left(lengths, wanted, key=lambda x: np.minimum(counts, x).sum())]
    runs, order = np.minimum(counts, longest), rng.permutation(len(counts))
    runs[order] = np.diff(np.minimum(runs[order].cumsum(), wanted), prepend=0)
    return np.asarray(runs)


def _shaped(values: Array, spec: InputSpec) -> Array:
    """With the axes of size 1 that the input has around them."""
    shape = spec.shape if spec.shape is not None else (1, *values.shape)
    if values.ndim == 1 and len(shape) > 2 and shape[-1] == 1:
        values = values[:, None]
    return values[(None,) * (len(shape) - values.ndim)]
