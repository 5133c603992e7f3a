"""The small case that `pallas_scan/trial.py` runs on a card, for each kind of tensor core."""

from __future__ import annotations

import functools
from typing import Literal

import jax
import numpy as np
from jax import Array

from pallas_lab.flash import attention
from pallas_scan import trial


def _train_and_decode(
    implementation: Literal["mma", "wgmma", "xla"], q: Array, k: Array, v: Array, g: Array
) -> tuple[Array, tuple[Array, ...], Array]:
    attend = functools.partial(attention, is_causal=True, implementation=implementation)
    padded = functools.partial(attend, key_value_seq_lengths=[150, 97])
    out, pull_back = jax.vjp(padded, q, k[:, :150], v[:, :150])
    return out, pull_back(g), attend(q[:, :2], k, v, query_offset=[500, 7])


def _try(implementation: Literal["mma", "wgmma"]) -> None:
    """Every kernel, over more blocks than a ring has slots, with a ragged last one."""
    rng = np.random.default_rng(0)
    q, g = rng.standard_normal((2, 2, 150, 2, 64)).astype("float16")
    k, v = rng.standard_normal((2, 2, 512, 1, 64)).astype("float16")
    ours, plain = (
        jax.jit(functools.partial(_train_and_decode, name))(q, k, v, g)
        for name in (implementation, "xla")
    )
    trial.compare(ours, plain, 2**-7)  # Sixteen roundings, since XLA may multiply in TF32.


def mma_attention_kernels() -> None:
    _try("mma")


def wgmma_attention_kernels() -> None:
    _try("wgmma")
