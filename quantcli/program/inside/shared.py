"""The folder through which the program's processes report to quantcli."""

from __future__ import annotations

import os
import re
from contextlib import suppress

from . import FAULT, NO_FAULT


class SharedFolder:
    def __init__(self, path: str) -> None:
        self.path, self.has_fault = path, False

    def place(self, *names: str) -> str:
        return os.path.join(self.path, *names)

    def mark(self, *names: str) -> None:
        with open(self.place(*names), "a"):
            pass

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> bool:
        if not isinstance(error, Exception):
            return False
        self.has_fault = True
        cause = getattr(error, "strerror", None) or f"{type(error).__name__} {error}"
        name = FAULT + re.sub(r"[^A-Za-z0-9_ ']", " ", cause)[:150].strip()
        with suppress(OSError):  # another process was first
            os.rename(self.place(NO_FAULT), self.place(name))
        return True

    def guarded(self) -> SharedFolder:
        """For a `with` block whose faults are for quantcli to tell. The program goes on."""
        return self
