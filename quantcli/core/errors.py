"""The errors a user can meet. Each message names the cause and the remedy."""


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
