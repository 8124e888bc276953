"""How many independent samples a long recording, clip or document is worth.

It counts once for each stretch that is long enough to be unlike the one before it.
"""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

# A stretch is a few words of speech, as long a piece of video, or a few sentences.
SECONDS, _FRAMES, _TOKENS = 2.0, 64, 64
# A token is new if the phrase of this length that it ends is. So padding adds nothing.
_PHRASE = 4
# Of a recording that is most of the data, each piece has about this share of it.
_PIECE = 1 / 8


def stretches_in(batch: Batch, count: int) -> Array:
    """For each of the batch's `count` samples. One of no known length may be a frame of a clip."""
    if batch.seconds is not None:
        return np.full(count, batch.seconds / SECONDS)
    ids = batch.feeds[batch.token_input] if batch.token_input else np.zeros((0, 0))
    if ids.dtype.kind != "i" or len(ids) != count or ids.shape[1] < 2 * _TOKENS:
        return np.full(count, 1 / _FRAMES)
    phrases = [len(np.unique(sliding_window_view(row, _PHRASE), axis=0)) for row in ids]
    return np.array([(found + _PHRASE - 1) / _TOKENS for found in phrases])


def independent_in(groups: Array, stretches: Array) -> int:
    """Each group of like samples counts for its whole stretches, and at least once."""
    totals = np.bincount(np.unique(groups, return_inverse=True)[1], stretches)
    return int(np.maximum(_whole(totals), 1).sum())


def with_longest_cut(groups: Array, stretches: Array) -> Array:
    """A group that is most of the data is cut into pieces, so that some can be held out.

    A group's number is the index of its first sample.
    """
    totals = np.bincount(groups, stretches)
    longest = int(totals.argmax())
    if totals[longest] < 2 or totals[longest] <= totals.sum() / 2:
        return groups
    members = np.flatnonzero(groups == longest)
    starts = np.cumsum(stretches[members]) - stretches[members]
    pieces = _whole(starts / max(int(_PIECE * totals.sum()), 1))
    _, first, piece = np.unique(pieces, return_index=True, return_inverse=True)
    cut = groups.copy()
    cut[members] = members[first][piece]
    return cut


def _whole(sums: Array) -> Array:
    """Rounded down, but for the error of adding up."""
    return np.asarray(np.floor(sums + 1e-6), int)
