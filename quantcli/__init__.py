"""Make ONNX models small without making them worse.

The names in `__all__` are the whole public interface. Each is imported when first used, so that
the command line starts without loading onnxruntime.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from quantcli.system.errors import ConfigError, DataError, InputError, ModelError, QuantcliError

if TYPE_CHECKING:
    from quantcli.api.commands import calibrate, compare, fuse, quant_embedding
    from quantcli.api.replay import replay
    from quantcli.api.report import Report, Result
    from quantcli.config.loader import load_config
    from quantcli.config.schema import Config

__version__ = "0.2.0"
__all__ = [
    "Config",
    "ConfigError",
    "DataError",
    "InputError",
    "ModelError",
    "QuantcliError",
    "Report",
    "Result",
    "calibrate",
    "compare",
    "fuse",
    "load_config",
    "quant_embedding",
    "replay",
]

_HOMES = {
    "Config": "config.schema",
    "load_config": "config.loader",
    "replay": "api.replay",
    **dict.fromkeys(("Report", "Result"), "api.report"),
    **dict.fromkeys(("calibrate", "compare", "fuse", "quant_embedding"), "api.commands"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'quantcli' has no attribute {name!r}")
        return getattr(import_module(f"quantcli.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
