"""What each operation of a kernel does to its Refs, and to which part of them.

The inputs may stand for anything, so the footprint and the shadow both read operations here.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from pallas_lab.diagnosis.analysis.launches import CannotTell, Wrapping
from pallas_scan.indices import as_int32, from_the_start

COPIES = ("copy_gmem_to_smem", "copy_smem_to_gmem", "dma_start")
_NO_CONTENTS = ("dma_wait", "async_prefetch")  # They name a Ref, and leave it as it is.
_LAYOUTS = ("UntilingTransform", "UnswizzleRef", "MemorySpaceCastTransform")
_PIPELINE = re.compile(r"pallas.mosaic(_gpu)?.pipeline\.py$")
_IN_JAX = re.compile(r"jax._src.")

# What a copy finds past the edge of an array. Where it is not a fault, it writes nothing there.
Edge = Literal["fault", "zeros", "garbage"]


@dataclasses.dataclass(frozen=True)
class Touch:
    """One Ref, as one operation uses it."""

    ref: Any
    transforms: Sequence[Any] = ()
    reads: bool = False
    writes: bool = False  # With `reads`, it combines the old value and the new.
    atomic: bool = False
    stored: Any = None
    mask: Any = None  # For a copy, the one boolean that says whether it happens.
    other: Any = None
    edge: Edge = "fault"


def is_pipelined(equation: Any) -> bool:
    """Whether `emit_pipeline` made this copy. It leaves no sign but the traceback."""
    traceback = equation.source_info.traceback
    if equation.primitive.name not in COPIES or traceback is None:
        return False
    files = (frame.file_name for frame in traceback.frames)
    caller = next((f for f in files if _PIPELINE.search(f) or not _IN_JAX.search(f)), "")
    return bool(_PIPELINE.search(caller))


def _transforms(trees: Sequence[Any], leaves: Sequence[Any]) -> list[Any]:
    found, leaves = [], list(leaves)
    for tree in trees:
        count = tree.num_leaves if tree else 0
        found.append(tree.unflatten(leaves[:count]) if tree else ())
        del leaves[:count]
    return found


def _gpu_copy(params: Any, inputs: Sequence[Any]) -> list[Touch]:
    barriers = params.get("has_barrier", bool(params.get("barrier_transforms_treedef")))
    trees = [params[f"{end}_transforms_treedef"] for end in ("src", "dst")]
    source, target = _transforms(trees, inputs[2 + barriers :])
    mask = inputs[-1] if params.get("has_user_predicate") else None
    edges: dict[str, Edge] = {"ZEROS": "zeros", "UNDEFINED": "garbage"}
    edge = edges.get(getattr(params.get("oob_mode"), "name", "ZEROS"), "fault")
    if "oob_mode" in params:
        return [
            Touch(inputs[0], source, reads=True, mask=mask, edge=edge),
            Touch(inputs[1], target, writes=True, mask=mask),
        ]
    adds = params["reduction_op"] is not None
    return [
        Touch(inputs[0], source, reads=True, mask=mask),
        Touch(inputs[1], target, reads=adds, writes=True, atomic=adds, mask=mask, edge=edge),
    ]


def _tpu_copy(equation: Any, inputs: Sequence[Any]) -> list[Touch]:
    *ends, _, _, device = equation.params["tree"].unflatten(inputs)
    if device is not None:
        raise CannotTell("it is copied between devices")
    places: list[Any] = [(getattr(end, "ref", end), getattr(end, "transforms", ())) for end in ends]
    source, target = places
    if isinstance(source[0], tuple) or isinstance(target[0], tuple):
        raise CannotTell("a copy chooses between Refs")
    edge: Edge = "garbage" if is_pipelined(equation) else "fault"
    return [
        Touch(source[0], source[1], reads=True, edge=edge),
        Touch(target[0], target[1], reads=equation.params["add"], writes=True, edge=edge),
    ]


def touches(equation: Any, inputs: Sequence[Any]) -> list[Touch]:
    """For a copy, its source and its target. For `wgmma`, the accumulator and the factors."""
    name = equation.primitive.name.removesuffix("_p")  # As JAX 0.10 spells a few.
    params = equation.params
    if name in ("get", "load"):
        return [Touch(inputs[0], params["tree"].unflatten(inputs[1:]), reads=True)]
    if name in ("swap", "store", "addupdate"):
        place = inputs[0], params["tree"].unflatten(inputs[2:])
        return [Touch(*place, reads=name == "addupdate", writes=True, stored=inputs[1])]
    if name == "masked_load":
        ref, transforms, mask, other = params["args_tree"].unflatten(inputs)
        return [Touch(ref, transforms, reads=True, mask=mask, other=other)]
    if name in ("masked_swap", "atomic_rmw", "mgpu_atomic_store"):
        ref, transforms, stored, *masks = params["args_tree"].unflatten(inputs)
        mask = masks[0] if masks else None
        atomic = name != "masked_swap"
        return [
            Touch(ref, transforms, atomic, writes=True, atomic=atomic, stored=stored, mask=mask)
        ]
    if name == "dma_start":
        return _tpu_copy(equation, inputs)
    if name in COPIES:
        return _gpu_copy(params, inputs)
    if name == "wgmma_ref":
        trees = [params[f"{which}_transforms_tree"] for which in ("acc", "a", "b")]
        places = zip(inputs[:3], _transforms(trees, inputs[3:]), strict=True)
        return [Touch(*place, reads=True, writes=i == 0) for i, place in enumerate(places)]
    if name == "wgmma_accumulator_deref":
        return [Touch(inputs[0], reads=True)]
    if name == "wgmma_accumulator_store":
        return [Touch(inputs[0], writes=True, stored=inputs[1])]
    if name in _NO_CONTENTS:
        return []
    raise CannotTell(f"it is passed to {name}")


@dataclasses.dataclass(frozen=True)
class Window:
    """A part of a Ref. Every list but `axes` has one entry for each axis of the Ref."""

    start: list[Any]  # An array where the axis is gathered from.
    stride: list[int]
    size: list[Any]  # A copy's may be computed at run time.
    most: list[int]  # The largest that `size` can be.
    axes: list[int]  # Those that are left, in the order in which they are seen.
    leaves_its_view: Any  # Whether an index is outside the `ref.at[...]` that it was applied to.

    @property
    def is_box(self) -> bool:
        return all(s == 1 for s in self.stride) and not any(jnp.ndim(s) for s in self.start)

    @property
    def is_transposed(self) -> bool:
        return self.axes != sorted(self.axes)


def without_layouts(transforms: Sequence[Any]) -> list[Any]:
    """Tiles and swizzles move elements about in memory, and leave their indices alone."""
    return [t for t in transforms if type(t).__name__ not in _LAYOUTS]


def window(
    shape: Sequence[int],
    axes: Sequence[int],
    touch: Touch,
    value: Callable[[Any], Any],
    *,
    wraps: Wrapping = "none",
) -> Window:
    """Compose a touch's indexers, on a Ref that shows these axes of `shape`.

    `value` gives the number behind an index.
    """
    start: list[Any] = [0] * len(shape)
    stride, size, most, axes = [1] * len(shape), list(shape), list(shape), list(axes)
    is_a_view, leaves_its_view = False, jnp.array(False)
    for transform in without_layouts(touch.transforms):
        if hasattr(transform, "permutation"):
            axes = [axes[i] for i in transform.permutation]
            continue
        indices = getattr(transform, "indices", None)
        if indices is None or len(indices) != len(axes) or any(jnp.ndim(s) for s in start):
            raise CannotTell("it is reshaped, aliased or gathered from twice")
        for axis, index in zip(list(axes), indices, strict=True):
            is_slice = isinstance(index, pl.Slice)
            first = value(index.start if is_slice else index)
            is_computed = isinstance(first, jax.Array) or jnp.ndim(first)
            if wraps == "all" or (wraps == "fixed" and not is_computed):
                first = from_the_start(first, most[axis])
            elif is_computed:
                first = as_int32(first)
            count = value(index.size) if is_slice else 1
            if is_a_view:
                last = first + (count - 1) * (index.stride if is_slice else 1)
                leaves_its_view |= jnp.any((first < 0) | (last >= size[axis]))
            start[axis], size[axis] = start[axis] + stride[axis] * first, count
            if isinstance(size[axis], int):
                most[axis] = size[axis]
            if is_slice:
                stride[axis] *= index.stride
            else:
                axes.remove(axis)
        is_a_view = True
    return Window(start, stride, size, most, axes, leaves_its_view)
