"""What each thread computes on its own. A register is 64 raw bits, and an instruction types it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from pallas_lab.compilers.emulator.errors import Unsupported

U64 = np.uint64
LOW_WORD = U64(2**32 - 1)
TF32_MASK = U64(0xFFFFE000)
TYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"u{size}") for kind in "bu" for size in (1, 2, 4, 8)},
    **{f"s{8 * size}": np.dtype(f"i{size}") for size in (1, 2, 4, 8)},
    **{f"f{8 * size}": np.dtype(f"f{size}") for size in (2, 4, 8)},
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "tf32": np.dtype("f4"),
    "f16x2": np.dtype("u4"),
    "bf16x2": np.dtype("u4"),
    "f32x2": np.dtype("u8"),
    "pred": np.dtype("u1"),
}
Rules = dict[str, Callable[..., Any]]
LOGIC: Rules = {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}
_COMPARISONS: Rules = {
    "eq": np.equal,
    "ne": lambda a, b: (a < b) | (a > b),
    **dict.fromkeys(("lt", "lo"), np.less),
    **dict.fromkeys(("le", "ls"), np.less_equal),
    **dict.fromkeys(("gt", "hi"), np.greater),
    **dict.fromkeys(("ge", "hs"), np.greater_equal),
    "nan": lambda a, b: np.isnan(a) | np.isnan(b),
    "num": lambda a, b: ~np.isnan(a) & ~np.isnan(b),
}
_FLOATING: Rules = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "abs": np.abs,
    **dict.fromkeys(("fma", "mad"), lambda a, b, c: a * b + c),
    "min": np.fmin,
    "max": np.fmax,
    "ex2": np.exp2,
    "lg2": np.log2,
    "rcp": np.reciprocal,
    "sqrt": np.sqrt,
    "rsqrt": lambda a: 1 / np.sqrt(a),
    "tanh": np.tanh,
    "sin": np.sin,
    "cos": np.cos,
    "copysign": lambda sign, a: np.copysign(a, sign),
}
_KEEPING_NAN: Rules = {"min": np.minimum, "max": np.maximum}
_INTEGER: Rules = {
    **LOGIC,
    "add": np.add,
    "sub": np.subtract,
    "neg": np.negative,
    "abs": np.abs,
    "not": np.invert,
    "min": np.minimum,
    "max": np.maximum,
    "rem": np.fmod,
    "div": lambda a, b: (a - np.fmod(a, b)) // b,
    "popc": lambda a: np.unpackbits(a.view("u1")).reshape(-1, 64).sum(1),
}
_TO_WHOLE: Rules = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_ON_BITS = ("mul", "mad", "shl", "shr", "shf", "prmt", "bfi", "bfe")
OPS = {*_FLOATING, *_INTEGER, *_ON_BITS}


def is_float(kind: str) -> bool:
    return "f" in kind


def width(kind: str) -> int:
    return 8 * TYPES[kind].itemsize


def typed(raw: np.ndarray, kind: str) -> np.ndarray:
    """The low bits of registers, read as a PTX type."""
    return raw.astype(f"u{TYPES[kind].itemsize}").view(TYPES[kind])


def bits(value: Any, kind: str) -> np.ndarray:
    """Values converted to a PTX type, as the contents of registers."""
    return np.asarray(value).astype(TYPES[kind]).view(f"u{TYPES[kind].itemsize}").astype(U64)


def extended(value: np.ndarray) -> np.ndarray:
    """Signed integers, as registers that are filled with their sign."""
    return value.astype("i8").view(U64)


def _rounded(exact: np.ndarray, kind: str, modifiers: Sequence[str]) -> np.ndarray:
    if "sat" in modifiers:
        exact = np.clip(np.nan_to_num(exact), 0, 1)
    value = exact.astype(TYPES[kind])
    for mode, toward in (("rm", -np.inf), ("rp", np.inf), ("rz", 0)):
        if mode in modifiers:
            past = abs(value) > abs(exact) if mode == "rz" else (exact - value) * toward > 0
            value = np.where(past, np.nextafter(value, np.asarray(toward, value.dtype)), value)
    return bits(value, kind)


def convert(modifiers: Sequence[str], to: str, source: str, raws: list[np.ndarray]) -> np.ndarray:
    if to.endswith("x2"):
        high, low = (convert(modifiers, to[:-2], source, [raw]) for raw in raws)
        return high << U64(16) | low
    value = typed(raws[0], source)
    if is_float(source) or is_float(to):
        value = value.astype("f8")
    for mode in _TO_WHOLE.keys() & modifiers:
        value = _TO_WHOLE[mode](value)
    if "relu" in modifiers:
        value = np.maximum(value, 0)
    if to == "tf32":
        return (bits(value, "f32") + U64(0x1000)) & TF32_MASK
    if is_float(to):
        return _rounded(value, to, modifiers)
    if is_float(source) or "sat" in modifiers:
        limits = np.iinfo(TYPES[to])
        value = np.clip(np.nan_to_num(value.astype("f8")), limits.min, limits.max)
    return extended(value.astype(TYPES[to])) if to[0] == "s" else bits(value, to)


def compare(how: str, kind: str, left: np.ndarray, right: np.ndarray) -> np.ndarray:
    a, b = typed(left, kind), typed(right, kind)
    if is_float(kind):
        a, b = a.astype("f8"), b.astype("f8")
    if how in _COMPARISONS:
        return _COMPARISONS[how](a, b)
    return _COMPARISONS[how.removesuffix("u")](a, b) | _COMPARISONS["nan"](a, b)  # Unordered.


def _floating(op: str, modifiers: Sequence[str], kind: str, raws: list[np.ndarray]) -> np.ndarray:
    if kind.endswith("x2"):
        low, half = _floating(op, modifiers, kind[:-2], raws), U64(width(kind[:-2]))
        high = _floating(op, modifiers, kind[:-2], [raw >> half for raw in raws])
        return high << half | low
    rule = _KEEPING_NAN[op] if "NaN" in modifiers else _FLOATING[op]
    exact = rule(*(typed(raw, kind).astype("f8") for raw in raws))
    if "NaN" in modifiers:  # The card gives one and the same NaN, whichever it was given.
        exact = np.where(np.isnan(exact), np.nan, exact)
    return _rounded(np.maximum(exact, 0) if "relu" in modifiers else exact, kind, modifiers)


def _whole(raw: np.ndarray, kind: str) -> np.ndarray:
    return typed(raw, kind).astype("i8" if kind[0] == "s" else U64)


def _multiply(modifiers: Sequence[str], kind: str, raws: list[np.ndarray]) -> np.ndarray:
    a, b = _whole(raws[0], kind), _whole(raws[1], kind)
    if "hi" in modifiers:
        product = (a.astype(object) * b.astype(object) >> width(kind)) % 2**64
    else:
        product = a * b
    size = 2 * width(kind) if "wide" in modifiers else width(kind)
    return bits(product.astype(U64) + (raws[2] if len(raws) > 2 else U64(0)), f"b{size}")


def _permute(low: np.ndarray, high: np.ndarray, selectors: np.ndarray) -> np.ndarray:
    both, result = high << U64(32) | low & LOW_WORD, np.zeros_like(low)
    for i in range(4):
        selector = selectors >> U64(4 * i)
        byte = both >> (selector & U64(7)) * U64(8) & U64(255)
        result |= np.where(selector & U64(8), (byte >> U64(7)) * U64(255), byte) << U64(8 * i)
    return result


def _on_bits(op: str, modifiers: Sequence[str], kind: str, raws: list[np.ndarray]) -> np.ndarray:
    a = _whole(raws[0], kind)
    if op in ("shl", "shr"):
        by = np.minimum(raws[1] & LOW_WORD, U64(64)).astype(a.dtype)
        return a << by if op == "shl" else a >> by
    if op == "shf":
        both = raws[1] << U64(32) | raws[0] & LOW_WORD
        by = raws[2] & U64(31) if "wrap" in modifiers else np.minimum(raws[2], U64(32))
        return both << by >> U64(32) if "l" in modifiers else both >> by
    if op == "bfi":
        field, base, start, length = raws
        mask = (U64(1) << length) - U64(1)
        return base & ~(mask << start) | (field & mask) << start
    if op == "bfe":
        _, start, length = raws
        return (a << (64 - start - length).astype(a.dtype)) >> (64 - length).astype(a.dtype)
    if op == "prmt" and len(modifiers) == 1:
        return _permute(*raws)
    raise Unsupported(f"this form of {op}")


def calculate(op: str, modifiers: Sequence[str], kind: str, raws: list[np.ndarray]) -> np.ndarray:
    """The result of one of `OPS`."""
    if is_float(kind) and op in _FLOATING:
        return _floating(op, modifiers, kind, raws)
    if "relu" in modifiers and op in ("min", "max") and kind == "s32":
        return bits(np.maximum(_INTEGER[op](*(_whole(raw, kind) for raw in raws)), 0), kind)
    if is_float(kind) or {"cc", "sat", "relu"} & set(modifiers):
        raise Unsupported(f"this form of {op}")
    if op in ("mul", "mad"):
        return _multiply(modifiers, kind, raws)
    if op not in _INTEGER:
        return bits(_on_bits(op, modifiers, kind, raws), kind)
    result = bits(_INTEGER[op](*(_whole(raw, kind) for raw in raws)), kind)
    return result & U64(1) if kind == "pred" else result
