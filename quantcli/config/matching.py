"""Which layers a pattern names, and the settings that one layer ends up with."""

import glob
from collections.abc import Collection, Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from quantcli.config.base import merged
from quantcli.config.operators import TABLES
from quantcli.config.quantization import LayerSettings, Methods
from quantcli.config.schema import Config
from quantcli.config.yaml_file import Keys
from quantcli.system.errors import did_you_mean

# The names in each graph, by its file. A model of one graph has them under the empty string.
Names = Mapping[str, Collection[str]]


def matches(pattern: str, name: str) -> bool:
    """Whether `name` is the pattern itself or fits it as a shell glob, where `*` crosses `/`."""
    return pattern == name or fnmatchcase(name, pattern)


def exact(name: str) -> str:
    """The pattern that fits `name` and nothing else."""
    return glob.escape(name)


def config_for_graph(config: Config, file: str, files: Collection[str]) -> Config:
    """The config for one of a model's `files`. A pattern after `FILE: ` is for that graph alone."""
    exclude = (_pattern_in(pattern, file, files) for pattern in config.exclude)
    overrides = (
        override.model_copy(update={"match": pattern})
        for override in config.overrides
        if (pattern := _pattern_in(override.match, file, files)) is not None
    )
    update = {
        "exclude": tuple(pattern for pattern in exclude if pattern is not None),
        "overrides": tuple(overrides),
        "methods": merged(config.methods, config.graph_methods.get(file, Methods())),
    }
    return config.model_copy(update=update)


def _pattern_in(pattern: str, file: str, files: Collection[str]) -> str | None:
    """None, if it is for another graph."""
    named, separator, rest = pattern.partition(": ")
    if not separator or named not in files:
        return pattern
    return rest if named == file else None


def check_patterns(config: Config, names: Names, folded: Names | None = None) -> None:
    """Refuse a pattern of `exclude` or `overrides` that fits none of the model's names.

    `exclude` may also name the nodes that were `folded` into others.
    """
    folded = folded or {}
    both = {file: [*own, *folded.get(file, ())] for file, own in names.items()}
    for index, pattern in enumerate(config.exclude):
        _check_pattern(config, ("exclude", index), pattern, both)
    for index, override in enumerate(config.overrides):
        _check_pattern(config, ("overrides", index, "match"), override.match, names)


def _check_pattern(config: Config, keys: Keys, pattern: str, names: Names) -> None:
    known: list[str] = []
    bare = pattern
    for file, own in names.items():
        if (found := _pattern_in(pattern, file, names)) is not None:
            bare = found
            known += filter(None, own)
    if not any(matches(bare, name) for name in known):
        hint = _hint(bare, list(dict.fromkeys(known)))
        hint = hint or " `quantcli inspect -v MODEL` lists the names."
        raise config._origin.error(keys, f"{pattern!r} fits no layer of the model.{hint}")


def settings_for(config: Config, names: Collection[str], op_types: Iterable[str]) -> Config:
    """The config as one layer sees it: its operators' sections in turn, then its overrides."""
    op_types = tuple(op_types)
    # In calibrate, the top-level threshold is for activations alone.
    own_threshold = config._origin.command == "calibrate" and any(op in TABLES for op in op_types)
    result = config.model_copy(update={"threshold": None} if own_threshold else None)
    for section in sections_for(config, names, op_types):
        result = merged(result, section)
    return result


def sections_for(
    config: Config, names: Collection[str], op_types: Iterable[str]
) -> Iterator[LayerSettings]:
    """Those that concern one layer, the weakest first."""
    yield from (config.operators[op] for op in op_types if op in config.operators)
    yield from (x for x in config.overrides if any(matches(x.match, name) for name in names))


def _hint(pattern: str, names: list[str]) -> str:
    for wider in (f"{pattern}*", f"*{pattern}", f"*{pattern}*"):
        if pattern and any(matches(wider, name) for name in names):
            return f" Did you mean {wider!r}?"
    if not pattern.endswith("*"):
        return did_you_mean(pattern, names)
    ends = ((name, i) for name in names for i, char in enumerate(name) if i and char in "/._")
    return did_you_mean(pattern, sorted({name[: i + 1] + "*" for name, i in ends} | set(names)))
