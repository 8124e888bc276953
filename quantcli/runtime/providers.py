"""onnxruntime's execution providers: those built in, and plugins."""

from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import onnxruntime as ort

from quantcli.system.errors import ConfigError

CPU = "CPUExecutionProvider"
_SUFFIX = "executionprovider"


def _short(name: str) -> str:
    return name.lower().removesuffix(_SUFFIX)


def provider_named(name: str, library: Path | None = None) -> str:
    """The runtime's name for `name`; on its own it would fall back to the CPU."""
    if library is not None:
        return _register(name, str(library))
    # Azure's provider calls remote endpoints and runs no operator itself.
    usable = [x for x in ort.get_available_providers() if x != "AzureExecutionProvider"]
    if found := [provider for provider in usable if _short(provider) == _short(name)]:
        return str(found[0])
    package = f"onnxruntime_{_short(name)}"
    plugin = import_module(package) if package.isidentifier() and find_spec(package) else None
    if plugin is not None and hasattr(plugin, "get_library_path"):
        return _register(getattr(plugin, "EP_NAME", name), plugin.get_library_path())
    raise ConfigError(
        f"The provider {name!r} is not in this onnxruntime, which has {', '.join(usable)}. "
        "Choose one of those, install its plugin, or name its file with --provider-library."
    )


@cache
def _register(name: str, library: str) -> str:
    before = {device.ep_name for device in ort.get_ep_devices()}
    try:
        ort.register_execution_provider_library(name, library)
    except Exception as error:  # the runtime's errors share no base class
        raise ConfigError(f"{library} is no provider that onnxruntime can load: {error}") from error
    offered = [device.ep_name for device in ort.get_ep_devices()]
    found = [x for x in offered if _short(x) == _short(name)] or sorted(set(offered) - before)
    if not found:
        raise ConfigError(f"The provider {name!r} finds no device here. Check its drivers.")
    PLUGINS.add(found[0])
    return str(found[0])


# The providers that were registered from a library.
PLUGINS: set[str] = set()
