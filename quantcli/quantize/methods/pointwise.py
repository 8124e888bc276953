"""Writing 1 x 1 convolutions as MatMuls, where only float operators read them.

onnxruntime's integer Conv rounds its output to 8 bits, and its integer MatMul need not. Before a
SiLU or a HardSwish, that rounding is as much noise again as the input's, and gains nothing.
"""

from quantcli.graph.activations import absorbed_clamp
from quantcli.quantize.methods.method import Planning
from quantcli.quantize.plan.plan import Plan
from quantcli.quantize.settings import Edits

# Other runtimes may not cancel the Transposes, so a model that is this good keeps its form. A
# higher figure gives more exact models with more nodes; `make bench` shows both.
_BELOW_DB = 40.0


class Pointwise(Planning):
    def is_worth_trying(self, db: float) -> bool:
        return db < _BELOW_DB

    def edits(self, draft: Plan) -> Edits:
        """The planner checks each layer again, since its neighbours may yet change."""
        layers = [planned for planned in draft.layers if planned.layer.is_pointwise]
        on_integers = draft.read_on_integers
        if not any(
            x.output not in on_integers and absorbed_clamp(x.layer.output)[0] is x.layer.output
            for x in layers
            if x.output and x.fuses and not x.shared
        ):
            return {}
        return {planned.layer.name: {"as_matmul": True} for planned in layers}
