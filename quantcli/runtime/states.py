"""Outputs that are fed back, as a cache or a recurrent state, and are no result."""

import re
from collections.abc import Mapping

import onnx_ir as ir

_NAMED = "quantcli.states"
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


def state_pairs(model: ir.Model) -> dict[str, str]:
    """For each output that is an input's next value, that input."""

    def stem(value: ir.Value) -> tuple[str, ir.DataType | None]:
        return _MARKS.sub("", value.name or "").lower(), value.dtype

    named = (v for v in model.graph.inputs if is_cache(v.name or "") or _STATE.search(v.name or ""))
    inputs = {stem(value): value.name or "" for value in named}
    found = {v.name or "": inputs[stem(v)] for v in model.graph.outputs if stem(v) in inputs}
    usual = found if len(found) < len(model.graph.outputs) else {}
    named_pairs: dict[str, str] = model.meta.get(_NAMED, {})
    return {k: x for k, x in usual.items() if x not in named_pairs.values()} | named_pairs


def name_states(model: ir.Model, outputs_by_input: Mapping[str, str]) -> None:
    """Add pairs that `state_pairs` would not know by their names."""
    model.meta[_NAMED] = {made: fed for fed, made in outputs_by_input.items()}


def is_cache(name: str) -> bool:
    """Whether it is a decoder's keys or values, by its name."""
    return bool(_CACHE.search(name.replace("represent", "")))


def states(model: ir.Model) -> frozenset[str]:
    """The outputs that are no results. A model always has at least one result."""
    names = [value.name or "" for value in model.graph.outputs]
    found = {*state_pairs(model), *filter(is_cache, names)}
    return frozenset(found if len(found) < len(names) else ())


def recurrent_inputs(model: ir.Model) -> list[str]:
    """The inputs that carry a stream's state from one frame to the next."""
    return [name for name in state_pairs(model).values() if not is_cache(name)]
