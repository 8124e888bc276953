"""The nodes that need float32 whatever the data shows, with all that feeds them.

float16 has 11 bits. It cannot count past 2,048, tell neighbouring pixels of a wide picture apart,
or hold a floor of 1e-10. Calibration data seldom has the late positions or the silence for that.
A value that has been rounded once stays wrong, so each chain is kept back to where it starts: at
integers, constants, inputs or a learned layer.
"""

from collections.abc import Iterable, Iterator

import onnx_ir as ir

from quantcli.graph import edit
from quantcli.graph.activations import is_angle, spectrum_reader
from quantcli.graph.layers import constant_origins, read_layer
from quantcli.graph.symbols import dimensions

_FLOAT = ir.DataType.FLOAT
_COUNTS, _ANGLES = "it works out a count or a position", "it works out an angle"
_PLACES = "it works out coordinates"
_UNDER_LOG = "it leads to a Log, which magnifies what is small"
_UNDER_DIVISOR = "it leads to a divisor with a small floor"
_PILES_UP = "its errors would pile up"
# The inputs that have to be exact. Without any, all of them do.
_EXACT: dict[str, tuple[str, tuple[int, ...]]] = {
    **dict.fromkeys(("Range", "Floor", "Ceil", "Round", "Mod"), (_COUNTS, ())),
    **dict.fromkeys(("Sin", "Cos", "Tan"), (_ANGLES, ())),
    **dict.fromkeys(("GridSample", "RoiAlign", "MaxRoiPool"), (_PLACES, (1,))),
    **dict.fromkeys(("AffineGrid", "NonMaxSuppression"), (_PLACES, (0,))),
    **dict.fromkeys(("Log", "ReduceLogSum"), (_UNDER_LOG, ())),
    "CumSum": (_PILES_UP, ()),
}
# A floor up to this size guards values that are too small for float16's full precision.
_SMALL_FLOOR = 1e-3
_SMALLEST_TABLE = 4096
_SQUARING = ("ReduceL2", "ReduceSumSquare", "ReduceL1", "Abs")
_READING_COUNTS = ("Div", "Pow", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")


class Chains:
    """`reasons` has each node that stays in float32."""

    def __init__(self, model: ir.Model) -> None:
        self.reasons: dict[ir.Node, str] = {}
        self._origins = constant_origins(model)
        self._walked: set[ir.Node] = set()
        self._counts: set[ir.Value] = set()
        nodes = list(model.graph.all_nodes())
        for node in nodes:
            self._follow_counts(node)
        for node in nodes:
            for reason, values in _exact_inputs(node):
                self._keep([node], reason)
                self._keep(self._feeding(values, self._walked), reason)
            if (divisor := _divisor(node)) is not None:
                self._keep_guard(node, divisor)
            if edit.is_op(node, "Loop", "Scan"):
                self._keep(_accumulators(node), _PILES_UP)

    def _keep(self, nodes: Iterable[ir.Node], reason: str) -> None:
        for node in nodes:
            self.reasons.setdefault(node, reason)

    def _follow_counts(self, node: ir.Node) -> None:
        """Floats that come from wide integers alone, such as lengths, positions and sizes."""
        floats = [x for x in node.inputs if _is_float(x) and x not in self._origins]
        counted = [x in self._counts for x in floats]
        source = node.inputs[0].dtype if node.inputs and node.inputs[0] else None
        starts = edit.is_op(node, "Cast") and source in (ir.DataType.INT32, ir.DataType.INT64)
        starts = starts and node.inputs[0] not in self._origins
        if starts or edit.is_op(node, "Range") or (floats and all(counted)):
            if not self._is_learned(node):
                self._counts.update(filter(_is_float, node.outputs))
                self._keep([node], _COUNTS)
        elif any(counted) and edit.is_op(node, *_READING_COUNTS):
            self._keep([node], _COUNTS)

    def _keep_guard(self, node: ir.Node, divisor: ir.Value) -> None:
        """What is squared for a norm has an ordinary size, so the chain starts at the square."""
        chain = self._feeding([divisor], set(), to_square=True)
        if any(map(_has_small_floor, chain)):
            is_inverse = not edit.is_op(node, "Div") or edit.is_constant(node.inputs[0])
            readers = node.outputs[0].consumers() if is_inverse else ()
            self._keep([node, *chain, *readers], _UNDER_DIVISOR)

    def _feeding(
        self, values: Iterable[ir.Value | None], seen: set[ir.Node], to_square: bool = False
    ) -> list[ir.Node]:
        found, pending = [], list(values)
        for value in pending:
            node = value.producer() if value is not None and _is_float(value) else None
            if node is None or node in seen or self._is_learned(node):
                continue
            seen.add(node)
            found.append(node)
            assert value is not None
            pending += (inner.outputs[value.index() or 0] for inner in _branches(node))
            if not (to_square and _is_square(node)):
                pending += node.inputs
        return found

    def _is_learned(self, node: ir.Node) -> bool:
        """A layer or a table. A filter bank and a set of frequencies only look like one."""
        if node.op_type.startswith("Gather"):
            origin = self._origins.get(node.inputs[0]) if node.inputs[0] else None
            is_learned = origin is not None and origin.size >= _SMALLEST_TABLE
        else:
            is_learned = read_layer(node, self._origins) is not None and not _is_outer_product(node)
        output = node.outputs[0]
        return is_learned and not (is_angle(output) or spectrum_reader(output) == "Log")


def _is_float(value: ir.Value | None) -> bool:
    return value is not None and value.dtype == _FLOAT


def _is_outer_product(node: ir.Node) -> bool:
    """As of positions with frequencies."""
    if not edit.is_op(node, "MatMul"):
        return False
    first, second = (dimensions(value) or [] for value in node.inputs)
    return first[-1:] == [1] or second[-2:-1] == [1]


def _branches(node: ir.Node) -> Iterable[ir.Graph]:
    return edit.subgraphs(node) if edit.is_op(node, "If") else ()


def _exact_inputs(node: ir.Node) -> Iterator[tuple[str, Iterable[ir.Value | None]]]:
    if edit.is_op(node, *_EXACT):
        reason, indices = _EXACT[node.op_type]
        yield reason, [node.inputs[index] for index in indices] or node.inputs
    elif edit.is_op(node, "Cast") and _is_float(node.inputs[0]):
        if ir.DataType(edit.attribute(node, "to")).is_integer():
            yield _COUNTS, node.inputs
    elif edit.is_op(node, "Resize", "Upsample"):
        computed = [x for x in node.inputs[1:] if _is_float(x) and not edit.is_constant(x)]
        if computed:
            yield _COUNTS, computed


def _divisor(node: ir.Node) -> ir.Value | None:
    if edit.is_op(node, "Div"):
        return node.inputs[1]
    exponent = edit.constant(node.inputs[1]) if edit.is_op(node, "Pow") else None
    is_inverse = edit.is_op(node, "Reciprocal") or (exponent is not None and (exponent < 0).any())
    return node.inputs[0] if is_inverse else None


def _is_square(node: ir.Node) -> bool:
    if edit.is_op(node, "Pow") and (exponent := edit.constant(node.inputs[1])) is not None:
        return bool((exponent > 1).all())
    is_product = edit.is_op(node, "Mul") and node.inputs[0] is node.inputs[1]
    return is_product or edit.is_op(node, *_SQUARING)


def _has_small_floor(node: ir.Node) -> bool:
    constants = map(edit.constant, node.inputs if edit.is_op(node, "Add", "Max", "Clip") else ())
    return any(x is not None and x.size == 1 and 0 < x.item() <= _SMALL_FLOOR for x in constants)


def _accumulators(loop: ir.Node) -> Iterator[ir.Node]:
    """The sums that take a carried value, and give its next one."""
    for body in edit.subgraphs(loop):
        for node in (value.producer() for value in body.outputs):
            if node and edit.is_op(node, "Add", "Sub") and set(node.inputs) & set(body.inputs):
                yield node
