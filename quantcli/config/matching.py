"""Which layers a pattern names, and the settings that one layer ends up with."""

import glob
from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from quantcli.config.base import merged
from quantcli.config.operators import TABLES
from quantcli.config.schema import Config
from quantcli.config.yaml_file import Keys
from quantcli.system.errors import did_you_mean


def matches(pattern: str, name: str) -> bool:
    """Whether `name` is the pattern itself or fits it as a shell glob, where `*` crosses `/`."""
    return pattern == name or fnmatchcase(name, pattern)


def exact(name: str) -> str:
    """The pattern that fits `name` and nothing else."""
    return glob.escape(name)


def check_patterns(config: Config, names: Iterable[str]) -> None:
    """Refuse a pattern of `exclude` or `overrides` that fits none of the model's names."""
    known = list(dict.fromkeys(filter(None, names)))
    patterns: list[tuple[Keys, str]] = [(("exclude", i), p) for i, p in enumerate(config.exclude)]
    patterns += [(("overrides", i, "match"), o.match) for i, o in enumerate(config.overrides)]
    for keys, pattern in patterns:
        if not any(matches(pattern, name) for name in known):
            hint = _hint(pattern, known) or " `quantcli inspect -v MODEL` lists the names."
            raise config._origin.error(keys, f"{pattern!r} fits no layer of the model.{hint}")


def settings_for(config: Config, names: Collection[str], op_types: Iterable[str]) -> Config:
    """The config as one layer sees it: its operators' sections in turn, then its overrides."""
    op_types = tuple(op_types)
    # In calibrate, the top-level threshold is for activations alone.
    own_threshold = config._origin.command == "calibrate" and any(op in TABLES for op in op_types)
    result = config.model_copy(update={"threshold": None} if own_threshold else None)
    for op_type in op_types:
        if op_type in config.operators:
            result = merged(result, config.operators[op_type])
    for override in config.overrides:
        if any(matches(override.match, name) for name in names):
            result = merged(result, override)
    return result


def _hint(pattern: str, names: list[str]) -> str:
    for wider in (f"{pattern}*", f"*{pattern}", f"*{pattern}*"):
        if pattern and any(matches(wider, name) for name in names):
            return f" Did you mean {wider!r}?"
    if not pattern.endswith("*"):
        return did_you_mean(pattern, names)
    ends = ((name, i) for name in names for i, char in enumerate(name) if i and char in "/._")
    return did_you_mean(pattern, sorted({name[: i + 1] + "*" for name, i in ends} | set(names)))
