"""The `data` section."""

from quantcli.config.base import Section


class Data(Section):
    """How files become model inputs."""
