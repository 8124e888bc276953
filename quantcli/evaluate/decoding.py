"""Two models as they generate: their speed, their own caches, and a sample of their text."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from quantcli.evaluate.latency import latency_of
from quantcli.evaluate.record import GenerationRecord
from quantcli.evaluate.tasks.language import token_finding
from quantcli.model.driver import Pair
from quantcli.model.generating import Decoded, Generated, Generating, begun
from quantcli.model.runner import Runner
from quantcli.runtime.samples import Batch
from quantcli.system.progress import track

_PROMPT_TOKENS, _SHOWN_TOKENS = 16, 24
_FEWEST_PREFILLS = 5


def measure_generation(
    original: Runner, candidate: Runner, samples: Sequence[Batch], timed: bool
) -> GenerationRecord:
    """Both have the same driver, which generates."""
    counts, seconds = np.zeros(6), list[tuple[Sequence[float], Sequence[float]]]()
    shown: dict[str, Any] = {}
    for sample in track(samples, "Generating with both models"):
        want = original.run(sample)
        got = candidate.follow(sample, want)
        seconds.append((want.seconds, got.seconds))
        counts += _through_cache(want, got)
        shown = shown or _texts(original, candidate, sample, (want, got))

    prefills = [(before[0], after[0]) for before, after in seconds[1:]]  # the first allocates
    while timed and len(prefills) < _FEWEST_PREFILLS:
        assert isinstance(want, Decoded)
        before, after = (_prefill(x, sample, want.prompt) for x in (original, candidate))
        prefills.append((before, after))
    steps = [pair for a, b in seconds for pair in zip(a[1:], b[1:], strict=True)]
    return GenerationRecord(
        prefill=latency_of(prefills, original) if timed else None,
        decode=latency_of(steps, original) if timed and steps else None,
        **_cached(*counts.tolist()),
        **shown,
    )


def _through_cache(want: Any, got: Any) -> Sequence[float]:
    """The counts of a `token_finding`, over the tokens of a text that were fed one at a time."""
    before, after = want["logits"][0], got["logits"][0]
    places = np.arange(len(want.prompt), len(before))
    if isinstance(want, Generated) or not len(places):
        return [0.0] * 6
    return token_finding(before, after, places, np.array(want.tokens[1:-1], int)).counts


def _cached(
    same: float, tokens: float, kl: float, before: float, after: float, predicted: float
) -> dict[str, Any]:
    found: dict[str, Any] = {"cached_tokens": int(tokens)}
    if tokens and math.isfinite(kl):
        found |= {"kl_cached": kl / tokens, "agreement_cached": same / tokens}
        if predicted:
            found["perplexity_cached_before"] = math.exp(min(before / predicted, 700))
            found["perplexity_cached_after"] = math.exp(min(after / predicted, 700))
    return found


def _texts(original: Runner, candidate: Runner, sample: Batch, pair: Pair) -> dict[str, Any]:
    """What each model writes for an encoder's sample, or after the start of a text."""
    (want, got), driver = pair, original.driver
    assert isinstance(want, Decoded) and isinstance(driver, Generating)
    if isinstance(want, Generated) and isinstance(got, Generated):
        return {"prompt": sample.source, "text_before": want.text, "text_after": got.text}
    prompt = want.prompt[:_PROMPT_TOKENS]
    generators = (driver.generator(runner.sessions) for runner in (original, candidate))
    before, after = (driver.written(x, x.begin(sample), prompt, _SHOWN_TOKENS) for x in generators)
    return {"prompt": driver.generation.text(prompt), "text_before": before, "text_after": after}


def _prefill(runner: Runner, sample: Batch, prompt: Sequence[int]) -> float:
    assert isinstance(runner.driver, Generating)
    generator = runner.driver.generator(runner.sessions)
    state, spent = begun(generator, sample)
    return generator.trace(state, prompt, [None], (), spent).seconds[0]
