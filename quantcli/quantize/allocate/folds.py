"""Leaving a norm unfolded, where folding it would ruin the layer after it.

Folding is exact in float. But a norm of raw columns has scales that differ a millionfold, and the
weights that take them in no longer fit one grid. The statistics are those of one float graph, so
this choice is made first, by quantizing both graphs.
"""

from quantcli.quantize.allocate.budget import has_aim
from quantcli.quantize.part import Part

# Scales that differ this much take four bits from some weights. A lower figure tries both graphs on
# more models, which doubles the first half of their run.
_UNEVEN = 16


def with_better_folds(part: Part) -> Part:
    """`part`, or the same graph with its uneven norms unfolded. Both have their quick methods."""
    config, nodes = part.job.config, part.engine.settings.nodes
    if part.validation is None or not (has_aim(config) or config.tune.enabled):
        return part
    uneven = [
        fold.node
        for fold in part.floats.input_folds
        if fold.scale_ratio >= _UNEVEN and not nodes[fold.layer].float_reason
    ]
    if not uneven:
        return part
    other = part.with_unfolded(uneven)
    other.methods.observe()
    other.methods.begin(other.engine.settings)
    return other if part.methods.score().is_below(other.methods.score()) else part
