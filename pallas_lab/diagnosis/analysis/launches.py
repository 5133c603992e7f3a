"""Find the kernels in a function, and the block that each program is handed.

This package is the one that knows how JAX represents a kernel.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.extend.core as jex
import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl

from pallas_lab.diagnosis.analysis import prefetch
from pallas_lab.diagnosis.analysis.tracing import route_of
from pallas_lab.launcher import analysing
from pallas_scan import jaxprs

MAX_PROGRAMS = 2**22
Wrapping = Literal["none", "fixed", "all"]
_ARRAYS = (jax.Array, np.ndarray, jax.ShapeDtypeStruct)


class CannotTell(Exception):
    """The answer depends on data, or on something that these tools do not model."""


@dataclasses.dataclass(frozen=True)
class Operand:
    """An input or output of a kernel."""

    name: str
    is_output: bool
    shape: tuple[int, ...]
    dtype: Any
    block: tuple[int, ...]  # With a 1 for each squeezed axis.
    squeezed: tuple[bool, ...]
    memory_space: str
    mapping: Any = None  # JAX's form of the BlockSpec. `plgpu.kernel` has none.
    tiled: bool = False  # Whether Mosaic GPU keeps it in tiles.
    stages: str = ""  # For a buffer of `emit_pipeline`, "input" or "output".
    in_place: bool = False  # Whether it is an input that was passed as a `jax.new_ref`.

    @property
    def is_a_result(self) -> bool:
        """Whether the caller will see what the kernel stores in it."""
        return self.is_output or self.in_place

    @property
    def ref_shape(self) -> tuple[int, ...]:
        return tuple(n for n, gone in zip(self.block, self.squeezed, strict=True) if not gone)

    @property
    def holds_numbers(self) -> bool:
        """False for a semaphore or a barrier."""
        return isinstance(self.dtype, np.dtype)

    @property
    def is_copied(self) -> bool:
        """Whether a TPU moves its blocks to and from local memory."""
        return self.mapping is not None and self.memory_space not in ("any", "hbm")

    @property
    def axes(self) -> list[int]:
        """The axes of the array that its Ref shows."""
        return [axis for axis, gone in enumerate(self.squeezed) if not gone]

    @property
    def is_whole(self) -> bool:
        return self.ref_shape == tuple(
            n for n, gone in zip(self.shape, self.squeezed, strict=True) if not gone
        )


@dataclasses.dataclass(frozen=True)
class Call:
    """One `pallas_call` or `plgpu.kernel`. Programs are numbered in row-major order."""

    equation: Any
    name: str
    body: Any
    grid: tuple[int, ...]
    axes: dict[Any, int]  # From a `program_id` axis or an axis name to an axis of `grid`.
    operands: tuple[Operand, ...]
    first_ref: int = 0  # The body's arguments before this one are prefetched scalars.
    tables: tuple[Any, ...] | None = None  # Their values, if those are known.
    discarded: tuple[int, ...] = ()  # The operands that are outputs which nothing uses.
    # To follow one run and no other: the values of its integer inputs, where those are known.
    integers: Mapping[int, np.ndarray] | None = None

    @property
    def has_blocks(self) -> bool:
        return self.equation.primitive.name == "pallas_call"

    @property
    def wraps(self) -> Wrapping:
        """Which negative indices count from the end. On a GPU it takes `lab.pallas_call`.

        That wraps a computed one too, but a verdict on a kernel takes such an index for a mistake.
        """
        if route_of(self.equation) in (None, "mosaic_tpu"):
            return "none"
        return "fixed" if self.integers is None else "all"

    @property
    def threads(self) -> int:
        """How many consecutive programs are warpgroups that share one block's memory."""
        return getattr(self.equation.params.get("meshes", [None])[0], "num_threads", None) or 1

    @functools.cached_property
    def primitives(self) -> set[str]:
        return {equation.primitive.name for equation in jaxprs.equations(self.body)}

    @property
    def threads_cooperate(self) -> bool:
        """Whether warpgroups may hand values to each other, at barriers."""
        return self.threads > 1 and any(name.startswith("barrier_") for name in self.primitives)

    @property
    def aliases(self) -> dict[int, int]:
        """For each output in `input_output_aliases`, the input whose memory it shares."""
        inputs = sum(not operand.is_output for operand in self.operands)
        pairs = dict(self.equation.params["input_output_aliases"]).items()
        return {inputs + output: given - self.first_ref for given, output in pairs}

    @property
    def is_for_a_tpu(self) -> bool:
        """Whether it has a TPU's parameters, scratch memory or prefetched scalars."""
        params = type(self.equation.params["compiler_params"]).__module__
        spaces = {ref.memory_space for ref in (*self.operands, *self.scratch)}
        mesh = type(self.equation.params.get("meshes", [None])[0]).__module__
        return bool(self.first_ref or "vmem" in spaces or ".mosaic." in params + mesh)

    @property
    def depends_on_values(self) -> bool:
        """Whether the values of the arguments, and not only their shapes, chose the blocks."""
        layout = self.equation.params.get("grid_mapping")
        indices = any(table.dtype.kind in "biu" for table in self.tables or ())
        return indices or bool(layout and layout.num_dynamic_grid_bounds)

    @property
    def parallel_axes(self) -> list[int]:
        """The grid axes that a TPU may split between cores, or run in any order."""
        given = getattr(self.equation.params["compiler_params"], "dimension_semantics", None) or ()
        ordered = {axis for key, axis in self.axes.items() if isinstance(key, int)}
        ordered -= {self.axes[i] for i, name in enumerate(given) if "parallel" in str(name).lower()}
        return [axis for axis in range(len(self.grid)) if axis not in ordered]

    @property
    def scratch(self) -> list[Operand]:
        """The buffers that the kernel asks for besides its operands."""
        first = self.first_ref + len(self.operands)
        names = dict(enumerate(_given_names(self.body)))
        return [
            whole(names.get(i) or "scratch", False, ref)
            for i, ref in enumerate(self.body.invars[first:], first)
        ]

    def native(self, compiler_params: Any) -> tuple[Callable[..., Any], list[Any]]:
        """The same launch without `interpret`, and the shapes of its arguments."""
        params = self.equation.params | {"interpret": False, "debug": False}
        params["compiler_params"] = compiler_params
        shapes = [jax.ShapeDtypeStruct(v.aval.shape, v.aval.dtype) for v in self.equation.invars]

        def launch(*args: Any) -> Any:
            pairs = zip(args, self.equation.invars, strict=True)
            given = [jax.new_ref(arg) if is_a_ref(variable) else arg for arg, variable in pairs]
            return self.equation.primitive.bind(*given, **params)

        return launch, shapes

    @functools.cached_property
    def programs(self) -> np.ndarray:
        """The grid coordinates of every program, one row each."""
        if not all(isinstance(n, int) for n in self.grid):
            raise CannotTell("the size of the grid is computed from values that are not given")
        if (count := math.prod(self.grid)) > MAX_PROGRAMS:
            raise CannotTell(f"the grid has {count:,} programs, and the limit is {MAX_PROGRAMS:,}")
        return np.indices(self.grid, np.int32).reshape(len(self.grid), count).T

    def label(self, program: int) -> str:
        coordinates = tuple(map(int, self.programs[program]))
        return str(coordinates[0] if len(coordinates) == 1 else coordinates)

    def _map(self, name: str, index_map: Any, ids: jax.Array) -> list[Any]:
        """Evaluate an index map for one program, looking up what it reads from the tables."""
        if not index_map.effects:
            unused = [None] * (len(index_map.in_avals) - len(self.grid))
            return jex.jaxpr_as_fun(index_map)(*ids, *unused)
        if self.tables is None:
            raise CannotTell(f"the index map of {name} reads data, whose values are not given")

        def apply(equation: Any, inputs: list[Any]) -> Sequence[Any]:
            if not equation.effects:
                return jaxprs.bind(equation, inputs)
            if equation.primitive.name == "get":
                value = prefetch.look_up(inputs[0], equation.params["tree"].unflatten(inputs[1:]))
                if value is not None:
                    return [value]
            raise CannotTell(f"the index map of {name} reads more than single numbers")

        return jaxprs.evaluate(*jaxprs.opened(index_map), (*ids, *self.tables), apply=apply)

    def starts(self, operand: Operand) -> np.ndarray:
        """Where each program's block starts in the array, in elements."""
        programs = self.programs
        starts = np.zeros((len(programs), len(operand.shape)), np.int64)
        if operand.mapping is None or not starts.size:
            return starts
        index_map = operand.mapping.index_map_jaxpr
        with jax.default_device(cpu()):
            evaluate = jax.vmap(lambda ids: self._map(operand.name, index_map, ids))
            indices = jax.jit(evaluate)(programs)
        for axis, (index, dim) in enumerate(
            zip(indices, operand.mapping.block_shape, strict=False)
        ):
            if isinstance(dim, pl.Element) and not any(dim.padding):
                starts[:, axis] = index
            elif isinstance(dim, pl.Blocked | pl.Squeezed):
                starts[:, axis] = np.asarray(index, np.int64) * operand.block[axis]
            else:
                raise CannotTell(f"{operand.name} has a block dimension {dim}")
        return starts + (starts < 0) * operand.shape if self.wraps == "all" else starts


