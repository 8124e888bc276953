"""Every way in which onnxruntime's Python package loads and runs a model, passed to a recorder."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any

import numpy as np

from .recorder import Recorder
from .traits import MOST_TENSORS
from .wrapping import wrap

# The attributes that hold a session's model, and what has been bound to a binding's inputs.
_DIGEST, _BOUND = "_quantcli_digest", "_quantcli_bound"
# A run may write over its bound inputs, so they are copied before it. Larger ones are recorded
# before it instead, without the help of its outputs in telling rare calls.
_MOST_COPIED_BYTES = 1 << 20
# numpy's names for ONNX's element types, by their numbers.
_TYPES = dict(enumerate(["f4", "u1", "i1", "u2", "i2", "i4", "i8", "", "?", "f2", "f8"], 1))


class _Unreadable(Exception):
    """An input is of a kind that cannot be kept."""


def record_sessions(module: ModuleType, recorder: Recorder) -> None:
    recorder.flush_at_exit()
    patches = _Patches(recorder)
    for owner, name, patch in (
        (module.InferenceSession, "__init__", patches.load),
        (module.Session, "run", patches.run),
        (module.Session, "run_with_ort_values", patches.run),
        (module.Session, "run_async", patches.run_async),
        (module.Session, "run_with_ortvaluevector", patches.run_with_vectors),
        (module.Session, "run_with_iobinding", patches.run_with_binding),
        (module.IOBinding, "bind_cpu_input", patches.bind),
        (module.IOBinding, "bind_ortvalue_input", patches.bind),
        (module.IOBinding, "bind_input", patches.bind_pointer),
        (module.IOBinding, "clear_binding_inputs", patches.unbind),
    ):
        if hasattr(owner, name):  # older releases lack some
            wrap(owner, name, patch)


class _Patches:
    """Each calls the method with the `given` arguments, of which the first is its object."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._guarded = recorder, recorder.shared.guarded

    def load(self, method: Any, given: list[Any]) -> None:
        method(*given)
        with self._guarded():
            digest = self._recorder.add_model(given[1], given[2] if len(given) > 2 else None)
            setattr(given[0], _DIGEST, digest)

    def run(self, method: Any, given: list[Any]) -> Any:
        outputs = method(*given)
        with self._guarded():
            self._add(given[0], self._arrays(given[0], given[2]), outputs)
        return outputs

    def run_async(self, method: Any, given: list[Any]) -> Any:
        result = method(*given)
        with self._guarded():
            self._add(given[0], self._arrays(given[0], given[2]), ())
        return result

    def run_with_vectors(self, method: Any, given: list[Any]) -> Any:
        result = method(*given)
        with self._guarded():
            feeds = {name: given[3][index] for index, name in enumerate(given[2])}
            self._add(given[0], self._arrays(given[0], feeds), ())
        return result

    def run_with_binding(self, method: Any, given: list[Any]) -> Any:
        copies = None
        with self._guarded():
            bound = getattr(given[1], _BOUND, {}) if len(given) > 1 else {}
            inputs = self._arrays(given[0], bound)
            if inputs and sum(x.nbytes for x in inputs.values()) <= _MOST_COPIED_BYTES:
                copies = {name: x.copy() for name, x in inputs.items()}
            else:
                self._add(given[0], inputs, ())
        result = method(*given)
        if copies:
            with self._guarded():
                self._add(given[0], copies, given[1].get_outputs())
        return result

    def bind(self, method: Any, given: list[Any]) -> None:
        method(*given)
        with self._guarded():
            vars(given[0]).setdefault(_BOUND, {})[given[1]] = given[2]

    def bind_pointer(self, method: Any, given: list[Any]) -> None:
        method(*given)
        with self._guarded():
            binding, name, device, _, kind, shape, address = given
            vars(binding).setdefault(_BOUND, {})[name] = _Pointer(device, kind, shape, address)

    def unbind(self, method: Any, given: list[Any]) -> None:
        method(*given)
        vars(given[0]).pop(_BOUND, None)

    def _arrays(self, session: Any, feeds: Mapping[str, Any]) -> dict[str, Any] | None:
        """None, if the call is not to be recorded."""
        digest = getattr(session, _DIGEST, None)
        if digest is None or self._recorder.shared.has_fault:
            return None
        arrays = {}
        try:
            for name, x in feeds.items():
                if type(x) is np.ndarray and x.dtype.kind not in "OV":  # nearly all are
                    arrays[name] = x
                elif x is not None:
                    arrays[name] = _as_array(session, name, x)
            return arrays
        except _Unreadable as error:
            self._recorder.add_problem(digest, str(error))
            return None

    def _add(self, session: Any, inputs: dict[str, Any] | None, outputs: Sequence[Any]) -> None:
        if inputs is not None:
            results = [x if type(x) is np.ndarray else _on_cpu(x) for x in outputs[:MOST_TENSORS]]
            self._recorder.add_call(getattr(session, _DIGEST), inputs, results)


class _Pointer:
    """Memory that is bound to an input, and that the program fills before each run."""

    def __init__(self, device: str, kind: Any, shape: Sequence[int], address: int) -> None:
        self._device, self._kind, self._shape, self._address = device, kind, tuple(shape), address

    def numpy(self) -> Any:
        if self._device != "cpu":
            raise _Unreadable(f"its inputs are bound to the memory of a {self._device} device")
        dtype = np.dtype(_TYPES.get(self._kind, "") if isinstance(self._kind, int) else self._kind)
        if not (size := math.prod(self._shape) * dtype.itemsize):
            return np.empty(self._shape, dtype)
        memory = (ctypes.c_char * size).from_address(self._address)
        return np.frombuffer(memoryview(memory), dtype).reshape(self._shape)


def _as_array(session: Any, name: str, value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        declared = next((x.type for x in session.get_inputs() if x.name == name), "")
        if "seq(" in declared or "map(" in declared or "sparse" in declared:
            raise _Unreadable(f"its input {name} is no plain tensor")
        try:
            value = value.numpy() if hasattr(value, "numpy") else np.asarray(value)
        except (RuntimeError, TypeError) as error:
            raise _Unreadable(f"numpy has no type for its input {name}") from error
    if value.dtype.kind == "V":
        raise _Unreadable(f"numpy has no type for its input {name}")
    return value.astype(str) if value.dtype.kind == "O" else value


def _on_cpu(output: Any) -> Any:
    """An OrtValue as an array. None if it is no tensor or would have to be copied from a device."""
    if not hasattr(output, "device_name"):
        return None
    try:
        is_near = output.has_value() and output.is_tensor() and output.device_name() == "cpu"
        return output.numpy() if is_near else None
    except RuntimeError:  # numpy has no such type
        return None
