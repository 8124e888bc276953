"""Outputs that are fed back, as a cache or a recurrent state, and are no result."""

import re
from collections.abc import Collection, Mapping

import numpy as np
import onnx_ir as ir

from quantcli.graph.symbols import dimensions
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError

_NAMED, _HANDED_ON = "quantcli.states", "quantcli.handed_on"
_CACHE = re.compile(r"present|past|kv_?cache|key_values?", re.IGNORECASE)
_STATE = re.compile(
    r"state|cache|mem|hidden|cell|lstm|gru|rnn|^[hc](?![a-z])|^[hc]n$", re.IGNORECASE
)
# What exporters put in a name to tell the new value from the old.
_MARKS = re.compile(
    r"present|past(_key_values)?|^(new|next|out(put)?|in(put)?|r)_|_(new|next|out|in)(?![a-z])"
    r"|(?<=state)n$|(?<=^[hc])[n0]$|[._]",
    re.IGNORECASE,
)


def stem_of(name: str) -> str:
    """What the names of a state's input and of its output have in common."""
    return _MARKS.sub("", name).lower()


def empty_cache(spec: InputSpec, rows: int, head_size: int | None) -> Array:
    """A decoder's cache before its first token, as [batch, heads, 0, head size] or the like."""
    dims = [dim if isinstance(dim, int) else 0 for dim in (spec.shape or ())[1:]]
    if len(dims) == 3 and dims[0] and not any(dims[1:]):
        if head_size is None:
            raise DataError(
                f"The model leaves the size of a head open in {spec.name!r}. Put its "
                "genai_config.json or config.json beside it."
            )
        dims[-1] = head_size
    return np.zeros((rows, *dims), spec.dtype)


def state_pairs(model: ir.Model) -> dict[str, str]:
    """For each output that is an input's next value, that input."""
    found = _taken_back(model, model)
    usual = found if len(found) < len(model.graph.outputs) else {}
    named_pairs: dict[str, str] = model.meta.get(_NAMED, {})
    return {k: x for k, x in usual.items() if x not in named_pairs.values()} | named_pairs


def _taken_back(giver: ir.Model, taker: ir.Model) -> dict[str, str]:
    """The outputs of one graph that inputs of the other match in name, type and shape."""
    inputs = {
        stem_of(name): value
        for value in taker.graph.inputs
        if (is_cache(name := value.name or "") or _STATE.search(name))
        and not value.is_initializer()
    }
    found = {}
    for output in giver.graph.outputs:
        fed = inputs.get(stem_of(output.name or ""))
        if fed is not None and _can_feed(output, fed):
            found[output.name or ""] = fed.name or ""
    return found


def _can_feed(output: ir.Value, fed: ir.Value) -> bool:
    made, wanted = dimensions(output), dimensions(fed)
    if output.dtype != fed.dtype:
        return False
    if made is None or wanted is None:
        return True
    if len(made) != len(wanted):
        return False
    pairs = zip(made, wanted, strict=True)
    unequal = sum(isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs)
    # A cache grows along one axis, or gives only its new part.
    return unequal <= (1 if is_cache(fed.name or "") and len(made) > 2 else 0)


def join_states(graphs: Collection[ir.Model]) -> None:
    """Note which outputs another graph takes, as a split decoder's second half takes a cache."""
    for giver in graphs:
        takers = (taker for taker in graphs if taker is not giver)
        giver.meta[_HANDED_ON] = {name for x in takers for name in _taken_back(giver, x)}


def name_states(model: ir.Model, outputs_by_input: Mapping[str, str]) -> None:
    """Add pairs that `state_pairs` would not know by their names."""
    model.meta[_NAMED] = {made: fed for fed, made in outputs_by_input.items()}


def is_cache(name: str) -> bool:
    """Whether it is a decoder's keys or values, by its name."""
    return bool(_CACHE.search(name.replace("represent", "")))


def states(model: ir.Model) -> frozenset[str]:
    """The outputs that an input takes back. A model always has at least one result."""
    names = [value.name or "" for value in model.graph.outputs]
    found = {*state_pairs(model), *filter(is_cache, model.meta.get(_HANDED_ON, ()))}
    return frozenset(found if len(found) < len(names) else ())


def recurrent_inputs(model: ir.Model) -> list[str]:
    """The inputs that carry a stream's state from one frame to the next."""
    return [name for name in state_pairs(model).values() if not is_cache(name)]
