"""Scalar arithmetic read as a polynomial, so that every order of operations is one pattern."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from quantcli.fusion.matching import made_by, scalar

# The coefficient of x ** i * g ** j, by (i, j): x is an activation's input, g its nonlinear part.
Terms = Mapping[tuple[int, int], float]
OPERATORS = ("Add", "Sub", "Mul", "Div", "Pow", "Neg")
_DEEPEST = 6


@dataclass(frozen=True)
class Polynomial:
    """Its terms, and the nodes that compute it."""

    terms: Terms
    nodes: tuple[ir.Node, ...] = ()

    def equals(self, terms: Terms, dtype: ir.DataType | None) -> bool:
        """Up to the digits to which exporters write the constants."""
        tolerance = 2e-3 if dtype == ir.DataType.FLOAT16 else 2e-5
        return all(
            math.isclose(self.terms.get(key, 0), terms.get(key, 0), rel_tol=tolerance)
            for key in {*self.terms, *terms}
        )


def read_polynomial(
    value: ir.Value | None, x: ir.Value, g: ir.Value | None = None, depth: int = _DEEPEST
) -> Polynomial | None:
    """`value` in terms of `x` and `g`, if it depends on nothing else but scalar constants."""
    if value is not None and (value is x or value is g):
        return Polynomial({(1, 0) if value is x else (0, 1): 1.0})
    if (number := scalar(value, x)) is not None:
        return Polynomial({(0, 0): number})
    node = made_by(value, *OPERATORS)
    if node is None or depth == 0:
        return None
    parts = []
    for source in node.inputs:
        if (part := read_polynomial(source, x, g, depth - 1)) is None:
            return None
        parts.append(part)
    terms = _combine(node.op_type, [part.terms for part in parts])
    nodes = (*(inner for part in parts for inner in part.nodes), node)
    return None if terms is None else Polynomial(terms, nodes)


def _combine(op_type: str, operands: Sequence[Terms]) -> Terms | None:
    first, second = operands[0], operands[-1]
    number = second[0, 0] if set(second) == {(0, 0)} else None
    if op_type == "Neg":
        return _product(first, {(0, 0): -1})
    if op_type == "Mul":
        return _product(first, second)
    if op_type == "Div":
        return _product(first, {(0, 0): 1 / number}) if number else None
    if op_type == "Pow":
        square = _product(first, first)
        return square if number == 2 else _product(square, first) if number == 3 else None
    sign = 1 if op_type == "Add" else -1
    return {key: first.get(key, 0) + sign * second.get(key, 0) for key in {*first, *second}}


def _product(first: Terms, second: Terms) -> Terms:
    terms: dict[tuple[int, int], float] = defaultdict(float)
    for (i, j), a in first.items():
        for (k, m), b in second.items():
            terms[i + k, j + m] += a * b
    return dict(terms)


def polynomials_into(node: ir.Node) -> Iterator[tuple[ir.Value, Polynomial]]:
    """Each value, nearest first, in which `node`'s input is a polynomial."""
    level = [node.inputs[0]]
    for _ in range(_DEEPEST):
        for x in level:
            if x is not None and (found := read_polynomial(node.inputs[0], x)) is not None:
                yield x, found
        makers = (made_by(value, *OPERATORS) for value in level)
        inputs = (value for maker in makers if maker is not None for value in maker.inputs)
        level = list(dict.fromkeys(v for v in inputs if v is not None and v.const_value is None))


def polynomials_after(node: ir.Node, x: ir.Value) -> Iterator[Polynomial]:
    """What is computed from `node`'s result and `x` alone, nearest first."""
    gate = node.outputs[0]
    level = [gate]
    for _ in range(_DEEPEST // 2 + 1):
        readers = dict.fromkeys(reader for value in level for reader in value.consumers())
        found = [read_polynomial(reader.outputs[0], x, gate) for reader in readers]
        yield from (item for item in found if item is not None)
        level = [item.nodes[-1].outputs[0] for item in found if item is not None]
