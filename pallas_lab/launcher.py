"""`pallas_call`, through this device's own compiler."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl

from pallas_scan import routes
from pallas_scan.backends import compiler_for
from pallas_scan.hardware import device_for, where_it_runs
from pallas_scan.plan import Refused

__all__ = ["pallas_call"]

ROUTE = "pallas_lab_route"  # A key in the metadata of a `pallas_call`.
NOT_CHOSEN = "not chosen"  # Its value inside a `shard_map` over CPUs, which hides the target.
analysing = jax.make_user_context(False)  # True while a function is traced only to be looked at.


def pallas_call(
    kernel: Callable[..., None], out_shape: Any, *, interpret: Any = False, **options: Any
) -> Callable[..., Any]:
    """`pl.pallas_call`, compiled for the device at hand, or interpreted where it cannot be.

    An NVIDIA GPU gets Mosaic GPU, and what that refuses is interpreted, with one sentence that
    says why. A TPU gets Mosaic TPU.
    """

    def launch(*args: Any) -> Any:  # A thin closure, so that `emulate` can pickle it.
        return _launch(kernel, out_shape, interpret, options, *args)

    return launch


def _without_an_empty_mesh(like: Any) -> Any:
    """What `jax.typeof` gives would clash with the mesh by which a target is named."""
    if isinstance(like, jax.core.ShapedArray) and like.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(like.shape, like.dtype)
    return like


def _launch(
    kernel: Callable[..., None], out_shape: Any, interpret: Any, options: dict[str, Any], *args: Any
) -> Any:
    out_shape = jax.tree.map(_without_an_empty_mesh, out_shape)
    interpreted = functools.partial(_interpreted, kernel, out_shape, interpret, options)
    device = device_for(*args)
    if device.kind == "cpu" and analysing.value and jax.sharding.get_abstract_mesh().manual_axes:
        return interpreted(route=NOT_CHOSEN)(*args)
    if device.kind == "cpu" or (interpret and not analysing.value):
        return interpreted()(*args)
    try:
        # For Mosaic GPU, this turns the grid and the BlockSpecs into plgpu.kernel and .at[].
        native = routes.natively(device, kernel, out_shape, args, **options)
    except Refused as reason:
        if not analysing.value:
            print(f"Interpreted on {device.name}: {reason}.")
        return interpreted(route=f"refused: {reason}")(*args)
    return where_it_runs(*args, native=native, on_cpu=interpreted(route=compiler_for(device).name))


def _interpreted(
    kernel: Callable[..., None],
    out_shape: Any,
    interpret: Any,
    options: dict[str, Any],
    route: str | None = None,
) -> Callable[..., Any]:
    """The call as it was written. `route` tells the instruments what became of it."""
    if route:
        interpret = True
        options = options | {"metadata": {**(options.get("metadata") or {}), ROUTE: route}}
    call = pl.pallas_call(kernel, out_shape, interpret=interpret or True, **options)
    if isinstance(interpret, bool | None):
        return call

    def on_the_cpu(*args: Any) -> Any:  # JAX tests its TPU interpreter nowhere else.
        with jax.default_device("cpu"):
            return call(*args)

    return on_the_cpu
