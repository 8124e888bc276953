"""For how many calls in a row a program's inputs stay alike.

The frames of a video, and the windows that slide over a sound, are more like their neighbours than
like the other calls. Pictures from a folder are not. Calls are compared by the distribution of
their values, since the values themselves move from one window to the next.
"""

from collections.abc import Iterable

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Feeds

_QUANTILES = (0, 0.02, 0.1, 0.25, 0.5, 0.75, 0.9, 0.98, 1)
_MOST_VALUES, _MOST_INPUTS, _MOST_CALLS = 1 << 14, 8, 1024
# Among all pairs of calls, an unrelated pair has the rank 0.5 on average. Neighbours are alike if
# their mean rank is under this, and under 0.5 by so many standard errors.
_ALIKE_RANK, _STANDARD_ERRORS = 0.4, 3.0
# Inputs also drift slowly, as from day to night. A stream is cut into at least so many stretches
# of this length or more all the same.
_FEWEST_STRETCHES, _LONG = 32, 64


def stretch_length(places: Array, feeds: Iterable[Feeds]) -> int:
    """The distance from which calls are unrelated. `places` has each one's process and number."""
    features = [_features(x) for x, _ in zip(feeds, range(_MOST_CALLS), strict=False)]
    process, number = places[: len(features)].T
    x = np.array(features)
    x = (x - x.mean(0)) / np.where(x.std(0) > 0, x.std(0), 1)
    first, second = np.triu_indices(len(x), 1)
    squares = np.square(x).sum(1)
    distances = (squares[:, None] + squares - 2 * x @ x.T)[first, second].round(6)
    ordered = np.sort(distances)
    lowest, highest = ordered.searchsorted(distances), ordered.searchsorted(distances, "right")
    ranks = (lowest + highest) / (2 * max(len(distances), 1))
    gaps = np.where(process[first] == process[second], np.abs(number[first] - number[second]), 0)

    length, longest = 1, max(_LONG, int(number.max()) // _FEWEST_STRETCHES)
    while length < longest:
        near = ranks[(length <= gaps) & (gaps < 2 * length)]
        # Pairs share their calls, so no more of them count than there are calls.
        error = (12 * max(min(len(near), len(x)), 1)) ** -0.5
        if not near.size or near.mean() > min(_ALIKE_RANK, 0.5 - _STANDARD_ERRORS * error):
            break
        length *= 2
    return length


def _features(feeds: Feeds) -> Array:
    found = np.zeros((_MOST_INPUTS, len(_QUANTILES) + 3))
    for row, x in zip(found, feeds.values(), strict=False):
        row[0] = np.log1p(x.size)
        if x.size and x.dtype.kind in "biuf":
            values = x.ravel()[:: x.size // _MOST_VALUES | 1].astype(float)
            values = np.nan_to_num(values, posinf=0, neginf=0)
            # Loudness varies by factors.
            row[1:] = np.arcsinh([values.mean(), values.std(), *np.quantile(values, _QUANTILES)])
    return found.ravel()
