"""The config that a command runs with: options beat the file, which beats the defaults."""

from collections.abc import Iterator, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from quantcli.config.base import Section, merged
from quantcli.config.effect import check_command
from quantcli.config.loader import config_from, config_in, load_config
from quantcli.config.schema import Config
from quantcli.config.yaml_file import Keys, Origin, read_yaml
from quantcli.system.errors import ConfigError
from quantcli.targets import target_named

ConfigSource = Config | Mapping[str, Any] | str | PathLike[str] | None


def resolve(config: ConfigSource, command: str, **settings: Any) -> Config:
    """Merge `settings` over `config`, and refuse any key that `command` would ignore."""
    if tokenizer := settings.pop("tokenizer", None):  # since `data` names the samples themselves
        settings["data"] = {"text": {"tokenizer": tokenizer}}
    result = layered(_as_config(config), _as_config(_given(settings)))
    halves_alone = result.float_type == "float16" and "bits" not in result.model_fields_set
    if halves_alone and target_named(result.target).variants:  # none has float16 beside integers
        result = layered(result, _as_config({"bits": "float"}))
    result._origin = Origin(result._origin.places, command)
    check_command(result, command)
    return result


def commands_for(path: Path, commands: Sequence[str]) -> list[str]:
    """Those of `commands` that the file suits; if none, the first one's objection is raised."""
    config = load_config(path)
    suited, objections = [], []
    for command in commands:
        try:
            # A time limit in the file may be waiting for --tune.
            resolve(config, command, tune={"enabled": command == "calibrate" or None})
            suited.append(command)
        except ConfigError as error:
            objections.append(error)
    if not suited:
        raise objections[0]
    return suited


def layered(base: Config, over: Config) -> Config:
    """`over` merged into `base`, each key remembering where it came from."""
    replaced = set(_leaves(over, ()))
    places = {
        keys: place
        for keys, place in base._origin.places.items()
        if not any(keys[:length] in replaced for length in range(1, len(keys) + 1))
    }
    result = merged(base, over)
    if not over._origin.places:  # options, which have no line
        places = {keys[:1]: "" for keys in replaced} | places | dict.fromkeys(replaced, "")
    result._origin = Origin(places | dict(over._origin.places))
    return result


def _as_config(config: ConfigSource) -> Config:
    if isinstance(config, Config):
        return config
    if isinstance(config, str | PathLike):
        return config_in(read_yaml(Path(config)))
    if config is None or isinstance(config, Mapping):
        return config_from(config or {}, Origin())
    raise ConfigError(f"A config is a path, a mapping or a Config, not {type(config).__name__}.")


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Without the options that were not given, nor the sections that this leaves empty."""
    pruned = {k: _given(v) if isinstance(v, Mapping) else v for k, v in settings.items()}
    return {
        k: v for k, v in pruned.items() if v is not None and not (isinstance(v, dict) and not v)
    }


def _leaves(section: Section, keys: Keys) -> Iterator[Keys]:
    for name in section.model_fields_set:
        value = getattr(section, name)
        if isinstance(value, Section):
            yield from _leaves(value, (*keys, name))
        else:
            yield (*keys, name)
