"""Shortening the start of a command."""

import sys
from importlib import import_module
from types import ModuleType
from typing import Any


class _Deferred(ModuleType):
    """Stands in for a module, and imports it when one of its names is really used."""

    importing = True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        if self.importing:  # onnx-ir only lists some functions, to call them later
            return lambda *args, **kwargs: getattr(self, name)(*args, **kwargs)
        return getattr(import_module(self.__name__), name)


def import_onnx_ir() -> None:
    """Import onnx-ir without sympy, which only its arithmetic on symbolic sizes needs."""
    if "sympy" in sys.modules:
        return
    sys.modules["sympy"] = stand_in = _Deferred("sympy")
    try:
        import_module("onnx_ir")
    finally:
        del sys.modules["sympy"]
        stand_in.importing = False
