"""Weight formats: ggml's blocks, and how each comes apart into the planes that the kernels read."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GGMLType

from vklab.moe import k_quants


class Planes(NamedTuple):
    """Blocks taken apart, without loss. Each field has one row per block."""

    codes: np.ndarray  # an unsigned integer per weight
    peaks: np.ndarray  # a bound on the magnitude of the block's weights
    fine: np.ndarray | None = None  # bytes of scale for runs of 16 or 32 weights
    coarse: np.ndarray | None = None  # four bytes of scale for 256 weights


@dataclass(frozen=True)
class Format:
    """One weight format. Its twin in GLSL is shaders/formats/<name>.glsl."""

    ggml_type: GGMLType
    code_bits: int
    split: Callable[[np.ndarray], Planes]
    fine_bytes: int = 0  # per 64 weights
    coarse_bytes: int = 0  # per 256 weights
    encoder: Callable[[np.ndarray], np.ndarray] | None = None  # where the gguf package has none
    half_peak: float | None = 2.0**14  # f16 kernels scale the largest weight to just below this; None leaves it

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.ggml_type][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.ggml_type][1]

    @property
    def defines(self) -> dict[str, int]:
        """The preprocessor definitions that tell shaders/include/weights.glsl about this format."""
        return {"CODE_BITS": self.code_bits, "FINE_BYTES": self.fine_bytes, "COARSE_BYTES": self.coarse_bytes}

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, cols] → uint8 [rows, bytes]."""
        if self.encoder:
            return self.encoder(rows.reshape(-1, self.block)).reshape(len(rows), -1)
        return gguf.quants.quantize(rows, self.ggml_type).view(np.uint8)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, bytes] → float32 [rows, cols], by the gguf package: the kernels are checked against this."""
        return gguf.quants.dequantize(rows, self.ggml_type)


def _magnitude(blocks: np.ndarray, offset: int) -> np.ndarray:
    """The absolute value of the f16 at `offset` in each block."""
    return np.abs(blocks[:, offset : offset + 2].view(np.float16).astype(np.float32))


def _unpack(data: np.ndarray, bits: int, run: int) -> np.ndarray:
    """ggml's packing: each `run` bytes hold `run` weights in their lowest `bits`, the next `run` above, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & (1 << bits) - 1).reshape(len(data), -1)


def _split_f32(blocks: np.ndarray) -> Planes:
    return Planes(blocks.view(np.uint32), np.abs(blocks.view(np.float32)))


def _split_f16(blocks: np.ndarray) -> Planes:
    return Planes(blocks.view(np.uint16), (blocks.view(np.uint16) & 0x7FFF).view(np.float16))


def _split_bf16(blocks: np.ndarray) -> Planes:
    codes = blocks.view(np.uint16)
    return Planes(codes, ((codes & 0x7FFF).astype(np.uint32) << 16).view(np.float32))


def _split_q8_0(blocks: np.ndarray) -> Planes:
    return Planes(blocks[:, 2:] ^ 0x80, 128 * _magnitude(blocks, 0), blocks[:, :2])


def _split_q4_0(blocks: np.ndarray) -> Planes:
    return Planes(_unpack(blocks[:, 2:], 4, 16), 8 * _magnitude(blocks, 0), blocks[:, :2])


def _split_q5_0(blocks: np.ndarray) -> Planes:
    codes = _unpack(blocks[:, 6:], 4, 16) | _unpack(blocks[:, 2:6], 1, 1) << 4
    return Planes(codes, 16 * _magnitude(blocks, 0), blocks[:, :2])


def _split_mxfp4(blocks: np.ndarray) -> Planes:
    return Planes(_unpack(blocks[:, 1:], 4, 16), np.ldexp(6.0, blocks[:, :1].astype(np.int32) - 127), blocks[:, :1])


def _split_k(blocks: np.ndarray, bits: int) -> Planes:
    """Q4_K and Q5_K: f16 units for scale and minimum, eight 6-bit multiples of each, then the codes."""
    codes = _unpack(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= _unpack(blocks[:, 16:48], 1, 32) << 4
    peaks = 63 * ((1 << bits) * _magnitude(blocks, 0) + _magnitude(blocks, 2))
    return Planes(codes, peaks, k_quants.unpack_multiples(blocks[:, 4:16]), blocks[:, :4])


def _split_q6_k(blocks: np.ndarray) -> Planes:
    codes = _unpack(blocks[:, :128], 4, 64) | _unpack(blocks[:, 128:192], 2, 32) << 4
    return Planes(codes, 128 * 32 * _magnitude(blocks, 208), blocks[:, 192:208], np.tile(blocks[:, 208:], 2))


# Where the kernels read codes as tiny f16 numbers, the scale that makes up for it must fit f16: hence a low half_peak.
FORMATS = {
    "f32": Format(GGMLType.F32, 32, _split_f32),
    "f16": Format(GGMLType.F16, 16, _split_f16, half_peak=None),
    "bf16": Format(GGMLType.BF16, 16, _split_bf16),
    "q8_0": Format(GGMLType.Q8_0, 8, _split_q8_0, 4, half_peak=2.0**-2),
    "q6_k": Format(GGMLType.Q6_K, 6, _split_q6_k, 4, 4, k_quants.encode_q6_k, half_peak=2.0**-4),
    "q5_k": Format(GGMLType.Q5_K, 5, partial(_split_k, bits=5), 4, 4, partial(k_quants.encode_with_minimum, bits=5)),
    "q5_0": Format(GGMLType.Q5_0, 5, _split_q5_0, 4, half_peak=2.0**-5),
    "q4_k": Format(GGMLType.Q4_K, 4, partial(_split_k, bits=4), 4, 4, partial(k_quants.encode_with_minimum, bits=4)),
    "q4_0": Format(GGMLType.Q4_0, 4, _split_q4_0, 4, half_peak=2.0**-6),
    "mxfp4": Format(GGMLType.MXFP4, 4, _split_mxfp4, 2, half_peak=8.0),
}
