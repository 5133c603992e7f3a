"""Pickle a function of the user's for another process, which may have another JAX.

A pickle usually names a function's module, and the other process imports that again from disk. It
would then miss whatever has changed since the import, such as a constant that a test has patched.
So `by_value` copies the user's own functions, classes and constants as they are now. `by_name` is
for what does not survive that, such as a class that registers itself with JAX when it is imported.
"""

from __future__ import annotations

import contextlib
import functools
import io
import marshal
import pkgutil
import sys
import types
from collections.abc import Collection
from typing import Any

import cloudpickle
import jax

from pallas_lab.compilers.fingerprints import COURSE, JITTED
from pallas_lab.diagnosis.source import is_a_librarys
from pallas_scan.compat import jit_options

_CACHED: Any = type(functools.cache(abs))


def _name_in_jax(value: Any) -> str | None:
    """Where JAX keeps an object of its own: `jnp.abs`, a primitive, the mark for "no BlockSpec"."""
    own = getattr(value, "__module__", None)
    if not (isinstance(own, str) and own.startswith(("jax.", "jaxlib."))):
        return None
    for module in (own, *(name for name in list(sys.modules) if name.startswith("jax._src."))):
        for name, held in getattr(sys.modules.get(module), "__dict__", {}).items():
            if held is value:
                return f"{module}:{name}"
    return None


def _jitted(f: Any, options: dict[str, Any]) -> Any:
    return jax.jit(f, **options)


def _empty_module(name: str) -> types.ModuleType:
    return types.ModuleType(name)


class _Pickler(cloudpickle.Pickler):
    """Of each module in `copied`, it takes the `attributes`. It notes the names that code uses."""

    def __init__(self, file: Any, copied: Collection[str], attributes: Collection[str]) -> None:
        super().__init__(file)
        self._copied, self._attributes = copied, attributes
        self.names: set[str] = set()
        self.met_a_module = False

    def _note_names(self, code: types.CodeType) -> None:
        self.names.update(code.co_names)
        for constant in code.co_consts:
            if isinstance(constant, types.CodeType):
                self._note_names(constant)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.CodeType):  # cloudpickle would drop the name of its file.
            self._note_names(value)
            return marshal.loads, (marshal.dumps(value),)
        if isinstance(value, types.ModuleType) and value.__name__ in self._copied:
            self.met_a_module = True
            used = {name: held for name, held in vars(value).items() if name in self._attributes}
            return _empty_module, (value.__name__,), used
        if isinstance(value, jax.Ref):
            raise TypeError("it closes over a `jax.new_ref`, which must be an argument instead")
        if not isinstance(value, type) and (name := _name_in_jax(value)):
            return pkgutil.resolve_name, (name,)
        if isinstance(value, type | types.FunctionType):
            return super().reducer_override(value)
        if isinstance(value, JITTED):
            return _jitted, (value.__wrapped__, jit_options(value))
        if isinstance(value, _CACHED) and value.__module__ in self._copied:
            return functools.cache, (value.__wrapped__,)
        return NotImplemented


def _users_modules() -> dict[str, types.ModuleType]:
    modules = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if type(module) is types.ModuleType else None
        is_ours = name.partition(".")[0] in COURSE
        if isinstance(file, str) and not (is_ours or is_a_librarys(file) or "-packages" in file):
            modules[name] = module
    return {name: module for name, module in modules.items() if module.__name__ == name}


def by_name(job: Any) -> bytes:
    _Pickler(file := io.BytesIO(), (), ()).dump(job)
    return file.getvalue()


def by_value(job: Any) -> bytes:
    """A module travels with only the attributes that some code names, which may lead to more."""
    modules, attributes = _users_modules(), set[str]()
    with contextlib.ExitStack() as stack:
        for name in modules.keys() - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(modules[name])
            stack.callback(cloudpickle.unregister_pickle_by_value, modules[name])
        while True:
            pickler = _Pickler(file := io.BytesIO(), modules, attributes)
            pickler.dump(job)
            if pickler.names <= attributes or not pickler.met_a_module:
                return file.getvalue()
            attributes |= pickler.names
