"""A YAML file as plain data, with the line of every key and item.

Scalars follow YAML 1.2, so `1e-3` is a number and `no` is a word. A repeated key is an error.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from quantcli.system.errors import ConfigError
from quantcli.system.files import read_text

MAX_BYTES = 4 << 20
MAX_DEPTH = 32
MAX_VALUES = 200_000
"""Counted with aliases expanded, which is what stops a "billion laughs" file."""

Keys = tuple[str | int, ...]

_TAG = "tag:yaml.org,2002:"
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"true|True|TRUE|false|False|FALSE",
    "int": r"[-+]?(0|[1-9][0-9]{0,99})",
    "float": r"[-+]?((\.[0-9]+|[0-9]+\.[0-9]*)([eE][-+]?[0-9]+)?|[0-9]+[eE][-+]?[0-9]+)",
    "merge": r"<<",
}
_PADDLE_SPELLING = {"codec": "quantize_type", "bits": "quantize_bits"}


@dataclass(frozen=True)
class Document:
    """The content of a file. Its mappings have string keys."""

    path: Path
    data: Any
    lines: Mapping[Keys, int]

    def where(self, keys: Keys = ()) -> str:
        """`file:line` of the value at `keys`, or of its nearest parent that is in the file."""
        while keys and keys not in self.lines:
            keys = keys[:-1]
        return f"{self.path}:{self.lines.get(keys, 1)}"


class _Loader(yaml.BaseLoader):
    """Composes nodes only; nothing in a file can name a Python object."""

    depth = 0

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        self.depth += 1
        if self.depth > MAX_DEPTH:
            raise _too_deep(self.get_mark())
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node


class _Dumper(yaml.SafeDumper):
    """Quotes every string that either version of YAML would read as something else."""

    def ignore_aliases(self, data: Any) -> bool:
        return True


for _name, _pattern in _SCALARS.items():
    for _side in (_Loader, _Dumper):
        _side.add_implicit_resolver(_TAG + _name, re.compile(rf"(?:{_pattern})\Z"), None)


def read_yaml(path: Path) -> Document:
    """Read one YAML document. An empty file gives `None` as its data."""
    # No-break spaces come with text that was copied from a web page.
    text = read_text(path, MAX_BYTES, ConfigError).replace("\N{NO-BREAK SPACE}", " ")
    builder = _Builder()
    try:
        # A tab that ends a line means nothing, but PyYAML stumbles over it.
        root = yaml.compose(re.sub(r"(?m)(?<![ \t])[ \t]+$", "", text), _Loader)
        data = None if root is None else builder.build(root, ())
    except yaml.MarkedYAMLError as error:
        raise ConfigError(_explain(path, error)) from error
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise ConfigError(
            f"{path} holds characters that YAML does not allow. Check that it is the right file."
        ) from error
    return Document(path, data, builder.lines)


def to_yaml(data: Any) -> str:
    """Plain data as text that `read_yaml` reads back equal."""
    return yaml.dump(data, Dumper=_Dumper, sort_keys=False, default_flow_style=False, width=1000)


class _Fault(yaml.MarkedYAMLError):
    """A fault whose text already names the remedy."""


def _fault(mark: Any, message: str) -> _Fault:
    return _Fault(problem=message, problem_mark=mark)


def _too_deep(mark: Any) -> _Fault:
    return _fault(mark, f"nested more than {MAX_DEPTH} deep, or inside itself. Flatten it.")


def _explain(path: Path, error: yaml.MarkedYAMLError) -> str:
    mark = error.problem_mark or error.context_mark
    where = f"{path}:{mark.line + 1 if mark else 1}"
    if isinstance(error, _Fault):
        return f"{where}: {error.problem}"
    problem = ", ".join(filter(None, (error.context, error.problem)))
    if "'\\t'" in problem:
        remedy = "Use spaces, not tabs."
    elif "'`'" in problem:
        remedy = "Remove the backticks, such as the ``` of a code block."
    elif "alias" in problem:
        remedy = 'Quote a pattern that starts with a star: "*/head".'
    elif "escape" in problem:
        remedy = "Put text with backslashes in single quotes."
    elif error.context_mark and mark and error.context_mark.line != mark.line:
        remedy = (
            f"Check the indentation, brackets and quotes from line {error.context_mark.line + 1}."
        )
    else:
        remedy = "Check the indentation, brackets and quotes."
    return f"{where}: not valid YAML ({problem}). {remedy}"


class _Builder:
    def __init__(self) -> None:
        self.lines: dict[Keys, int] = {}
        self._values = 0

    def build(self, node: yaml.Node, keys: Keys, depth: int = 0) -> Any:
        self._values += 1
        if self._values > MAX_VALUES:
            message = f"more than {MAX_VALUES:,} values, with aliases expanded. Use fewer."
            raise _fault(node.start_mark, message)
        if depth > MAX_DEPTH:
            raise _too_deep(node.start_mark)
        kind = node.tag.removeprefix(_TAG)
        if isinstance(node, yaml.MappingNode) and kind == "map":
            return self._mapping(node, keys, depth + 1)
        if isinstance(node, yaml.SequenceNode) and kind == "seq":
            for index, item in enumerate(node.value):
                self.lines[*keys, index] = item.start_mark.line + 1
            return [self.build(item, (*keys, i), depth + 1) for i, item in enumerate(node.value)]
        return _scalar(node, kind)

    def _mapping(self, node: yaml.MappingNode, keys: Keys, depth: int) -> dict[str, Any]:
        inherited: dict[str, Any] = {}
        for key, value in node.value:
            if key.tag == _TAG + "merge":
                parents = value.value if isinstance(value, yaml.SequenceNode) else [value]
                for parent in reversed(parents):
                    if not isinstance(parent, yaml.MappingNode):
                        raise _fault(key.start_mark, "`<<` merges mappings only. Point it at one.")
                    inherited |= self.build(parent, keys, depth)
        own: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise _fault(key.start_mark, "a key must be a word. Check the brackets.")
            if key.value in own:
                first = self.lines[*keys, key.value]
                message = f"{key.value!r} is repeated; it is also on line {first}. Keep one."
                raise _fault(key.start_mark, message)
            if key.tag != _TAG + "merge":
                self.lines[*keys, key.value] = key.start_mark.line + 1
                own[key.value] = self.build(value, (*keys, key.value), depth)
        return inherited | own


def _scalar(node: yaml.Node, kind: str) -> Any:
    if isinstance(node, yaml.ScalarNode):
        text: str = node.value
        if kind in ("str", "merge"):
            return text
        if kind in _SCALARS and re.fullmatch(_SCALARS[kind], text):
            if kind in ("int", "float"):
                return int(text) if kind == "int" else float(text)
            return None if kind == "null" else text.lower() == "true"
    raise _fault(node.start_mark, f"the tag {node.tag!r} is not supported. Remove it.")


@dataclass(frozen=True)
class Origin:
    """Not part of a config's value: any two compare equal."""

    places: Mapping[Keys, str] = field(default_factory=dict, compare=False)
    """`file:line` by lower-case keys; empty text for what an option set."""
    command: str | None = field(default=None, compare=False)
    """The command that the config was resolved for."""

    @classmethod
    def of(cls, document: Document) -> "Origin":
        """The places of a file's keys."""
        places = {_lower(keys): document.where(keys) for keys in document.lines}
        return cls({(): str(document.path)} | places)

    def error(self, keys: Keys, message: str) -> ConfigError:
        """An error of the form `file:line: key.path: message`."""
        if keys[:1] == ("operators",) and len(keys) > 1:
            keys = keys[1:] if _lower(keys[:2]) not in self.places else keys
        if len(keys) > 1 and (theirs := _PADDLE_SPELLING.get(str(keys[1]))):
            keys = (keys[0], theirs) if _lower((keys[0], theirs)) in self.places else keys
        known = _lower(keys)
        while known and known not in self.places:
            known = known[:-1]
        dotted = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in keys)
        parts = (self.places.get(known), dotted.removeprefix(".")[:200], message)
        return ConfigError(": ".join(filter(None, parts)))


def _lower(keys: Keys) -> Keys:
    return tuple(key.lower() if isinstance(key, str) else key for key in keys)
