"""Every key takes effect or is an error: the checks that span several keys, or the command."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from quantcli.config.base import Section, merged
from quantcli.config.operators import STORED, TABLE_KINDS, TABLES, WEIGHTED
from quantcli.config.quantization import Bits, LayerSettings, Observer
from quantcli.config.schema import Config
from quantcli.config.target import target_of
from quantcli.config.yaml_file import Keys
from quantcli.targets import target_named
from quantcli.targets.scheme import FLOAT, Scheme

if TYPE_CHECKING:  # it imports onnx, which checking a config does without
    from quantcli.targets.target import Target

Faults = Iterator[tuple[Keys, str]]

_RUNNING = {
    "version",
    "graphs",
    "seed",
    "threads",
    "provider",
    "provider_options",
    "provider_library",
}
_MEASURING = _RUNNING | {"data", "max_samples", "gates", "task", "show_samples"}
_TABLE_KEYS = {"bits", "threshold", "codec", "block_size"}
_SELECTING = {"quantize_op_types", "exclude", "operators", "overrides"}
_ACTIVATION_KEYS = {"threshold", "observer", "activation_dtype"}

_REPLAY_GATES = ("min_agreement", "max_size_ratio", "max_latency_ratio", "baseline", "tolerance")

_VARIANTS = (
    "takes 8 bits for weights and activations in float32, 4 or 8 bits with --weight-only, or "
    "--bits float --float16. Change one."
)

KEYS_BY_COMMAND = {
    "calibrate": set(Config.model_fields),
    "quant-embedding": _MEASURING
    | _SELECTING
    | _TABLE_KEYS
    | {"target", "effort", "decode_at_load"},
    "fuse": _MEASURING | {"fusion", "shapes"},
    "compare": _MEASURING,
    "inspect": _RUNNING,
    "replay": {"version", "gates", "show_samples"},
}


def check_consistent(config: Config) -> None:
    """Refuse a key that the others make void, whatever the command."""
    _raise_first(config, _observer_faults(config))
    _raise_first(config, _section_faults(config))


def check_command(config: Config, command: str) -> None:
    """Refuse a key that `command` would ignore."""
    _raise_first(config, _foreign_keys(config, command))
    check_consistent(config)
    if command == "quant-embedding":
        _raise_first(config, _embedding_faults(config))
    if command == "replay":
        _raise_first(config, _replay_faults(config))
    if command == "calibrate":
        _raise_first(config, _calibration_faults(config))


def _raise_first(config: Config, faults: Faults) -> None:
    for keys, message in faults:
        raise config._origin.error(keys, message)


def _set_keys(section: Section) -> list[str]:
    """In the schema's order, so that the first fault is always the same one."""
    return [key for key in type(section).model_fields if key in section.model_fields_set]


def _layers(config: Config) -> Iterator[tuple[Keys, Config | LayerSettings]]:
    yield (), config
    yield from (((name,), section) for name, section in config.operators.items())
    yield from ((("overrides", i), override) for i, override in enumerate(config.overrides))


def _sets_only(bits: Bits | None, side: str) -> bool:
    """Whether `side` was set on its own, rather than by one number that stands for both."""
    if bits is None or side not in bits.model_fields_set:
        return False
    return len(bits.model_fields_set) == 1 or bits.weights != bits.activations


def _foreign_keys(config: Config, command: str) -> Faults:
    for key in _set_keys(config):
        if key not in KEYS_BY_COMMAND[command] and (key != "operators" or config.operators):
            users = " and ".join(name for name, keys in KEYS_BY_COMMAND.items() if key in keys)
            keys = (next(iter(config.operators)),) if key == "operators" else (key,)
            yield keys, f"has no effect in {command}; it is for {users}. Remove it."


def _observer_faults(config: Config) -> Faults:
    for keys, layer in _layers(config):
        if layer.observer is None:
            continue
        observer = merged(config, layer).observer
        for option in _set_keys(layer.observer):
            if option not in observer_keys(observer):
                owner = "percentile" if option == "percentile" else "pact"
                yield (
                    (*keys, "observer", option),
                    f"has no effect with the observer {observer.name}. "
                    f"Remove it, or set `name: {owner}`.",
                )


