"""The `fusion` section."""

from quantcli.config.base import Section


class Fusion(Section):
    """Which rewrites are tried."""
