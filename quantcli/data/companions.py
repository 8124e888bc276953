"""What an exporter leaves with a model: its metadata, and the files beside it."""

import json
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from quantcli.system.errors import DataError
from quantcli.system.files import read_text

if TYPE_CHECKING:  # `batch` checks a job's files without loading onnx
    from quantcli.graph.load import Source

TOKENIZER, TOKENIZER_CONFIG = "tokenizer.json", "tokenizer_config.json"
PREPROCESSOR, PROCESSOR, CONFIG = "preprocessor_config.json", "processor_config.json", "config.json"
GENAI_CONFIG, GENERATION_CONFIG = "genai_config.json", "generation_config.json"
MODULES, POOLING = "modules.json", "1_Pooling/config.json"
CLASS_LISTS = ("labels.txt", "classes.txt")
TOKENIZER_FILES = (
    *(TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "normalizer.json", "vocab.txt", "vocab.json", "merges.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "source.spm", "target.spm"),
)
# All that quantcli reads from beside a model.
NAMES = (
    *TOKENIZER_FILES,
    *(PREPROCESSOR, PROCESSOR, CONFIG, GENAI_CONFIG, GENERATION_CONFIG, MODULES, POOLING),
    *CLASS_LISTS,
)
MAX_BYTES = 16 << 20


def beside(model: Path, name: str) -> Path | None:
    """Hugging Face keeps the graphs in a folder `onnx`, and all else above it."""
    folders = [model.parent]
    if model.absolute().parent.name == "onnx":
        folders.append(model.parent.parent if model.parent.name else Path(".."))
    return next((x / name for x in folders if (x / name).is_file()), None)


def read_json(path: Path) -> Any:
    try:
        return json.loads(read_text(path, MAX_BYTES, DataError))
    except (ValueError, RecursionError) as error:
        raise DataError(f"{path} is not a JSON object ({error}). Copy it again.") from error


def read_settings(path: Path | None) -> dict[str, Any]:
    """The keys of a JSON file that are not null; none if there is no file."""
    found = {} if path is None else read_json(path)
    if not isinstance(found, dict):
        raise DataError(f"{path} is not a JSON object. Copy it again.")
    return {key: value for key, value in found.items() if value is not None}


@dataclass(frozen=True)
class Companions:
    """Without a source, there are none."""

    source: "Source | None" = None

    def find(self, name: str) -> Path | None:
        return beside(self.source.path, name) if self.source else None

    @property
    def metadata(self) -> dict[str, str]:
        return self.source.model.metadata_props if self.source else {}

    @property
    def head_size(self) -> int | None:
        """Of a decoder's attention."""
        genai, usual = (read_settings(self.find(x)) for x in (GENAI_CONFIG, CONFIG))
        with suppress(KeyError, TypeError):
            return int(genai["model"]["decoder"]["head_size"])
        with suppress(KeyError, TypeError, ZeroDivisionError):
            return int(
                usual.get("head_dim") or usual["hidden_size"] // usual["num_attention_heads"]
            )
        return None

    @cached_property
    def classes(self) -> tuple[tuple[str, ...], str]:
        """Their names in the order of the model's outputs, and where those are listed."""
        from quantcli.graph.metadata import class_names

        if self.source and (names := class_names(self.source.model)):
            return names, "the model's metadata"
        listed = read_settings(path := self.find(CONFIG)).get("id2label")
        if isinstance(listed, dict) and all(str(n) in listed for n in range(len(listed))):
            return tuple(str(listed[str(n)]) for n in range(len(listed))), str(path)
        for path in filter(None, map(self.find, CLASS_LISTS)):
            return tuple(read_text(path, MAX_BYTES, DataError).strip().split("\n")), str(path)
        return (), ""
