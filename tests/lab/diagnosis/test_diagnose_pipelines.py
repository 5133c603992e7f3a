"""`emit_pipeline` on both Mosaic back ends, and the limits of particular devices.

The compile check holds the refusals in these galleries against the real compilers.
"""

import pytest

from pallas_lab import diagnose
from pallas_scan.compat import jax_is_before
from tests.lab.diagnosis.gallery import TPU_LIMITS
from tests.lab.diagnosis.gallery_pipelines import PIPELINES

QUICK = (
    "tpu padding summed", "tpu accumulate", "tpu revisit", "tpu half by hand",
    "gpu offsets", "gpu ragged", "gpu accumulate", "gpu product overtaken",
)  # fmt: skip
REFUSALS = {"illegal_block", "too_large", "unsupported"}


def kinds(f, args, target):
    return {finding.kind for finding in diagnose(f, *args, target=target)}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in QUICK else pytest.mark.full) for n in PIPELINES]
)
def test_pipelines(name):
    f, args, target, expected = PIPELINES[name]
    assert kinds(f, args, target) == set(expected.split())


@pytest.mark.parametrize("name", TPU_LIMITS)
def test_limits_of_a_tpu(name):
    f, args, expected = TPU_LIMITS[name]
    assert kinds(f, args, "tpu") & REFUSALS == set(expected.split())


@pytest.mark.skipif(jax_is_before(0, 12), reason="Its pipelines need Hopper.")
@pytest.mark.parametrize(
    ("name", "card", "words"),
    [
        ("copy tiles by pipeline", "A100", "silently fetches the wrong elements"),
        ("copy rows", "T4", "needs an Ampere or newer"),
        ("copy rows", "H100", "pass a `plgpu.Barrier`"),
        ("bulk store", "L4", "needs a Hopper or newer"),
        ("wgmma", "A100", "needs a Hopper GPU"),
        ("80 KiB shared", "T4", "80 KiB of shared memory"),
    ],
)
def test_limits_of_a_card(name, card, words):
    from tests.lab.diagnosis.gallery_mosaic import MOSAIC_GALLERY

    f, args, _ = MOSAIC_GALLERY[name]
    assert words in " ".join(finding.message for finding in diagnose(f, *args, target=card))


@pytest.mark.skipif(jax_is_before(0, 11), reason="the gallery needs JAX 0.11")
@pytest.mark.parametrize(
    ("card", "rows", "fenced", "kinds"),
    [
        ("H100", 24, False, ["race"]),
        ("H100", 24, True, []),
        ("H100", 16, False, []),  # Two steps and two slots, so nothing is refilled.
        ("A100", 24, False, []),
    ],
)
def test_the_tma_may_refill_a_loaded_tile_only_after_a_fence(card, rows, fenced, kinds):
    from tests.lab.diagnosis.gallery_mosaic import pipelined

    f, args = pipelined((8, 256), shape=(rows, 256), fenced=fenced)
    assert [finding.kind for finding in diagnose(f, *args, target=card)] == kinds
