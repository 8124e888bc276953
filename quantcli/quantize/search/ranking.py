"""How much each layer and table harms the output, from a fixed number of trials.

Noise from different layers adds up. So layers are quantized alone in stretches, the noisiest
stretch is halved again and again, and each shares its noise among its layers by their own error.
"""

import math
import time

import numpy as np

from quantcli.quantize.search.trials import Trials
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.summary import summarise
from quantcli.system.progress import step

_FIRST_STRETCHES, _MOST_TRIALS = 8, 24
_SHARE_OF_TIME = 0.5

_Stretch = tuple[str, ...]


def effects(trials: Trials, validation: Validation) -> dict[str, float]:
    """The output's SQNR with each layer or table quantized alone, worst first."""
    engine = trials.engine
    layers, _ = summarise(engine.solve(trials.plan, trials.quick))
    own = {x.name: 10 ** (-x.sqnr_db / 10) for x in engine.tables(trials.plan).tables}
    for planned, record in zip(trials.plan.layers, layers, strict=True):
        own[planned.layer.name] = own.get(planned.layer.name, 0) + 10 ** (-record.sqnr_db / 10)
    until = time.monotonic() + _SHARE_OF_TIME * (trials.deadline - time.monotonic())
    noises: dict[_Stretch, float] = {}
    pending = _divided(tuple(own), len(own) if len(own) <= _MOST_TRIALS else _FIRST_STRETCHES)
    with step("Ranking layers", min(len(own), _MOST_TRIALS)) as advance:
        for _ in range(_MOST_TRIALS):
            if not pending and (wide := [stretch for stretch in noises if len(stretch) > 1]):
                pending = _divided(max(wide, key=noises.__getitem__), 2)
                del noises[sum(pending, ())]
            if not pending or time.monotonic() > until:
                break
            stretch = pending.pop()
            alone = trials.build(dict.fromkeys(own.keys() - set(stretch), trials.top))
            noises[stretch] = 10 ** (-validation.score(alone).db / 10)
            advance(1)
    found = dict(own)  # which stands where there was no time to measure
    for stretch, noise in noises.items():
        found |= {name: noise * own[name] / sum(own[x] for x in stretch) for name in stretch}
    return {name: -10 * math.log10(found[name]) for name in sorted(found, key=lambda x: -found[x])}


def _divided(names: _Stretch, count: int) -> list[_Stretch]:
    parts = np.array_split(np.arange(len(names)), count)
    return [tuple(names[index] for index in part) for part in parts]
