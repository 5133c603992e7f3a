"""Marks that tests in several folders share."""

import pytest

from pallas_scan import compat

needs_new_jax = pytest.mark.skipif(
    compat.jax_is_before(0, 11), reason="before Hopper, Mosaic GPU needs JAX 0.11"
)
needs_mma = pytest.mark.skipif(
    compat.jax_is_before(0, 11), reason="JAX 0.10 has no layouts for mma"
)
A100 = pytest.param("A100", marks=needs_new_jax)
