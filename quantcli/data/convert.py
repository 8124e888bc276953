"""Giving an array the type of a model's input, when nothing that matters is lost."""

import numpy as np

from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import InputSpec
from quantcli.system.errors import DataError


def converted(array: Array, spec: InputSpec, source: str) -> Array:
    """`array` as `spec` wants it; anything unusable is an error naming the file and the input."""
    where = f"{source}: input {spec.name!r}"
    if spec.dtype.kind in "OSU" and array.dtype.kind in "SU":
        return array.astype(str).astype(object)
    if spec.dtype.kind in "OSU" or (array.dtype.kind not in "biuf" and array.dtype != spec.dtype):
        raise DataError(f"{where} takes {spec.dtype}, not {array.dtype}. Save it as that type.")
    if array.dtype.kind == "f":
        _check_finite(array, spec, where)
    if array.dtype == spec.dtype:
        return array
    with np.errstate(all="ignore"):
        result = array.astype(spec.dtype)
        if spec.dtype.kind in "biu" or array.dtype.kind != "f":
            lost = (result.astype(array.dtype) != array) | ((result < 0) != (array < 0))
        else:
            lost = np.isinf(result) & np.isfinite(array)
    if lost.any():
        raise DataError(
            f"{where} takes {spec.dtype}, which cannot hold the {array.dtype} value "
            f"{array[lost].flat[0]}. Check that the data is meant for this input."
        )
    return result


def _check_finite(array: Array, spec: InputSpec, where: str) -> None:
    bad = ~np.isfinite(array)
    if any(word in spec.name.lower() for word in ("mask", "bias")):
        bad &= array != -np.inf  # how an additive attention mask says "never"
    if bad.any():
        what = "NaN" if np.isnan(array[bad].flat[0]) else "infinity"
        raise DataError(f"{where} holds {what}. Remove or mend that sample.")
