"""What each runtime asks of a quantized model: one file a runtime."""

from typing import TYPE_CHECKING

from quantcli import registry

if TYPE_CHECKING:
    from quantcli.targets.target import Target


def target_named(name: str) -> "Target":
    target: Target = registry.load(registry.TARGETS[name])
    return target
