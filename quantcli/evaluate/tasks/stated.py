"""What a model's own files say that it does."""

from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from quantcli.data.companions import CONFIG, MODULES, Companions, read_json, read_settings
from quantcli.system.errors import DataError

_POOLING_MODE = "pooling_mode_"


@dataclass(frozen=True)
class Stated:
    """A file that cannot be read states nothing, since it may be another program's."""

    companions: Companions = field(default_factory=Companions)

    @cached_property
    def config(self) -> dict[str, Any]:
        """transformers' config.json."""
        return self._settings(CONFIG)

    def architecture(self, *endings: str) -> str | None:
        """The reason to report, if the model's class in config.json ends in one of these."""
        listed = self.config.get("architectures")
        names = map(str, listed) if isinstance(listed, list) else ()
        return next((f"config.json names it a {x}" for x in names if x.endswith(endings)), None)

    @cached_property
    def pooling(self) -> tuple[list[str], str] | None:
        """The modes of sentence-transformers' Pooling module, and the file that has them."""
        with suppress(DataError, AttributeError, KeyError, TypeError):
            path = self.companions.find(MODULES)
            for module in read_json(path) if path else ():
                if str(module.get("type")).endswith("Pooling"):
                    name = f"{module['path']}/{CONFIG}"
                    return _modes(self._settings(name)), name
        return None

    def _settings(self, name: str) -> dict[str, Any]:
        with suppress(DataError):
            return read_settings(self.companions.find(name))
        return {}


def _modes(settings: dict[str, Any]) -> list[str]:
    """Newer files list the modes under one key, and older ones have a switch for each."""
    if named := settings.get("pooling_mode"):
        return [named] if isinstance(named, str) else list(map(str, named))
    switches = (key for key, is_on in settings.items() if is_on and key.startswith(_POOLING_MODE))
    return [key.removeprefix(_POOLING_MODE).split("_")[0] for key in switches]
