"""The changes that `--tune` makes to single layers and tables, and the config that repeats them."""

from collections.abc import Collection, Mapping
from typing import Any

from quantcli.config.matching import exact
from quantcli.config.quantization import Methods, Override
from quantcli.config.schema import Config
from quantcli.quantize.engine import Engine
from quantcli.quantize.settings import Settings

# onnxruntime only simulates 16-bit activations, so float ones are both faster and more exact.
ACTIVATIONS, AT_LOAD, WIDE, FLOAT = "float activations", "float kernel", "16-bit", "float"
WIDE_ACTIVATIONS = "16-bit activations"
EIGHT_BITS, SPLIT = "8-bit", "split"
_EDITS: dict[str, dict[str, Any]] = {
    EIGHT_BITS: {"weight_bits": 8, "widened": True},
    SPLIT: {"codec": "split"},
    WIDE_ACTIVATIONS: {"activation_bits": 16},
    ACTIVATIONS: {"activation_bits": None},
    AT_LOAD: {"activation_bits": None, "at_load": True},
    WIDE: {"weight_bits": 16, "activation_bits": None},
    FLOAT: {"float_reason": "--tune needed it in float"},
}
_OVERRIDES: dict[str, dict[str, Any]] = {
    EIGHT_BITS: {"bits": {"weights": 8}},
    SPLIT: {"codec": "split"},
    WIDE_ACTIVATIONS: {"bits": {"activations": 16}},
    ACTIVATIONS: {"bits": {"activations": "float"}},
    AT_LOAD: {"bits": {"activations": "float"}, "decode_at_load": True},
    WIDE: {"bits": {"weights": 16, "activations": "float"}},
}

# The level that each raised layer or table is at, by name.
Levels = Mapping[str, str]


def raised(settings: Settings, levels: Levels) -> Settings:
    return settings.edited({name: _EDITS[level] for name, level in levels.items()})


def pinned(
    config: Config, engine: Engine, methods: Collection[str], widths: Levels | None, levels: Levels
) -> Config:
    """What a method leaves in float would change with the raised layers, so it is spelled out."""
    if widths is not None:
        config = config.model_copy(update={"mixed_widths": False})
    overrides = [
        Override.model_validate({"match": exact(name), **_OVERRIDES[level]})
        for name, level in (*(widths or {}).items(), *levels.items())
        if level != FLOAT and levels.get(name) != FLOAT
    ]
    floats = [name for name, level in levels.items() if level == FLOAT]
    floats += [name for method in sorted(methods) for name in engine.excluded(method)]
    kept = {name: name in methods and not engine.excluded(name) for name, _ in config.methods}
    update = {
        "overrides": (*config.overrides, *overrides),
        "exclude": (*config.exclude, *map(exact, dict.fromkeys(floats))),
        "methods": Methods(**kept),
    }
    config = config.model_copy(update={key: value for key, value in update.items() if value})
    config.model_fields_set.discard("tune")
    return config