def observer_keys(observer: Observer) -> set[str]:
    """The keys that the named observer uses."""
    if observer.name == "pact":
        unused = set() if observer.quanter == "percentile" else {"percentile"}
        return set(Observer.model_fields) - unused
    return {"name", "percentile"} if observer.name == "percentile" else {"name"}


def _is_selected(config: Config, operator: str) -> bool:
    selected = config.quantize_op_types
    if selected is None or operator in selected:
        return True
    if operator == "Gather":
        return any(kind in selected for kind in TABLE_KINDS)
    return operator in TABLE_KINDS and "Gather" in selected


def section_keys(operator: str) -> set[str]:
    """The keys that take effect in an operator's section."""
    if operator in TABLES:
        return _TABLE_KEYS
    if operator in STORED:
        return {"bits", "granularity"}
    if operator in WEIGHTED:
        blocks = {"block_size"} if operator in ("Gemm", "MatMul") else set()
        return _ACTIVATION_KEYS | {"bits", "granularity", "decode_at_load"} | blocks
    return _ACTIVATION_KEYS | {"bits"}


def _section_faults(config: Config) -> Faults:
    for name, section in config.operators.items():
        if not _is_selected(config, name):
            yield (name,), f"{name} is not in `quantize_op_types`. Add it, or remove this section."
        for key in _set_keys(section):
            if key not in section_keys(name):
                yield (name, key), f"has no effect on {name}. Remove it."
        if name not in WEIGHTED:
            side = "activations" if name in (*TABLES, *STORED) else "weights"
            if _sets_only(section.bits, side):
                yield (name, "bits", side), f"{name} has no {side} to quantize. Remove it."
    for index, override in enumerate(config.overrides):
        if override.model_fields_set == {"match"}:
            yield ("overrides", index), "changes nothing. Add a setting, such as `bits: 16`."


def _replay_faults(config: Config) -> Faults:
    for key in _set_keys(config.gates):
        if key not in _REPLAY_GATES:
            yield ("gates", key), "has no effect in replay, which sees only lines. Remove it."


def _embedding_faults(config: Config) -> Faults:
    if config.target != Config().target and not _runs_decoders(target_named(config.target)):
        yield ("target",), "is not for quant-embedding and its decoders. Use calibrate."
    not_a_table = f"quant-embedding compresses only {', '.join(TABLES)}. Use calibrate for {{}}."
    for keys, layer in _layers(config):
        if layer.bits and layer.bits.weights == "float":
            yield (*keys, "bits"), "`float` is for calibrate. Use `exclude` to keep a table."
    for index, name in enumerate(config.quantize_op_types or ()):
        if name not in TABLES:
            yield ("quantize_op_types", index), not_a_table.format(name)
    yield from (((op,), not_a_table.format(op)) for op in config.operators if op not in TABLES)
    for keys, layer in _layers(config):
        if _sets_only(layer.bits, "activations"):
            yield (*keys, "bits", "activations"), "has no effect in quant-embedding. Remove it."
        for key in _set_keys(layer) if keys else ():
            if key not in _TABLE_KEYS | {"match"}:
                yield (*keys, key), "has no effect in quant-embedding. Remove it."


def _runs_decoders(target: "Target") -> bool:
    return target.tables == "decoder" and not target.variants


def _calibration_faults(config: Config) -> Faults:
    if "time_limit" in config.tune.model_fields_set and not config.tune.enabled:
        yield ("tune", "time_limit"), "has no effect without tuning. Add --tune, or remove it."
    if config.float_type == "float16" and config.tune.enabled:
        yield ("float_type",), "is applied after any search. Tune first, then use the tuned config."
    if not (config.mixed_widths or config.bits.are_4_bit_weights):
        yield ("mixed_widths",), "has no effect without --weight-only --bits 4. Remove it."
    if config.fusion.runtime_operators:
        yield (
            ("fusion", "runtime_operators"),
            "is for fuse only: onnxruntime's fused operators have no integer kernels. Remove it.",
        )
    if config.activation_scales == "dynamic" and config.bits.activations in (4, 16):
        yield ("activation_scales",), "dynamic scales are for 8-bit activations. Change one."
    for keys, layer in _layers(config):
        if layer.codec not in (None, "auto") and not _is_selected(config, "Gather"):
            yield (
                (*keys, "codec"),
                "is for tables. Add Gather to `quantize_op_types`, or remove it.",
            )
        own = merged(config, layer)
        plain = own.bits.activations == "float" and own.bits.weights != 4 and not own.block_size
        if layer.decode_at_load and not plain:
            only = "is for 8-bit or 16-bit weights without blocks, and `bits.activations: float`."
            yield (*keys, "decode_at_load"), f"{only} Change one."
        dtype = layer.activation_dtype if config.target != Config().target else None
        if dtype and dtype not in (allowed := target_named(config.target).activation_dtypes):
            only = f"the target {config.target} has only {allowed[0]}. Change one."
            yield (*keys, "activation_dtype"), only
    yield from _activation_faults(config)
    yield from _target_faults(config)


