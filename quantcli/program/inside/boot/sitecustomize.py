"""Python runs this as it starts, since quantcli has put this folder first on PYTHONPATH."""

from __future__ import annotations

import importlib
import importlib.util
import os
import sys
from contextlib import suppress

_BOOT = os.path.dirname(os.path.abspath(__file__))
_PACKAGE = "_quantcli_inside"


def _start() -> None:
    """Import the package above this folder, without the rest of quantcli."""
    path = os.path.join(os.path.dirname(_BOOT), "__init__.py")
    spec = importlib.util.spec_from_file_location(_PACKAGE, path)
    assert spec is not None and spec.loader is not None
    sys.modules[_PACKAGE] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules[_PACKAGE])
    importlib.import_module(f"{_PACKAGE}.start").start()


def _run_the_programs_own() -> None:
    """The `sitecustomize` that this one hides, if there is one."""
    this = sys.modules.pop(__name__)
    if importlib.util.find_spec(__name__) is None:
        sys.modules[__name__] = this
    else:
        importlib.import_module(__name__)


sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != _BOOT]
with suppress(Exception):  # quantcli then says that it saw no Python start
    _start()
_run_the_programs_own()
