"""Turning text into ids, with the model's own tokenizer."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from quantcli.config.data import Data
from quantcli.data.companions import (
    CONFIG,
    TOKENIZER,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    Companions,
)
from quantcli.data.library import OFFLINE, copies, refusing, transformers
from quantcli.numerics.arrays import Array
from quantcli.system.errors import DataError

# By default no sample is longer. Attention takes memory by the square of the length.
_USUAL_LENGTH = 512
# transformers puts a far larger figure where the files state no length.
_NO_LIMIT = 1 << 40
# Some chat templates write out today's date, and the same inputs have to give the same bytes.
_TODAY = date(2025, 1, 1)


@dataclass(frozen=True)
class Chat:
    messages: list[dict[str, Any]]
    tools: Any = None


@dataclass(frozen=True)
class Line:
    place: str
    text: str | tuple[str, str] | Chat
    label: int | None = None
    # Where the text is one window of a longer one: its ids.
    ids: Array | None = None


def tokenizer_path(root: Path, settings: Data, companions: Companions) -> Path:
    """The one that is named, or else beside the text, or else beside the model."""
    near = (root if root.is_dir() else root.parent) / TOKENIZER
    if settings.text.tokenizer or near.is_file():
        return settings.text.tokenizer or near
    return companions.find(TOKENIZER) or companions.find(TOKENIZER_CONFIG) or near


def tokenizer_files(path: Path) -> dict[str, Path]:
    """The files that make up the tokenizer at `path`, by their usual names."""
    files = {name: path.with_name(name) for name in (*TOKENIZER_FILES, CONFIG)}
    if path.name != TOKENIZER_CONFIG:
        files[TOKENIZER] = path
    return {name: file for name, file in files.items() if file.is_file()}


class Tokenizer:
    """`fixed` is the model's length, if it has one."""

    def __init__(self, path: Path, settings: Data, fixed: int | None) -> None:
        wanted = settings.text.max_length
        if fixed and wanted and wanted > fixed:
            raise DataError(
                f"data.text.max_length is {wanted}, but the model takes {fixed} tokens. Lower it."
            )
        if not path.is_file():
            raise DataError(
                f"Text needs a tokenizer, and {path} does not exist. Put the model's {TOKENIZER} "
                "beside the model or the text, or name it with --tokenizer."
            )
        self._path, self._fixed = path, fixed
        with refusing(f"{path} is not a tokenizer", f"Use the {TOKENIZER} of the model."):
            self._tokenizer = _load(path)
            self._length = wanted or fixed or _own_length(self._tokenizer)
        self.side: str = self._tokenizer.padding_side

    def windows(self, line: Line) -> list[Line]:
        """A decoder's text, whole, in runs of about equal length that each start as it does."""
        found = self._tokenized(line, return_special_tokens_mask=True)
        ids = np.array(found["input_ids"], np.int32)
        # Models lean on their first token, and give nonsense without it.
        lead = int(np.cumprod(found["special_tokens_mask"]).sum())
        if not lead and len(ids) and ids[0] in self._first_tokens():
            lead = 1
        lead = min(lead, self._length - 1)
        count = max(-(-(len(ids) - lead) // (self._length - lead)), 1)
        parts = np.array_split(ids[lead:], count)
        return [replace(line, text="", ids=np.concatenate([ids[:lead], part])) for part in parts]

    def encode(self, lines: Sequence[Line]) -> dict[str, Array]:
        padded = self._tokenizer.pad(
            [self._encoded(line) for line in lines],
            padding="max_length" if self._fixed else "longest",
            max_length=self._fixed,
            return_attention_mask=True,
            return_tensors="np",
        )
        ids, mask, types = (padded[x] for x in ("input_ids", "attention_mask", "token_type_ids"))
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        return {"ids": ids, "mask": mask, "types": types, "positions": positions}

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._tokenizer.decode(list(ids), skip_special_tokens=True))

    def id_of(self, token: str) -> int | None:
        found: int = self._tokenizer.convert_tokens_to_ids(token)
        is_known = found is not None and self._tokenizer.convert_ids_to_tokens(found) == token
        return found if is_known else None

    def _first_tokens(self) -> list[int]:
        """Those that open a text, where a chat template has written them itself."""
        return [self._tokenizer.bos_token_id, *self._tokenizer("")["input_ids"][:1]]

    def _tokenized(self, line: Line, **options: Any) -> Any:
        if isinstance(line.text, Chat):
            given: Sequence[str] = [self._through_template(line.text, line.place)]
            options["add_special_tokens"] = False
        else:
            given = [line.text] if isinstance(line.text, str) else line.text
        # macOS stores an accent apart from its letter, which most vocabularies do not.
        texts = [unicodedata.normalize("NFC", text) for text in given]
        with refusing(f"{line.place}: the tokenizer fails", "Check it."):
            return self._tokenizer(*texts, **options)

    def _through_template(self, chat: Chat, place: str) -> str:
        if not self._tokenizer.chat_template:
            raise DataError(
                f"{place} has `messages`, but {self._path} has no chat template. Put the model's "
                f"{TOKENIZER_CONFIG} and any chat_template.jinja beside it, or give plain `text`."
            )
        with refusing(f"{place}: the chat template refuses these messages", "Check their roles."):
            return str(
                self._tokenizer.apply_chat_template(
                    chat.messages, chat.tools, tokenize=False, strftime_now=_TODAY.strftime
                )
            )

    def _encoded(self, line: Line) -> dict[str, list[int]]:
        if line.ids is None:
            cut = {"truncation": True, "max_length": self._length}
            found = self._tokenized(line, return_token_type_ids=True, **cut)
            ids, types = found["input_ids"], found["token_type_ids"]
        else:
            ids, types = line.ids.tolist(), [0] * len(line.ids)
        if not 0 < len(ids) <= self._length:
            raise DataError(
                f"{line.place} gives {len(ids)} tokens, not 1 to {self._length}. "
                "Remove the line, or raise data.text.max_length."
            )
        return {"input_ids": ids, "token_type_ids": types}


def _load(path: Path) -> Any:
    library, files = transformers("text", "Text data"), tokenizer_files(path)
    # Without a config that names a class, a tokenizer.json is all that there is to go by.
    kind = library.AutoTokenizer if TOKENIZER_CONFIG in files else library.TokenizersBackend
    with copies(files) as folder:
        if TOKENIZER in files:  # transformers needs the keys that the format leaves optional
            from tokenizers import Tokenizer as Saved

            Saved.from_file(str(folder / TOKENIZER)).save(str(folder / TOKENIZER), pretty=False)
        tokenizer = kind.from_pretrained(folder, **OFFLINE)
    if tokenizer.pad_token is None:  # which the mask hides, so any token will do
        vocabulary = tokenizer.get_vocab()
        usual = (x for x in ("[PAD]", "<pad>", tokenizer.eos_token) if x in vocabulary)
        tokenizer.pad_token = next(usual, None) or tokenizer.convert_ids_to_tokens(0)
    return tokenizer


def _own_length(tokenizer: Any) -> int:
    """A length in tokenizer.json is left over from some earlier call, so it comes second."""
    if tokenizer.model_max_length < _NO_LIMIT:
        return min(int(tokenizer.model_max_length), _USUAL_LENGTH)
    left_over = getattr(getattr(tokenizer, "backend_tokenizer", None), "truncation", None)
    return int(left_over["max_length"]) if left_over else _USUAL_LENGTH
