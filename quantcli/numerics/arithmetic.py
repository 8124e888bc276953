"""Linear quantization, exactly as ONNX's QuantizeLinear and DequantizeLinear define it."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from quantcli.numerics.arrays import Array

# The product of two scales is a bias scale, and has to stay a normal float32.
SMALLEST_SCALE = 1e-18
# Stands in for an infinite ratio, which JSON cannot hold.
MAX_SQNR_DB = 200.0


@dataclass(frozen=True)
class IntType:
    bits: int
    signed: bool

    @property
    def low(self) -> int:
        return -(1 << (self.bits - 1)) if self.signed else 0

    @property
    def high(self) -> int:
        return self.low + (1 << self.bits) - 1

    @property
    def name(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}"

    @property
    def container(self) -> str:
        """The numpy type that holds one code; 4-bit codes are packed only in the graph."""
        return IntType(max(self.bits, 8), self.signed).name


INT8, UINT8, INT32 = IntType(8, True), IntType(8, False), IntType(32, True)


@dataclass(frozen=True)
class QParams:
    """The values `(code - zero_point) * scale` that one quantized tensor can take."""

    scale: float
    zero_point: int
    type: IntType

    @property
    def low(self) -> float:
        return (self.type.low - self.zero_point) * self.scale

    @property
    def high(self) -> float:
        return (self.type.high - self.zero_point) * self.scale

    def snap(self, x: Array) -> Array:
        """Quantize and dequantize."""
        codes = quantize(x, self.scale, self.zero_point, self.type)
        return dequantize(codes, self.scale, self.zero_point)


def qparams_for(low: float, high: float, type_: IntType, symmetric: bool = False) -> QParams:
    """The finest grid that spans `[low, high]` and holds zero exactly."""
    low, high = min(low, 0.0), max(high, 0.0)
    if symmetric and type_.signed:
        return QParams(float(usable_scale(max(-low, high) / type_.high)), 0, type_)
    if symmetric and low < 0:
        middle = 1 << (type_.bits - 1)
        return QParams(float(usable_scale(max(-low, high) / (middle - 1))), middle, type_)
    scale = float(usable_scale((high - low) / (type_.high - type_.low)))
    return QParams(scale, min(type_.low + round(-low / scale), type_.high), type_)


def usable_scale(scale: ArrayLike) -> Array:
    """`scale` in float32, raised where an all-zero tensor would make it zero."""
    return np.asarray(np.maximum(scale, SMALLEST_SCALE), np.float32)


def quantize(x: Array, scale: ArrayLike, zero_point: ArrayLike, type_: IntType) -> Array:
    """Divide in float32, round half to even, add the zero point and saturate."""
    work = np.float64 if type_.bits > 16 else np.float32
    with np.errstate(over="ignore"):
        steps = np.rint(np.asarray(x, work) / np.asarray(scale, work))
    codes = np.clip(steps + np.asarray(zero_point, work), type_.low, type_.high)
    return np.asarray(codes).astype(type_.container)


def dequantize(codes: Array, scale: ArrayLike, zero_point: ArrayLike = 0) -> Array:
    steps = np.asarray(codes, np.float32) - np.asarray(zero_point, np.float32)
    return np.asarray(steps * np.asarray(scale, np.float32))


def sqnr_db(signal: float, noise: float) -> float:
    """10 log10 of summed signal power over summed error power, within +-MAX_SQNR_DB.

    NaN in gives NaN out, so that a gate on it cannot pass.
    """
    if math.isnan(signal) or math.isnan(noise):
        return math.nan
    if noise == 0:
        return MAX_SQNR_DB
    if signal == 0 or math.isinf(noise):
        return -MAX_SQNR_DB
    ratio = 10 * (math.log10(signal) - math.log10(noise))
    return max(-MAX_SQNR_DB, min(MAX_SQNR_DB, ratio))
