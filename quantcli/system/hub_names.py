"""Telling a model on the Hugging Face Hub from a path."""

import os
import re


def hub_name(model: str | os.PathLike[str]) -> str | None:
    """As `hf://owner/name`, also if `Path` has dropped one of the slashes."""
    found = re.fullmatch(r"hf:[/\\]+(.*?)/*", os.fspath(model), re.DOTALL)
    return "hf://" + found[1].replace("\\", "/") if found else None
