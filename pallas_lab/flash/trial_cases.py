"""The small case that `pallas_scan/trial.py` runs on a card, for each kind of tensor core."""

from __future__ import annotations

import functools
from typing import Any

import jax
import numpy as np

from pallas_lab.flash import attention
from pallas_scan import trial


def _both_passes(implementation: Any, q: Any, k: Any, v: Any, g: Any) -> Any:
    attend = functools.partial(attention, is_causal=True, key_value_seq_lengths=[150, 97])
    out, pull_back = jax.vjp(functools.partial(attend, implementation=implementation), q, k, v)
    return out, pull_back(g)


def _try(implementation: str) -> None:
    """All three kernels, over more blocks than a ring has slots, with a ragged last one."""
    rng = np.random.default_rng(0)
    arrays = [rng.standard_normal((2, 150, heads, 64)).astype("float16") for heads in (2, 1, 1, 2)]
    ours, plain = (
        jax.jit(functools.partial(_both_passes, name))(*arrays) for name in (implementation, "xla")
    )
    trial.compare(ours, plain, 2**-7)  # Sixteen roundings, since XLA may multiply in TF32.


def mma_attention_kernels() -> None:
    _try("mma")


def wgmma_attention_kernels() -> None:
    _try("wgmma")
