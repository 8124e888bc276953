"""`--tune --max-size` with no other gate: the most accurate model that fits."""

from bisect import bisect_left
from collections.abc import Sequence

import onnx_ir as ir

from quantcli.evaluate.gates import needs_data
from quantcli.evaluate.job import Job
from quantcli.graph.save import staged
from quantcli.quantize.search.levels import ACTIVATIONS, FLOAT, WIDE, Levels
from quantcli.quantize.search.trials import Trials
from quantcli.quantize.search.validation import Validation

_MOST_SKIPS = 3


def size_to_fill(job: Job) -> int | None:
    """The bytes that the result may take, if its size is all that `--tune` has to aim at."""
    ratio = job.config.gates.max_size_ratio
    if ratio is None or not job.config.tune.enabled or needs_data(job.config.gates):
        return None
    return int(ratio * job.source.stored_bytes)


def stored_bytes(job: Job, model: ir.Model) -> int:
    assert job.output is not None
    with staged(model, job.output.path, job.source, job.output.data_name) as written:
        return written.stored_bytes


class SizeSearch:
    """Float activations take no room. What is left goes to wider weights, by their worth."""

    def __init__(self, job: Job, trials: Trials, limit: int) -> None:
        self._job, self._trials, self._limit = job, trials, limit

    def fits(self, levels: Levels, thorough: bool = True) -> bool:
        self._trials.count += 1
        return stored_bytes(self._job, self._trials.build(levels, thorough)) <= self._limit

    def run(self, ranked: Sequence[str], validation: Validation) -> Levels:
        trials, plan = self._trials, self._trials.plan
        layers = {planned.layer.name for planned in plan.layers if plan.target.raises_to_wide}
        free = {x.layer.name: ACTIVATIONS for x in plan.layers if x.input or x.dynamic}
        free = free if trials.top == FLOAT else {}
        steps = [(name, WIDE if name in layers else trials.top) for name in ranked]
        if not layers and trials.top == FLOAT:
            steps.pop()  # the float model is no answer

        def is_too_large(count: int) -> bool:
            return not (trials.has_time() and self.fits(free | dict(steps[:count]), thorough=False))

        count = 0
        for _ in range(_MOST_SKIPS):  # smaller ones may fit after one that does not
            count = bisect_left(range(1, len(steps) + 1), True, count, key=is_too_large)
            del steps[count : count + 1]
        while not self.fits(levels := free | dict(steps[:count])):
            if not count:
                return {}
            count -= 1
        scores = [validation.score(trials.build(x, thorough=True)).db for x in ({}, levels)]
        return levels if scores[1] > scores[0] else {}
