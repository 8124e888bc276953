"""How a model generates, as the files beside it say: its first tokens, its last, and their text."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from quantcli.config.data import Data
from quantcli.data.batches import Batches, samples_in
from quantcli.data.companions import (
    CONFIG,
    GENAI_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER,
    Companions,
    read_settings,
)
from quantcli.data.tokenizer import Tokenizer
from quantcli.numerics.arrays import Array
from quantcli.runtime.decoding import ENCODER, Generator, State
from quantcli.runtime.samples import Batch
from quantcli.system.errors import DataError, ModelError

# An encoder's sample is followed for so many tokens, and a text through the cache for so many.
MOST_GENERATED, CACHED_TOKENS = 48, 32


class Generation:
    def __init__(self, companions: Companions, settings: Data) -> None:
        self._companions, self._settings = companions, settings
        genai = read_settings(companions.find(GENAI_CONFIG)).get("model")
        self._saved: dict[str, Any] = dict(genai) if isinstance(genai, dict) else {}
        for name in (CONFIG, GENERATION_CONFIG):
            self._saved |= read_settings(companions.find(name))
        self.ends = frozenset(self._ids("eos_token_id"))

    def _ids(self, key: str) -> list[int]:
        given = self._saved.get(key, [])
        listed = list(given.values()) if isinstance(given, dict) else np.ravel(given).tolist()
        if not all(type(each) is int for each in listed):
            raise DataError(f"`{key}` in the model's {GENERATION_CONFIG} is no token id. Mend it.")
        return listed

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        """It is needed only to show tokens as text."""
        if path := self._settings.text.tokenizer or self._companions.find(TOKENIZER):
            with suppress(DataError):
                return Tokenizer(path, Data(), None)
        return None

    def text(self, ids: Sequence[int]) -> str:
        """Without a tokenizer, their numbers."""
        return self._tokenizer.decode(ids).strip() if self._tokenizer else " ".join(map(str, ids))

    def _named(self, *tokens: str) -> list[int]:
        found = (self._tokenizer.id_of(token) for token in tokens) if self._tokenizer else ()
        return [number for number in found if number is not None]

    def script(
        self, generator: Generator, batch: Batch, state: State
    ) -> tuple[list[int], list[int | None]]:
        """The prompt, and the tokens to follow it with: a text's own, or the likeliest ones."""
        if ENCODER not in generator.graphs:
            ids = token_ids(batch)
            cut = max(len(ids) - CACHED_TOKENS, -(-len(ids) // 2))
            return ids[:cut], [*ids[cut:], None]
        start = self._ids("decoder_start_token_id") or self._named("<|startoftranscript|>")
        if not start:
            raise ModelError(
                f"Nothing says which token the decoder starts with. Put the model's {CONFIG} or "
                f"{GENERATION_CONFIG}, with `decoder_start_token_id`, in its folder."
            )
        prompt = [*start, *self._ids("forced_bos_token_id"), *self._speech(generator, start, state)]
        return prompt, [None] * MOST_GENERATED

    def _speech(self, generator: Generator, start: list[int], state: State) -> list[int]:
        """Whisper is told the language that it hears, to transcribe, and to give no times."""
        plain = self._ids("no_timestamps_token_id") or self._named("<|notimestamps|>")
        languages, task = (
            self._ids("lang_to_id"),
            self._saved.get("task_to_id", {}).get("transcribe"),
        )
        named = self._named("<|en|>", "<|translate|>", "<|transcribe|>")
        if not languages and "is_multilingual" not in self._saved and len(named) == 3:
            languages, task = list(range(named[0], named[1])), named[2]
        if not languages or task is None:
            return plain
        logits, _ = generator.step(start, state)
        return [languages[int(logits[-1, languages].argmax())], task, *plain]


def token_ids(batch: Batch) -> list[int]:
    """Those of a batch of one text, without its padding."""
    ids = next(
        x
        for name, x in batch.feeds.items()
        if name.endswith(("ids", "tokens")) and "pos" not in name
    )
    masks = [x for name, x in batch.feeds.items() if "mask" in name and x.shape == ids.shape]
    found: list[int] = (ids[masks[0] != 0] if masks else ids[0]).tolist()
    return found


class OneByOne(Sequence[Batch]):
    """Each sample of some batches as a batch of its own, which `prepare` may change."""

    def __init__(
        self, batches: Sequence[Batch], prepare: Callable[[Batch], Batch] = lambda batch: batch
    ) -> None:
        self._batches, self._prepare = batches, prepare
        # For each sample, the recording that it is cut from, if the reader knows.
        self.clips: Array | None = None
        if isinstance(batches, Batches):
            sizes = [samples_in(group) for group in batches.groups]
            self.clips = None if batches.clips is None else np.repeat(batches.clips, sizes)
        else:
            sizes = [batch.size for batch in batches]
        self._places = [(index, row) for index, size in enumerate(sizes) for row in range(size)]

    def __len__(self) -> int:
        return len(self._places)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...

    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        batch, row = self._places[index]
        return self._sample(self._batches[batch], row)

    def __iter__(self) -> Iterator[Batch]:
        return (self._sample(batch, row) for batch in self._batches for row in range(batch.size))

    def _sample(self, batch: Batch, row: int) -> Batch:
        feeds = {
            name: x[row : row + 1] if x.shape[:1] == (batch.size,) else x
            for name, x in batch.feeds.items()
        }
        source = batch.source_of(row)
        return self._prepare(
            replace(batch, feeds=feeds, size=1, source=source, sources=(), labels=None)
        )