def cpu() -> Any:
    """The analysis is a little integer arithmetic, best kept off the accelerator."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:
        return None


def is_a_ref(variable: Any) -> bool:
    return hasattr(variable.aval, "inner_aval")


def _given_names(body: Any) -> list[str]:
    """The kernel's own name for each Ref, or "" where it has none."""
    names = body.debug_info.arg_names or ()
    # A Ref that comes in a dict or a dataclass goes by its key or its field.
    names = [re.sub(r".*(?:\['(\w+)'\]|\.(\w+))$", r"\1\2", name) for name in names]
    return [name if name.isidentifier() else "" for name in names]


def _names(body: Any, inputs: int, outputs: int, skip: int = 0) -> list[str]:
    given = dict(enumerate(_given_names(body)[skip:]))
    plain = [f"input {i}" for i in range(inputs)]
    plain += [f"output {i}" if outputs > 1 else "output" for i in range(outputs)]
    return [given.get(i) or name for i, name in enumerate(plain)]


def _space(ref: Any) -> str:
    return str(getattr(ref.aval, "memory_space", None)).lower()


def whole(name: str, is_output: bool, ref: Any) -> Operand:
    """The operand for a Ref that no BlockSpec cuts."""
    shape = ref.aval.shape
    return Operand(
        name, is_output, shape, ref.aval.dtype, shape, (False,) * len(shape), _space(ref)
    )


