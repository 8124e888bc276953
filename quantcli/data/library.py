"""Loading a model's own tokenizer or processor with transformers, which defines what they do.

The library is given settings and copies of known files. It never sees the model's folder, so it
cannot run code from there.
"""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from quantcli.data.companions import (
    CONFIG,
    MAX_BYTES,
    PREPROCESSOR,
    PROCESSOR,
    TOKENIZER,
    Companions,
    read_settings,
)
from quantcli.data.table import MAX_TEXT_BYTES
from quantcli.system.errors import DataError
from quantcli.system.files import TEMPORARY_PREFIX, read_text
from quantcli.system.scratch import working_folder

OFFLINE = {"trust_remote_code": False, "local_files_only": True}
_BINARY = (".model", ".spm")


def transformers(extra: str, purpose: str) -> Any:
    """The package, which is slow to import and so is left alone until it is needed."""
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # or it warns that torch is missing
    try:
        import transformers
    except ImportError as error:
        raise DataError(
            f"{purpose} needs transformers. Install quantcli with the extra: "
            f"pip install '.[{extra}]'."
        ) from error
    return transformers


@contextmanager
def refusing(what: str, remedy: str) -> Iterator[None]:
    """Turn any failure of the library into a message. It raises errors of every class."""
    try:
        yield
    except (DataError, MemoryError):
        raise
    except Exception as error:
        first = (str(error).strip() or type(error).__name__).splitlines()[0].split(". ")[0]
        first = re.sub(rf" (in|from|for) \S*{TEMPORARY_PREFIX}\S*", "", first)  # our own copies
        raise DataError(f"{what} ({first.rstrip('.')[:200]}). {remedy}") from error


@contextmanager
def copies(files: Mapping[str, Path]) -> Iterator[Path]:
    """A folder that has each file under its given name, and each text as plain UTF-8."""
    with working_folder(Path(tempfile.gettempdir())) as folder:
        for name, path in files.items():
            if path.suffix in _BINARY:
                shutil.copyfile(path, folder / name)
            else:
                limit = MAX_TEXT_BYTES if name == TOKENIZER else MAX_BYTES
                (folder / name).write_text(read_text(path, limit, DataError), "utf-8")
        yield folder


@dataclass(frozen=True)
class SavedProcessor:
    """The settings of an image processor or a feature extractor, and the file that has them."""

    path: Path
    settings: dict[str, Any]
    # The model's config.json, whose `model_type` stands in where the settings name no class.
    config: Path | None

    def load(self, auto_class: Any, changes: Mapping[str, Any], **options: Any) -> Any:
        with copies({CONFIG: self.config} if self.config else {}) as folder:
            settings = {**self.settings, **changes}
            return auto_class.from_pretrained(
                folder, processor_config=settings, **OFFLINE, **options
            )


def saved_processor(companions: Companions, *sections: str) -> SavedProcessor | None:
    """One of these sections of a processor_config.json, or else a preprocessor_config.json."""
    config = companions.find(CONFIG)
    if path := companions.find(PROCESSOR):
        whole = read_settings(path)
        for section in sections:
            if isinstance(whole.get(section), dict):
                return SavedProcessor(path, whole[section], config)
    if path := companions.find(PREPROCESSOR):
        return SavedProcessor(path, read_settings(path), config)
    return None
