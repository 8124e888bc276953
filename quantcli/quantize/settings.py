"""The config as each node and each table sees it. It is resolved once, and a search edits it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import onnx_ir as ir

from quantcli.config.matching import matches, sections_for, settings_for
from quantcli.config.quantization import Bits, Observer
from quantcli.config.schema import Config
from quantcli.config.target import target_of
from quantcli.evaluate.tasks.task import Usage
from quantcli.quantize.embedding.table import Table
from quantcli.targets.scheme import Scheme
from quantcli.targets.target import Target

UNQUANTIZED = "its bits are set to float"

# New values for fields of `NodeSettings`, by the name of a node or table.
Edits = Mapping[str, Mapping[str, Any]]


def exclusion(config: Config, names: Collection[str]) -> str | None:
    """The reason, if `exclude` fits one of the names."""
    patterns = (p for p in config.exclude if any(matches(p, name) for name in names))
    return next((f"excluded by {pattern}" for pattern in patterns), None)


@dataclass(frozen=True)
class NodeSettings:
    """With a `float_reason`, the node or table is left alone."""

    scheme: Scheme
    activation_dtype: str
    observer: Observer
    threshold: float | None
    per_channel: bool
    block_size: int | None
    codec: str
    # `mode: full`, and whether `quantize_op_types` names this type.
    full: bool
    named: bool
    thorough: bool
    seed: int
    # An operator's section or an override gives its widths, so the allocator leaves them.
    has_own_bits: bool = False
    # They give it those or any other setting, so only `--tune` may change its scheme.
    is_singled_out: bool = False
    float_reason: str | None = None
    # With this, a layer computes in float, but its weight is still stored as codes.
    compute_reason: str | None = None
    # The reason is quantcli's own, so it is news even for an operator without weights.
    vetoed: bool = False
    # It has 8 bits where the config's top level asks for 4.
    widened: bool = False
    # A 1 x 1 Conv is written as a MatMul, if that spares its output a quantizer.
    as_matmul: bool = False

    @classmethod
    def of(cls, config: Config, names: Collection[str] = (), types: Sequence[str] = ()) -> Self:
        """The settings of something that goes by `names`, and is of these operator types."""
        own, selected = settings_for(config, names, types), config.quantize_op_types
        target = target_of(config)
        named = not set(types).isdisjoint(selected or ())
        reason = exclusion(config, names)
        if not reason and types and selected is not None and not named:
            reason = f"{types[0]} is not in quantize_op_types"
            if types[1:]:
                reason = f"quantize_op_types has neither {types[0]} nor {types[-1]}"
        if own.bits.weights == "float":
            reason = reason or UNQUANTIZED
        activation_bits = None if own.bits.activations == "float" else own.bits.activations
        scheme = Scheme(
            8 if own.bits.weights == "float" else own.bits.weights,
            activation_bits,
            dynamic=own.activation_scales == "dynamic" and activation_bits is not None,
            at_load=own.decode_at_load and activation_bits is None,
        )
        return cls(
            scheme=scheme,
            activation_dtype=own.activation_dtype or target.activation_dtypes[0],
            observer=own.observer,
            threshold=own.threshold,
            per_channel=own.granularity == "channel",
            block_size=own.block_size,
            codec=own.codec,
            full="full" in (own.mode, target.mode),
            named=named,
            thorough=own.effort != "fast",
            seed=own.seed,
            has_own_bits=any(section.bits for section in sections_for(config, names, types)),
            is_singled_out=any(
                x.model_fields_set - {"match"} for x in sections_for(config, names, types)
            ),
            float_reason=reason,
            widened=config.bits.weights == 4 and own.bits.weights == 8,
        )


@dataclass(frozen=True, eq=False)
class Settings:
    """Nodes and tables by name, and the `default` of what nothing singles out."""

    target: Target
    default: NodeSettings
    nodes: Mapping[str, NodeSettings]
    tables: Mapping[str, NodeSettings]
    usage: Usage = field(default_factory=Usage)

    def __eq__(self, other: object) -> bool:
        """For the settings of one graph, whose target, default and usage are always the same."""
        return isinstance(other, Settings) and (self.nodes, self.tables) == (
            other.nodes,
            other.tables,
        )

    def __hash__(self) -> int:
        return len(self.nodes)

    def edited(self, edits: Edits) -> Self:
        """With some fields changed, for the nodes and tables that `edits` names."""
        nodes, tables = (
            {name: replace(x, **edits[name]) if name in edits else x for name, x in part.items()}
            for part in (self.nodes, self.tables)
        )
        return replace(self, nodes=nodes, tables=tables)

    def computing_in_float(self, reasons: Mapping[str, str]) -> Self:
        return self.edited({k: {"compute_reason": x, "vetoed": True} for k, x in reasons.items()})


def resolve_settings(
    config: Config, model: ir.Model, tables: Sequence[Table], spare_heads: bool = True
) -> Settings:
    """With `spare_heads`, a table that is also the output layer does not inherit 4 bits."""
    nodes = {
        node.name or "": NodeSettings.of(config, [node.name or ""], [node.op_type])
        for node in model.graph.all_nodes()
    }
    spared = config
    if spare_heads and config.bits.weights == 4:
        spared = config.model_copy(update={"bits": Bits()})
    by_table = {
        table.name: NodeSettings.of(spared if table.tied else config, table.names, table.types)
        for table in tables
    }
    for table in (x for x in tables if x.tied and spared is not config):
        inherits = NodeSettings.of(config, table.names, table.types).scheme.weight_bits == 4
        own = by_table[table.name]
        by_table[table.name] = replace(own, widened=inherits and own.scheme.weight_bits == 8)
    return Settings(target_of(config), NodeSettings.of(config), nodes, by_table)