def allocated(equation: Any) -> dict[Any, Operand]:
    """The buffers that a `run_scoped` makes, by the variables that stand for them."""
    body = equation.params["jaxpr"]
    variables = [*body.constvars, *body.invars][len(equation.invars) :]
    names = dict(enumerate(_given_names(body)[-len(variables) :]))
    layouts = dict(enumerate(equation.params.get("ref_transforms", ())))
    buffers = {}
    for i, variable in enumerate(variables):
        buffer, aval = whole(names.get(i) or "scratch", False, variable), variable.aval
        kinds = {type(transform).__name__: transform for transform in layouts.get(i, ())}
        if untiling := kinds.get("UntilingTransform"):  # JAX 0.10 gives the shape in tiles.
            aval = untiling.transform_type(aval)
        buffers[variable] = dataclasses.replace(
            buffer,
            shape=aval.shape,
            block=aval.shape,
            squeezed=(False,) * len(aval.shape),
            tiled=bool(untiling) or "TilingTransform" in kinds,
        )
    return buffers


def _pallas_call(equation: Any) -> Call:
    body, layout = equation.params["jaxpr"], equation.params["grid_mapping"]
    skip = layout.num_index_operands
    names = _names(body, layout.num_inputs, layout.num_outputs, skip)
    operands = tuple(
        Operand(
            names[i],
            i >= layout.num_inputs,
            mapping.array_aval.shape,
            mapping.array_aval.dtype,
            tuple(getattr(dim, "block_size", 1) for dim in mapping.block_shape),
            tuple(isinstance(dim, pl.Squeezed) for dim in mapping.block_shape),
            _space(body.invars[skip + i]),
            mapping,
        )
        for i, mapping in enumerate(layout.block_mappings)
    )
    visible = [axis for axis in range(len(layout.grid)) if axis not in layout.vmapped_dims]
    axes: dict[Any, int] = dict(enumerate(visible))
    axes.update({name: axis for axis, name in enumerate(layout.grid_names or ())})
    return Call(equation, body.debug_info.func_name, body, layout.grid, axes, operands, skip)


