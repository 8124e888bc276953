"""The errors a user can meet. Each message names the cause and the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches


class QuantcliError(Exception):
    """A fault of quantcli or of the machine, and the base of every error it raises."""

    exit_code = 3


class InputError(QuantcliError):
    """Bad usage, config, model or data."""

    exit_code = 2


class ConfigError(InputError):
    """A config or flag is wrong."""


class ModelError(InputError):
    """A model cannot be read, run or quantized."""


class DataError(InputError):
    """Data cannot be read or does not fit the model."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the closest known word; or nothing."""
    by_lower = {name.lower(): name for name in known}
    close = get_close_matches(word.lower()[:200], by_lower, n=1)
    return f" Did you mean {by_lower[close[0]]!r}?" if close else ""
