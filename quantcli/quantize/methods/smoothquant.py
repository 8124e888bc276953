"""Channel equalisation (Nagel et al. 2019; SmoothQuant, Xiao et al. 2022; Wei et al. 2023).

Dividing channel c by s_c = range_c ^ strength lets quiet channels use more of the grid, and moves
the imbalance into the readers' weights. Each region takes the strength, and the shift, that a
noise model expects to do best.
"""

from collections.abc import Iterable, Mapping

from quantcli.quantize.cost import Costs
from quantcli.quantize.methods.method import Transforming
from quantcli.quantize.plan.plan import Plan, Quantizer
from quantcli.quantize.statistics.collect import Collector
from quantcli.quantize.statistics.requests import Channels
from quantcli.quantize.transforms.proposal import Proposal, propose
from quantcli.quantize.transforms.regions import find_regions
from quantcli.system.progress import track


class Equalisation(Transforming):
    def statistics(self, plan: Plan) -> Iterable[Channels]:
        return _requests(plan).values()

    def transform(
        self, plan: Plan, collector: Collector, costs: Costs, earlier: Mapping[Quantizer, Proposal]
    ) -> dict[Quantizer, Proposal]:
        seen = {quantizer: collector[request] for quantizer, request in _requests(plan).items()}
        widths = {quantizer: len(x.total) for quantizer, x in seen.items() if x.is_usable}
        layers, symmetric = plan.readers(), plan.target.symmetric
        found: dict[Quantizer, Proposal] = {}
        for region in track(find_regions(plan, widths), "Equalising channels"):
            key = tuple(
                (x, channels.tobytes(), *((p.layer.name, p.weights) for p in layers[x]))
                for x, channels in region.channels.items()
            )
            if key not in self.known:
                self.known[key] = propose(region, seen, layers, symmetric, [0], (self.name,), costs)
            found |= self.known[key]
        return found


def _requests(plan: Plan) -> dict[Quantizer, Channels]:
    """The statistics of each quantizer whose neighbours could all take a transform."""
    fixed = {port for x in plan.layers if not x.is_adaptable for port in (x.entry, x.output)}
    return {
        quantizer: Channels(quantizer.tensor, quantizer.axis)
        for quantizer in plan.quantizers
        # A threshold is in the tensor's own units, and 16 bits leave nothing to gain.
        if quantizer.axis is not None
        and quantizer not in fixed
        and quantizer.format.threshold is None
        and quantizer.format.observer.init_value is None
        and quantizer.format.bits <= 8
    }
