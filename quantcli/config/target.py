"""The target that a config means."""

from typing import TYPE_CHECKING

from quantcli.config.schema import Config
from quantcli.targets import target_named
from quantcli.targets.scheme import Variant

if TYPE_CHECKING:  # it imports onnx, which checking a config does without
    from quantcli.targets.target import Target


def variant_of(config: Config) -> Variant:
    weights, activations = (None if x == "float" else x for _, x in config.bits)
    return Variant(weights, activations if weights else None, config.float_type == "float16")


def target_of(config: Config) -> "Target":
    """Where a runtime has several devices, the config's widths choose one."""
    target = target_named(config.target)
    return target.variants.get(variant_of(config), target)
