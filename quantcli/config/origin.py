"""Where a config's keys came from, so that a fault found later can still name its line."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from quantcli.config.yaml_file import Document, Keys
from quantcli.core.errors import ConfigError

_PADDLE_SPELLING = {"codec": "quantize_type", "bits": "quantize_bits"}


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
