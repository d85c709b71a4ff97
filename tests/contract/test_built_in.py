"""What our own drivers promise beyond the contract."""

import pytest

from hal.conformance.cases import real_shapes
from hal.conformance.cases.graphs import DECODE, VERIFY
from hal.conformance.harness import CACHED, CATALOGUE, FAMILIES, LIMITS
from hal.conformance.harness.catalogue import MODEL_SIZED


@pytest.mark.parametrize("name", [*FAMILIES, "window", "attention-odd", "mamba2-odd"])
def test_no_plain_layer_needs_a_fallback(driver, dtype, name, left_to_torch, pytestconfig):
    layer = (CATALOGUE | MODEL_SIZED if pytestconfig.getoption("model_sized") else CATALOGUE)[name]
    runtime = driver.open({name: layer.spec}, LIMITS, dtype=dtype, num_pages=2, num_slots=2)
    assert ("fallback" in runtime.explain()) == (name in left_to_torch)


@pytest.mark.gpu
@pytest.mark.parametrize("name", real_shapes.REAL)
def test_no_real_layer_needs_a_fallback(driver, dtype, name):
    layers, sizes = {name: real_shapes.REAL[name].spec}, {"num_pages": 2, "num_slots": 2}
    runtime = driver.open(layers, real_shapes.LIMITS, dtype=dtype, context_chunk=1024, **sizes)
    assert "fallback" not in runtime.explain()


@pytest.mark.gpu
def test_an_accelerator_captures_decode_for_every_family(driver, dtype):
    layers = {name: CATALOGUE[name].spec for name in CACHED}
    runtime = driver.open(layers, LIMITS, dtype=dtype, num_pages=2, num_slots=2)
    assert runtime.can_capture(DECODE)
    assert runtime.can_capture(VERIFY)
