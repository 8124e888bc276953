"""Turning text into ids, as the model's own tokenizer files say."""

import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.config.data import Data
from quantcli.data.companions import TOKENIZER, TOKENIZER_CONFIG, Companions, read_settings
from quantcli.data.table import MAX_TEXT_BYTES
from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError
from quantcli.system.files import read_text

_TRUNCATION: dict[str, Any] = {
    "max_length": 512,
    "strategy": "LongestFirst",
    "direction": "Right",
    "stride": 0,
}


@dataclass(frozen=True)
class Line:
    place: str
    text: str | tuple[str, str]
    label: int | None = None
    # Where the text is one window of a longer one: its ids.
    ids: Array | None = None


def tokenizer_path(root: Path, settings: Data, companions: Companions) -> Path:
    """The one that is named, or else beside the text, or else beside the model."""
    near = (root if root.is_dir() else root.parent) / TOKENIZER
    return settings.text.tokenizer or (not near.is_file() and companions.find(TOKENIZER)) or near


class Tokenizer:
    def __init__(self, path: Path, settings: Data, fixed: int | None, truncates: bool) -> None:
        wanted = settings.text.max_length
        if fixed and wanted and wanted > fixed:
            raise DataError(
                f"data.text.max_length is {wanted}, but the model takes {fixed} tokens. Lower it."
            )
        library, content = _library(), _tokenizer_json(path)
        options = path.with_name(TOKENIZER_CONFIG)
        extra = read_settings(options if options.is_file() else None)
        try:
            saved = json.loads(content)
            usual = {
                "max_length": min(int(extra.get("model_max_length", 512)), 512),
                "direction": extra.get("truncation_side", "right").title(),
            }
            truncation = _TRUNCATION | usual | (saved.get("truncation") or {})
            self._length = truncation["max_length"] = wanted or fixed or truncation["max_length"]
            changed = {"padding": None, "truncation": truncation if truncates else None}
            self._tokenizer = library.from_str(json.dumps(saved | changed))
            padding = saved.get("padding") or {}
            self.side = extra.get("padding_side", padding.get("direction", "right")).lower()
            named = [extra.get(key) for key in ("pad_token", "eos_token")]
            named = [x["content"] if isinstance(x, dict) else x for x in named]
            tokens = filter(None, [named[0], "[PAD]", "<pad>", named[1]])
            pads = [padding.get("pad_id"), *map(self._tokenizer.token_to_id, tokens)]
        except Exception as error:  # the library raises bare Exceptions
            raise DataError(
                f"{path} is not a tokenizer ({error}). Use the {TOKENIZER} of the model."
            ) from error
        self._pad = next((pad for pad in pads if pad is not None), 0)
        self._fixed = fixed

    def windows(self, line: Line) -> list[Line]:
        """A decoder's text, whole, in runs of about equal length."""
        ids = np.array(self._tokenized(line).ids, np.int32)
        parts = np.array_split(ids, max(-(-len(ids) // self._length), 1))
        return [replace(line, text="", ids=part) for part in parts]

    def encode(self, lines: Sequence[Line]) -> dict[str, Array]:
        encoded = [self._encode(line) for line in lines]
        shape = (len(lines), self._fixed or max(len(ids) for ids, _ in encoded))
        ids = np.full(shape, self._pad, np.int64)
        mask, types = np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for row, (own, kinds) in enumerate(encoded):
            used = slice(-len(own), None) if self.side == "left" else slice(len(own))
            ids[row, used], types[row, used], mask[row, used] = own, kinds, 1
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        return {"ids": ids, "mask": mask, "types": types, "positions": positions}

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def id_of(self, token: str) -> int | None:
        found: int | None = self._tokenizer.token_to_id(token)
        return found

    def _tokenized(self, line: Line) -> Any:
        # macOS stores an accent apart from its letter, which most vocabularies do not.
        given = (line.text,) if isinstance(line.text, str) else line.text
        texts = [unicodedata.normalize("NFC", text) for text in given]
        try:
            return self._tokenizer.encode(*texts)
        except Exception as error:
            raise DataError(f"{line.place}: the tokenizer fails ({error}). Check it.") from error

    def _encode(self, line: Line) -> tuple[Any, Any]:
        """Its ids and its token types."""
        found = self._tokenized(line) if line.ids is None else None
        ids, kinds = (line.ids, 0) if found is None else (found.ids, found.type_ids)
        assert ids is not None
        if not 0 < len(ids) <= self._length:
            raise DataError(
                f"{line.place} gives {len(ids)} tokens, not 1 to {self._length}. "
                "Remove the line, or raise data.text.max_length."
            )
        return ids, kinds


def _library() -> Any:
    try:
        import tokenizers
    except ImportError as error:
        raise DataError(
            "Text data needs tokenizers. Install quantcli with the extra: pip install '.[text]'."
        ) from error
    return tokenizers.Tokenizer


def _tokenizer_json(path: Path) -> str:
    if not path.is_file():
        raise DataError(
            f"Text needs a tokenizer, and {path} does not exist. Put the model's {TOKENIZER} "
            "beside the model or the text, or name it with --tokenizer."
        )
    return read_text(path, MAX_TEXT_BYTES, DataError)