def _mesh_kernel(equation: Any) -> Call:
    if len(equation.params.get("jaxprs", ())) != 1:
        raise CannotTell(f"it is launched through {equation.primitive.name}")
    (body,), (mesh,) = equation.params["jaxprs"], equation.params["meshes"]
    inputs, outputs = len(equation.invars), len(equation.outvars)
    names = _names(body, inputs, outputs)
    in_place = [*map(is_a_ref, equation.invars), *[False] * outputs]
    operands = tuple(
        dataclasses.replace(whole(name, i >= inputs, body.invars[i]), in_place=in_place[i])
        for i, name in enumerate(names)
    )
    axes: dict[Any, int] = {name: axis for axis, name in enumerate(mesh.shape)}
    axes |= {i: axes[name] for i, name in enumerate(getattr(mesh, "grid_names", ()))}
    name = equation.params["name"] or body.debug_info.func_name
    return Call(equation, name, body, tuple(mesh.shape.values()), axes, operands)


def describe(equation: Any, inputs: Sequence[prefetch.Lazy], used: Sequence[bool]) -> Call:
    if equation.primitive.name != "pallas_call":
        return _mesh_kernel(equation)
    call, layout = _pallas_call(equation), equation.params["grid_mapping"]
    computed = layout.num_dynamic_grid_bounds
    sizes = iter(prefetch.values(inputs[:computed]) or ())
    grid = tuple(n if isinstance(n, int) else next(sizes, n) for n in call.grid)
    return dataclasses.replace(
        call,
        grid=tuple(int(n) if isinstance(n, np.ndarray) else n for n in grid),
        tables=prefetch.values(inputs[computed : computed + layout.num_index_operands]),
        discarded=tuple(i for i, u in enumerate(used, len(call.operands) - len(used)) if not u),
    )


def check_function(f: object) -> None:
    if not callable(f):
        raise TypeError(f"f must be a function that calls a kernel, got {type(f).__name__}.")


def traced_arrays(
    f: Callable[..., Any], args: Any
) -> tuple[Callable[[dict[int, Any]], Any], dict[int, Any]]:
    """`f` as a function of only the arrays among `args`, and those. The rest stay Python values."""
    leaves, tree = jax.tree.flatten(args)

    def call(traced: dict[int, Any]) -> Any:
        return f(*jax.tree.unflatten(tree, [traced.get(i, x) for i, x in enumerate(leaves)]))

    return call, {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, _ARRAYS)}


def trace(f: Callable[..., Any], *args: Any) -> tuple[Any, list[Any]]:
    """The jaxpr of `f(*args)`, and for each kernel in it the arguments of `describe`."""
    check_function(f)
    call, arrays = traced_arrays(f, args)
    with analysing(True):
        closed = jax.make_jaxpr(call)(arrays)
    given = [
        prefetch.unknown
        if isinstance(a, jax.ShapeDtypeStruct)
        else functools.partial(jnp.asarray, a)
        for a in arrays.values()
    ]
    return closed.jaxpr, prefetch.launches(closed.jaxpr, closed.consts, given)


def find_calls(f: Callable[..., Any], *args: Any) -> list[Call]:
    """Trace `f(*args)` without running it, and describe each kernel that it launches."""
    calls = [describe(*launch) for launch in trace(f, *args)[1]]
    if not calls:
        raise ValueError(
            f"{getattr(f, '__name__', 'f')} launches no Pallas kernel on these arguments."
        )
    return calls
