"""From a YAML file or a mapping to a `Config`, and back."""

import os
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from quantcli.config.base import Misfit, S, shown
from quantcli.config.effect import KEYS_BY_COMMAND, check_consistent, observer_keys
from quantcli.config.paths import with_paths
from quantcli.config.schema import Config
from quantcli.config.yaml_file import Document, Keys, Origin, read_yaml, to_yaml
from quantcli.system.errors import ConfigError
from quantcli.system.files import real


def load_config(path: str | PathLike[str]) -> Config:
    """Read and check a config file. Paths in it are relative to the file."""
    config = config_in(read_yaml(Path(path)))
    check_consistent(config)
    return config


def config_in(document: Document, keys: Keys = ()) -> Config:
    """The config that stands at `keys` in a file, which may hold other things too."""
    data = document.data
    for key in keys:
        data = data[key]
    if data is not None and not isinstance(data, Mapping):
        raise ConfigError(
            f"{document.where(keys)}: a config is made of `key: value` lines, not {shown(data)}. "
            "`quantcli config init` prints one to start from."
        )
    depth = len(keys)
    lines = {k[depth:]: line for k, line in document.lines.items() if k[:depth] == keys}
    origin = Origin.of(Document(document.path, data, lines))
    return config_from(data or {}, origin, document.path.parent)


def config_from(data: Mapping[str, Any], origin: Origin, folder: Path = Path()) -> Config:
    """Check each key by itself; how they fit together waits until every layer is merged."""
    try:
        config = Config.model_validate(dict(data), context={"folder": folder})
    except ValidationError as error:
        raise origin.error(*_explain(error.errors()[0])) from None
    config._origin = origin
    return config


def section_in(document: Document, section: type[S]) -> S:
    """A whole file of another schema, read by the rules of a config and with its errors."""
    context = {"folder": document.path.parent}
    try:
        return section.model_validate(
            {} if document.data is None else document.data, context=context
        )
    except ValidationError as error:
        raise Origin.of(document).error(*_explain(error.errors()[0])) from None


def dump_config(config: Config, folder: Path) -> str:
    """The keys that are set, as YAML that means the same when it is saved in `folder`."""

    def from_folder(path: Path) -> Path:
        if path.is_absolute():
            return path
        return Path(os.path.relpath(real(path.parent) / path.name, real(folder)))

    written = _as_written(with_paths(config, from_folder), exclude_unset=True)
    return to_yaml({"version": config.version} | written)


def config_as_json(config: Config) -> dict[str, Any]:
    """The keys in effect, defaults included, laid out as a file that the command would take."""
    data = _as_written(config, exclude_unset=False)
    data["observer"] = config.observer.model_dump(include=observer_keys(config.observer))
    data["tune"] = config.tune.model_dump(exclude_unset=not config.tune.enabled)
    data["data"] = config.data.model_dump(mode="json", exclude_unset=True)
    used = KEYS_BY_COMMAND[config._origin.command or "calibrate"] | set(config.operators)
    if config._origin.command == "quant-embedding":
        data["bits"] = {"weights": config.bits.weights}
    return {key: value for key, value in data.items() if key in used}


def _as_written(config: Config, exclude_unset: bool) -> dict[str, Any]:
    data = config.model_dump(mode="json", exclude_unset=exclude_unset)
    # What a section or an override leaves out is inherited, so its defaults would be untrue.
    partial = config.model_dump(
        mode="json", include={"operators", "overrides"}, exclude_unset=True, exclude_none=True
    )
    if "overrides" in partial:
        data["overrides"] = [{"match": item["match"]} | item for item in partial["overrides"]]
    data.pop("operators", None)
    return data | dict(partial.get("operators", {}))


def _explain(details: ErrorDetails) -> tuple[Keys, str]:
    # pydantic's locations also name the member of a union that it was trying.
    keys = tuple(key for key in details["loc"] if isinstance(key, int) or not _is_type_name(key))
    cause = details.get("ctx", {}).get("error")
    if isinstance(cause, ValueError):
        return keys + (cause.keys if isinstance(cause, Misfit) else ()), str(cause)
    if details["type"] == "missing":
        return keys, "this key is required. Add it."
    if details["type"] in ("model_type", "dict_type"):
        return keys, f"{shown(details['input'])} should be a mapping, such as {{key: value}}."
    problem = details["msg"].removeprefix("Input ").replace(" after validation", "")
    if details["type"] in ("too_short", "too_long"):
        return keys, problem.replace("Tuple", "the list") + "."
    return keys, f"{shown(details['input'])} {problem.partition(', unable')[0]}."


def _is_type_name(key: str) -> bool:
    return "[" in key or key.removeprefix("constrained-") in ("int", "float", "str", "bool")
