"""The accuracy methods: one file each."""

from quantcli import registry
from quantcli.quantize.methods.method import Method


def load_methods() -> dict[str, Method]:
    """A new instance of each, since a method may remember its results for one model."""
    return {name: registry.load(entry)(name) for name, entry in registry.METHODS.items()}
