"""Reading a config that an earlier release stored."""

from collections.abc import Mapping
from typing import Any

_FLOAT_METHODS = ("float_stem", "float_depthwise")


def migrated(given: Mapping[str, Any]) -> Mapping[str, Any]:
    """With `float_layers` in place of the two methods that left layers in float."""
    methods = given.get("methods")
    if not isinstance(methods, Mapping):
        return given
    former = {key: methods[key] for key in _FLOAT_METHODS if key in methods}
    if not former or not all(isinstance(value, bool | None) for value in former.values()):
        return given
    config = {**given, "methods": {k: x for k, x in methods.items() if k not in former}}
    if stated := [value for value in former.values() if value is not None]:
        config.setdefault("float_layers", any(stated))
    return config
