"""One training step for any mesh, and a launcher that runs it in two processes on this machine."""

from __future__ import annotations

import json
import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from indrnn_kernels import indrnn
from pallas_lab.measure.reference import example, indrnn_reference
from pallas_scan.children import NO_ACCELERATOR, run_python

__all__ = ["in_two_processes", "make_mesh", "step", "train", "why_not_two_processes"]

SEQUENCES, WEIGHTS = jax.P("batch", None, "channels"), jax.P("channels")
TIME_LIMIT = 300


def step(whh: jax.Array, x: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """One step of gradient descent, on the mesh that is set."""
    layer = jax.shard_map(
        indrnn, in_specs=(SEQUENCES, WEIGHTS), out_specs=SEQUENCES, check_vma=False
    )
    loss, gradient = jax.value_and_grad(lambda whh: jnp.mean((layer(x, whh) - target) ** 2))(whh)
    return whh - 0.4 * len(whh) * gradient, loss


def train(mesh: jax.sharding.Mesh, updates: int = 40) -> list[float]:
    """Learn the weights of a teacher from its states, and return the losses."""
    x, teacher = example((8, 32, 256))
    target = indrnn_reference(x, teacher / 2).astype(np.float32)

    def place(array: np.ndarray, spec: Any) -> jax.Array:
        """Each process supplies only the shards of its own devices."""
        sharding = jax.NamedSharding(mesh, spec)
        return jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])

    whh, data = place(0 * teacher, WEIGHTS), (place(x, SEQUENCES), place(target, SEQUENCES))
    losses = []
    with jax.set_mesh(mesh):
        for _ in range(updates):
            whh, loss = jax.jit(step)(whh, *data)
            losses.append(float(loss))
    return losses


def make_mesh(devices: Any, shape: tuple[int, int]) -> jax.sharding.Mesh:
    return jax.sharding.Mesh(np.reshape(devices, shape), ("batch", "channels"))


def worker(address: str, rank: int) -> None:
    """All that one of the two processes does."""
    jax.distributed.initialize(
        address,  # Where process 0 listens.
        num_processes=2,
        process_id=rank,
        coordinator_bind_address=address,  # Listen there alone, and not on every interface.
        cluster_detection_method="deactivate",  # Do not go looking for a cloud cluster.
    )
    losses = train(make_mesh(jax.devices(), (2, 2)))
    print(
        json.dumps({"own": jax.local_device_count(), "all": jax.device_count(), "losses": losses})
    )
    jax.distributed.shutdown()


def why_not_two_processes() -> str | None:
    """The reason that `in_two_processes` cannot run here, if there is one."""
    if sys.platform not in ("linux", "darwin"):
        return "JAX can join CPU processes only on Linux and macOS"
    return None


def in_two_processes() -> list[dict[str, Any]]:
    """Run `train` in two processes of two CPU devices each, and return what each reports."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    proxies = [name for name in os.environ if name.lower().endswith("_proxy")]
    environment = {**dict.fromkeys(proxies), **NO_ACCELERATOR, "JAX_NUM_CPU_DEVICES": "2"}
    environment["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # With a warm one, the two can hang.

    def run(rank: int) -> dict[str, Any]:
        program = f"from {__name__} import worker; worker({address!r}, {rank})"
        printed = run_python("-c", program, environment=environment, timeout=TIME_LIMIT)
        return json.loads(printed[printed.index('{"own"') :].splitlines()[0])

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run, range(2)))
