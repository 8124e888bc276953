"""Compressing a model's embedding tables, before its layers are calibrated."""

from collections.abc import Sequence

import onnx_ir as ir

from quantcli.calibration.collect import Collector, Observing
from quantcli.calibration.requests import Values
from quantcli.config.calibration import Bits, Override
from quantcli.config.matching import exact, settings_for
from quantcli.config.schema import Config
from quantcli.core.arithmetic import INT8, Grid, grid_for
from quantcli.embedding.compress import compress_tables
from quantcli.embedding.finder import find_tables
from quantcli.embedding.record import EmbeddingRecord

# A head's input gets 14 bits, so it can spare one for values larger than those seen.
_HEADROOM = 2.0


def with_compressed_tables(
    model: ir.Model, config: Config, observing: Observing
) -> tuple[ir.Model, EmbeddingRecord]:
    """A copy of `model` whose tables are codes. Tied heads get static scales, as layers do."""
    model = model.clone()
    config = _sparing_heads(model, config)
    tables, _ = find_tables(model, config)
    heads = [head for table in tables if table.integer_head for head in table.heads]
    return compress_tables(model, config, head_grids=_head_grids(model, heads, config, observing))


def _sparing_heads(model: ir.Model, config: Config) -> Config:
    """A table that is also the output layer gets 4 bits only from its section or an override."""
    if config.bits.weights != 4:
        return config
    tables, _ = find_tables(model, config.model_copy(update={"bits": Bits()}))
    spared = [
        Override(match=exact(table.name), bits=Bits(weights=8))
        for table in tables
        if table.tied and table.settings.bits.weights == 8
    ]
    return config.model_copy(update={"overrides": (*config.overrides, *spared)})


def _head_grids(
    model: ir.Model, heads: Sequence[ir.Node], config: Config, observing: Observing
) -> dict[str, Grid]:
    wanted = {}
    for head in heads:
        settings, x = settings_for(config, [head.name or ""], [head.op_type]), head.inputs[0]
        static = settings.bits.activations != "float" and settings.activation_scales == "static"
        if static and x is not None and x.graph is model.graph and x.producer() is not None:
            wanted[head.name or ""] = Values(x.name or "")
    if not wanted or not observing.batches:
        return {}
    collector = Collector(model, observing, ())
    collector.gather(wanted.values())
    seen = {name: collector[request] for name, request in wanted.items()}
    return {
        name: grid_for(x.low * _HEADROOM, x.high * _HEADROOM, INT8)
        for name, x in seen.items()
        if x.finite and x.size
    }
