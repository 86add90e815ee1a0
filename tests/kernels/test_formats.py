"""Every weight format in every kernel, against the gguf package's decoder."""

import gguf
import numpy as np
import pytest

import vklab
from vklab.kernels.layout import device_bytes, repack
from vklab.kernels.names import VARIANTS
from vklab.moe import quantized
from vklab.moe.accuracy import judge
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import arbitrary_blocks

KERNELS = [name for name, each in VARIANTS.items() if each.layout == "planes" and each.gather in ("", "sorted")]
QUICK_FORMATS = ["f32", "f16", "bf16", "q8_0", "q6_k", "q4_k", "mxfp4", "q3_k", "iq3_s"]


def arbitrary_weights(name, shape, spread=0.1):
    """Every code and every small scale, not only those that an encoder makes."""
    rng, format = np.random.default_rng(0), FORMATS[name]
    if format.block == 1:
        return vklab.quantize(rng.normal(0, spread, shape), name)
    count = np.prod(shape) // format.block
    if name == "mxfp4":
        blocks = rng.integers(256, size=(count, format.block_bytes), dtype=np.uint8)
        blocks[:, 0] = rng.integers(120, 128, count)
    else:
        blocks = rng.permutation(arbitrary_blocks(rng, format, spread * rng.uniform(0.2, 2, (count, 1))))[:count]
    return vklab.Quantized.from_ggml(blocks, name, shape)


def check_decoding(device, w, variant, columns):
    """Multiplying by the identity gives back each weight."""
    if variant not in vklab.variants("mul_mat_id", device=device, int8=True):
        pytest.skip(f"{device.name} cannot run {variant}")
    spans = [k for _, _, k in device.capabilities.byte_matrix_shapes]
    if variant == "coopmat_int8" and min(spans) > FORMATS[w.format].weights_per_scale:
        pytest.skip(f"this device's matrices span more than one scale of {w.format}")
    y = vklab.mul_mat_id(w, np.eye(w.shape[2])[columns], np.ones((len(columns), 1), int), variant, device=device)
    expected = gguf.quants.dequantize(w.raw, FORMATS[w.format].ggml_type)[1].T[columns]
    assert not judge(y[:, 0], expected, 2e-3 if VARIANTS[variant].operands == "f16" else 1e-6).fault


def cases():
    """Every format is quick to check in one kernel. The tiles take seconds to compile, so most of them are slow."""
    for format in FORMATS:
        for variant in KERNELS:
            if "int8" in variant and FORMATS[format].block == 1:
                continue
            quick = variant == "matvec" or (format in QUICK_FORMATS and variant in ("tiled_sorted", "coopmat"))
            yield pytest.param(format, variant, marks=[] if quick else pytest.mark.slow)


@pytest.mark.parametrize(("format", "variant"), list(cases()))
def test_the_kernels_decode_as_gguf_does(device, format, variant):
    columns = np.arange(0, 512, 1 if variant == "matvec" else 73)
    check_decoding(device, arbitrary_weights(format, (2, 20, 512)), variant, columns)


@pytest.mark.parametrize("format", ["q4_1", "q5_1", "iq4_nl"])
def test_a_row_that_ends_in_half_a_step(device, format):
    check_decoding(device, arbitrary_weights(format, (2, 20, 96)), "matvec", np.arange(96))


@pytest.mark.slow
@pytest.mark.parametrize("format", ["q5_k", "q4_1", "q3_k", "q2_k", "iq4_xs", "iq3_s", "iq2_xxs"])
@pytest.mark.parametrize("spread", [1e-4, 1e4])
@pytest.mark.parametrize("variant", ["coopmat", "tiled_f16"])
def test_weights_far_from_one_survive_f16_operands(device, format, spread, variant):
    check_decoding(device, arbitrary_weights(format, (2, 20, 512), spread), variant, np.arange(0, 512, 73))


@pytest.mark.parametrize("format", [name for name, format in FORMATS.items() if format.block > 1])
def test_peaks_bound_the_weights(format):
    w = arbitrary_weights(format, (1, 64, 256))
    peaks = FORMATS[format].split(w.raw.reshape(-1, FORMATS[format].block_bytes)).peaks
    assert (np.abs(w.dequantize()).reshape(len(peaks), -1) <= peaks).all()


@pytest.mark.parametrize("format", FORMATS)
def test_weights_take_little_more_room_than_in_their_file(format):
    w = arbitrary_weights(format, (2, 64, 256))
    assert repack(w).nbytes == device_bytes(format, *w.shape)
    for cols in (256, 512, 768, 2048):
        assert 1 <= device_bytes(format, 16, 256, cols) / FORMATS[format].bytes_for(16 * 256 * cols) <= 1.15


@pytest.mark.parametrize("format", FORMATS)
def test_pooled_weights_repack_and_decode_as_their_bytes_do(format, monkeypatch):
    monkeypatch.setattr(quantized, "_MIN_POOLED_WEIGHTS", 0)
    pooled = quantized.random_pooled(np.random.default_rng(0), (3, 128, 256), format, 0.1)
    plain = quantized.Quantized(pooled.raw, format, pooled.shape)
    assert isinstance(pooled, quantized.Pooled) and len(np.unique(pooled.picks, axis=0)) == 3
    assert np.array_equal(repack(pooled), repack(plain)) and np.array_equal(pooled.dequantize(), plain.dequantize())
    x = np.random.default_rng(1).standard_normal((5, 256))
    assert np.allclose(*(quantized.multiply_expert(each, 2, x) for each in (pooled, plain)), rtol=0, atol=1e-12)
