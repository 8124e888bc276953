"""Mixing widths in a model with 4-bit weights: room is saved where it is cheap, and spent well.

The room comes from float16 scales and from splitting a tied table, so the file is no larger than
with plain 4 bits. It goes to the layers whose error does most harm for each byte.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence

import numpy as np

from quantcli.config.quantization import Bits
from quantcli.config.schema import Config
from quantcli.evaluate.job import Job
from quantcli.quantize.engine import Engine
from quantcli.quantize.plan.plan import LayerPlan, Plan
from quantcli.quantize.search.levels import EIGHT_BITS, SPLIT, Levels, raised
from quantcli.quantize.search.probing import Group, harms
from quantcli.quantize.search.size import size_to_fill, stored_bytes
from quantcli.quantize.search.validation import Validation
from quantcli.quantize.settings import NodeSettings

# Beyond this many, neighbouring layers are measured and widened together.
_MOST_PROBES = 256
_NODE_BYTES = 400
# The bytes saved on each block's scale that are spent again. The file ends a little smaller.
_SPENT_OF_A_SCALE = 1.7


def mixes_widths(config: Config) -> bool:
    alone = config.bits.weights == 4 and config.bits.activations == "float"
    return alone and config.mixed_widths and (config.effort == "balanced" or config.tune.enabled)


def choose_widths(
    job: Job, engine: Engine, validation: Validation, methods: Collection[str]
) -> Levels:
    """The layers that get 8 bits, and the tables that are split."""
    plain = engine.solve(engine.plan(engine.settings, methods), methods)
    if not (groups := _groups(job.config, plain.plan)):
        return {}
    tables = {planned.table.name: SPLIT for planned in plain.plan.tables if planned.hidden}
    unsplit = stored_bytes(job, engine.emit(plain))
    limit = size_to_fill(job) or _usual_limit(job, plain.plan, unsplit)
    # A later method may give each layer a bias.
    unbiased = (
        x for x in plain.plan.layers if x.takes_bias and plain.layers[x.layer.label].bias is None
    )
    limit -= sum(4 * x.layer.weights // x.layer.depth + _NODE_BYTES for x in unbiased)
    prices = [_price(group) for group in groups]
    if unsplit + sum(prices) <= limit:
        return {planned.layer.name: EIGHT_BITS for group in groups for planned in group}

    def room(levels: Levels) -> int:
        return limit - stored_bytes(job, engine.build(raised(engine.settings, levels), methods))

    if (spare := room(tables)) < min(prices):
        return tables
    worth = np.divide(harms(engine.float_model, plain, groups, validation, job.runtime), prices)
    chosen = []
    for index in np.argsort(-worth, kind="stable"):
        if prices[index] <= spare:
            spare -= prices[index]
            chosen.append(groups[index])
    while True:
        levels = tables | {planned.layer.name: EIGHT_BITS for x in chosen for planned in x}
        if not chosen or room(levels) >= 0:
            return levels
        chosen.pop()


def _groups(config: Config, plan: Plan) -> list[Group]:
    """The layers whose 4 bits are inherited, with the readers of one weight together."""
    wide, by_weight = config.model_copy(update={"bits": Bits()}), defaultdict(list)
    for planned in plan.layers:
        layer = planned.layer
        inherits = NodeSettings.of(wide, [layer.name], [layer.op_type]).weight_bits == 8
        if planned.weights.block_size and planned.weights.type.bits == 4 and inherits:
            by_weight[layer.weight].append(planned)
    groups, count = list(by_weight.values()), -(-len(by_weight) // _MOST_PROBES) or 1
    return [
        tuple(planned for group in groups[start : start + count] for planned in group)
        for start in range(0, len(groups), count)
    ]


def _usual_limit(job: Job, plan: Plan, unsplit: int) -> int:
    """Nearly the size with float32 scales, unless a gate allows less."""
    sizes = {x.layer.weight: (x.layer.weights, x.weights.block_size) for x in plan.layers}
    scales = sum(weights // block for weights, block in sizes.values() if block)
    limit = unsplit + (0 if plan.target.is_foreign else int(_SPENT_OF_A_SCALE * scales))
    ratio = job.config.gates.max_size_ratio
    return limit if ratio is None else min(limit, int(ratio * job.source.stored_bytes))


def _price(group: Sequence[LayerPlan]) -> int:
    """The bytes that 8 bits add: half of one for each weight, less the blocks' own scales."""
    layers = {planned.layer.weight: planned for planned in group}.values()
    return sum(
        max(int(x.layer.weights * (0.5 - 2.5 / (x.weights.block_size or 1) + 4 / x.layer.depth)), 1)
        for x in layers
    )
