"""`quantize` with llama.cpp's own encoder."""

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab.moe.formats import FORMATS

WEIGHTS = np.random.default_rng(0).standard_normal((2, 7, 256), np.float32)
SLOW_TO_START = ("iq2_s", "iq2_xs", "iq2_xxs")  # ggml first builds a table of neighbours for each


def error(format, encoder):
    return relative_error(vklab.quantize(WEIGHTS, format, encoder=encoder).dequantize(), WEIGHTS)


@pytest.mark.parametrize(
    "format", [pytest.param(name, marks=pytest.mark.slow) if name in SLOW_TO_START else name for name in FORMATS]
)
def test_every_format_loses_about_what_its_bits_allow(format):
    encoding = FORMATS[format]
    bits = 8 * encoding.block_bytes / encoding.block
    least_possible = 2**-bits  # for normal weights, by the rate-distortion bound
    allowed = {"f32": 0, "f16": 2**-11, "bf16": 2**-8}.get(format, 2.5 * least_possible)
    assert error(format, vklab.Ggml()) <= allowed


@pytest.mark.parametrize("format", ["q8_0", "q4_0", "q5_1", "bf16"])
def test_simple_formats_get_the_same_bytes_as_from_vklab(format):
    theirs = vklab.quantize(WEIGHTS, format, encoder=vklab.Ggml())
    np.testing.assert_array_equal(theirs.raw, vklab.quantize(WEIGHTS, format).raw)


@pytest.mark.parametrize("format", ["q4_k", "q5_k", "q6_k"])
def test_the_k_formats_lose_less(format):
    assert error(format, vklab.Ggml()) < error(format, None)


@pytest.mark.parametrize("format", [name for name in FORMATS if FORMATS[name].units and name not in SLOW_TO_START])
@pytest.mark.parametrize("largest", [np.nan, 2.68e8, 1e30, 1e300])
def test_values_that_no_block_can_hold_are_refused(format, largest):
    weights = np.linspace(0.5, 1, 256).reshape(1, 1, -1) * [[[largest], [-largest]]]
    try:
        result = vklab.quantize(weights, format, encoder=vklab.Ggml())
    except ValueError as refusal:
        assert "NaN" in str(refusal) if np.isnan(largest) else f"too large for {format}" in str(refusal)
    else:  # the widest codes just reach the smallest of these
        assert relative_error(result.dequantize(), weights) < 0.1


@pytest.mark.parametrize("encoder", ["ggml", vklab.Ggml, True])
def test_anything_else_is_no_encoder(encoder):
    with pytest.raises(TypeError, match="encoder must be"):
        vklab.quantize(WEIGHTS, "q3_k", encoder=encoder)


def test_a_broken_build_is_named(tmp_path):
    for name in ("libggml-base.so", "libggml-vulkan.so"):
        (tmp_path / name).write_text("not a library")
    with pytest.raises(vklab.Unsupported, match=f"{tmp_path.name} cannot be used"):
        vklab.quantize(WEIGHTS, "q3_k", encoder=vklab.Ggml(tmp_path))
