"""Loading another file in the place of a model, which is known by its content."""

from __future__ import annotations

import os
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from .identity import DATA_FOLDER, data_folder, identify
from .shared import SharedFolder
from .wrapping import wrap


def swap_models(module: ModuleType, shared: SharedFolder, replacements: Mapping[str, str]) -> None:
    """Each model that the program loads leaves its digest in the shared folder."""

    def load(method: Any, given: list[Any]) -> None:
        options, replacement = given[2] if len(given) > 2 else None, None
        with shared.guarded():
            if len(given) > 1 and (model := identify(given[1], options)):
                shared.mark(model.digest)
                replacement = replacements.get(model.digest)
        if replacement is None:
            method(*given)
        elif options is None:
            method(given[0], replacement, *given[2:])
        else:
            _load_with_options(method, [given[0], replacement, *given[2:]], options)

    wrap(module.InferenceSession, "__init__", load)


def _load_with_options(method: Any, given: list[Any], options: Any) -> None:
    """The new model has its own external data, and must not get into the program's cache."""
    cache, folder = options.optimized_model_filepath, data_folder(options)
    options.optimized_model_filepath = ""
    if folder:
        options.add_session_config_entry(DATA_FOLDER, os.path.dirname(given[1]))
    try:
        method(*given)
    finally:
        options.optimized_model_filepath = cache
        if folder:
            options.add_session_config_entry(DATA_FOLDER, folder)
