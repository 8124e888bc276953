"""The jobs file as it is written."""

import re
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field, model_validator

from quantcli.config.base import Section

Command = Literal["calibrate", "quant-embedding", "fuse"]


def checked_name(name: str) -> str:
    """A job's name is also its folder's, beside the summary files."""
    name = unicodedata.normalize("NFC", name)
    if not re.fullmatch(r"\w([\w .+-]{0,98}[\w+-])?", name):
        raise ValueError(
            f"{name[:100]!r} cannot name a folder. Use up to 100 letters, digits and `_-+. `."
        )
    if name.lower().endswith((".json", ".md", ".xml")):
        raise ValueError(f"{name!r} could be taken for a summary file. Drop the extension.")
    return name


class _Configured(Section):
    config: Any = None
    """A config, or the path of one. It is read apart, so that its faults get their own lines."""


class StepEntry(_Configured):
    """One command. A bare name has no config of its own."""

    command: Command

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, given: Any) -> Any:
        return given if isinstance(given, Mapping) else {"command": given}


class Defaults(_Configured):
    """What a job has unless it says otherwise."""

    model: Path | None = None
    data: Path | None = None
    eval_data: Path | None = None
    steps: Annotated[tuple[StepEntry, ...], Field(min_length=1)] | None = None
    timeout: Annotated[float, Field(gt=0)] = 3600.0
    """Seconds, for all steps together."""
    keep_failed: bool = False


class JobEntry(Defaults):
    """One model and what to do with it."""

    name: Annotated[str, AfterValidator(checked_name)] | None = None


class Matrix(Section):
    """Every model with every config."""

    models: Annotated[tuple[JobEntry, ...], Field(min_length=1)]
    configs: Annotated[dict[str, Any], Field(min_length=1)]


class JobsFile(Section):
    version: Literal[1] = 1
    defaults: Defaults = Defaults()
    matrix: Matrix | None = None
    jobs: tuple[JobEntry, ...] = ()
