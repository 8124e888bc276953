"""Taking the loudest channels past the quantizer, through a small float MatMul.

It is LLM.int8's decomposition (Dettmers et al. 2022) with fixed channels, on an equalised tensor.
"""

from collections.abc import Mapping

from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Transforming
from quantcli.quantize.plan.plan import Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.transforms.proposal import Proposal, propose

_COUNTS = (4, 16)
_MOST_CHANNELS = 1 / 32


class Outliers(Transforming):
    least_gain_db = 0.5

    def transform(
        self, plan: Plan, collector: Collector, costs: Costs, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        layers, found = plan.readers(), {}
        for quantizer, plain in earlier.items():
            region, methods = plain.region, (*plain.methods, self.name)
            counts = [count for count in _COUNTS if count <= _MOST_CHANNELS * region.size]
            dense = all(planned.layer.is_dense for planned in layers[quantizer])
            dense &= quantizer.format.kind != "float"
            if not counts or not dense or quantizer.at_source or len(region.channels) > 1:
                continue
            if plain not in self.known:
                seen, symmetric = {quantizer: plain.statistics}, plan.target.symmetric
                split = propose(region, seen, layers, symmetric, counts, methods, costs)[quantizer]
                self.known[plain] = split if split.cost < plain.cost else plain
            found[quantizer] = self.known[plain]
        return found