def _target_faults(config: Config) -> Faults:
    if config.target == Config().target:  # which takes everything, and is slow to import
        return
    target, name = target_of(config), f"the target {config.target}"
    if target.variants:  # of which none is the config's
        yield ("bits",), f"{name} {_VARIANTS}"
    if config.activation_scales == "dynamic" and not any(x.dynamic for x in target.schemes):
        yield ("activation_scales",), f"{name} has no dynamic scales. Remove it."
    quantizes = config.bits.weights != "float"
    if config.float_type == "float16" and quantizes and FLOAT not in target.schemes:
        yield ("float_type",), f"{name} leaves nothing in float. Remove it, or add --bits float."
    if (target.provider or target.untimed) and config.gates.max_latency_ratio:
        yield ("gates", "max_latency_ratio"), f"{name} cannot be timed on this machine. Remove it."
    block_sizes = sorted({size for x in target.schemes.values() for size in x.block_sizes})
    takes = {
        "codec": target.tables == "decoder",
        "decode_at_load": any(scheme.at_load for scheme in target.schemes),
    }
    for keys, layer in _layers(config):
        if fault := _width_fault(merged(config, layer).bits, list(target.schemes)):
            yield (*keys, "bits"), f"{name} takes {fault}"
        if block_sizes and layer.block_size not in (None, *block_sizes):
            listed = " or ".join(map(str, block_sizes))
            yield (*keys, "block_size"), f"{name} takes blocks of {listed} only. Change it."
        for key, has_effect in takes.items():
            if not has_effect and getattr(layer, key) not in (None, getattr(Config(), key)):
                yield (*keys, key), f"has no effect for {name}. Remove it."


def _width_fault(bits: Bits, schemes: Sequence[Scheme]) -> str | None:
    """What a target with these schemes takes instead of `bits`, and the remedy."""
    if bits.weights == "float":
        return None
    pairs = [(x.weight_bits, x.activation_bits or "float") for x in schemes if x != FLOAT]
    weights = sorted({weight for weight, _ in pairs})
    activations = list(dict.fromkeys(activation for _, activation in pairs))
    if bits.weights not in weights:
        return f"weights of {' or '.join(map(str, weights))} or float only. Change one."
    if bits.activations not in activations:
        return f"activations of {' or '.join(map(str, activations))} only. Change one."
    if (bits.weights, bits.activations) not in pairs:
        return f"{bits.weights} bits for weights alone. Add --weight-only."
    return None


def _activation_faults(config: Config) -> Faults:
    """Keys for static activations when there are none, and for weight-only layers likewise."""
    floats = [merged(config, layer).bits.activations == "float" for _, layer in _layers(config)]
    void, reason = set[str](), ""
    if all(floats):
        void, reason = _ACTIVATION_KEYS | {"activation_scales", "mode"}, "activations stay float"
    elif config.activation_scales == "dynamic":
        void, reason = _ACTIVATION_KEYS, "activation scales are dynamic"
    for keys, layer in _layers(config):
        if keys and keys[0] in TABLES:
            continue
        for key in _set_keys(layer):
            if key in void and getattr(layer, key) != getattr(Config(), key):
                yield (*keys, key), f"has no effect when {reason}. Remove it."
        for_tables = _is_selected(config, "Gather") and not (keys and keys[0] in WEIGHTED)
        if layer.block_size and not for_tables and not any(floats):
            yield (
                (*keys, "block_size"),
                "is for tables and weight-only layers. "
                "Set `bits.activations: float`, or remove it.",
            )
