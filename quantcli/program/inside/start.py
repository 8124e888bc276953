"""Waiting for the program to import onnxruntime, at next to no cost for one that never does."""

from __future__ import annotations

import importlib.util
import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from . import PYTHON_STARTED, RUNTIME_IMPORTED, SETTINGS
from .shared import SharedFolder

_SESSIONS = "onnxruntime.capi.onnxruntime_inference_collection"


def start() -> None:
    settings = json.loads(os.environ[SETTINGS])
    watcher = _Watcher(settings)
    watcher.shared.mark(PYTHON_STARTED)

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and not isinstance(arguments[0], int):
            watcher.note_opened(arguments[0])

    if "limits" in settings:
        sys.addaudithook(audit)  # a bound method would cost three times as much for each event
    if _SESSIONS in sys.modules:  # by a .pth file
        watcher.patch(sys.modules[_SESSIONS])
    else:
        sys.meta_path.insert(0, watcher)


class _Watcher:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._settings, self.shared = settings, SharedFolder(settings["folder"])
        # The model files that the program has opened, which give a model from bytes its name.
        self._opened: dict[str, None] = {}
        self._is_finding = False

    def note_opened(self, file: Any) -> None:
        with self.shared.guarded():
            path = os.fsdecode(file)
            if path.lower().endswith(".onnx") and not path.startswith(self.shared.path):
                self._opened[os.path.abspath(path)] = None

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        """The module as Python would find it, with a loader that patches it afterwards."""
        if name != _SESSIONS or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_patch(module: ModuleType) -> None:
            load(module)
            if module.__name__ == _SESSIONS:
                self.patch(module)

        with self.shared.guarded():
            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec

    def patch(self, module: ModuleType) -> None:
        with self.shared.guarded():
            self.shared.mark(RUNTIME_IMPORTED)
            if "limits" in self._settings:
                from .recorder import Recorder
                from .sessions import record_sessions
                from .spool import Limits

                limits = Limits(*self._settings["limits"])
                record_sessions(module, Recorder(self.shared, limits, self._opened))
            else:
                from .swap import swap_models

                swap_models(module, self.shared, self._settings["replacements"])
