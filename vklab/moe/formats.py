"""The weight formats: ggml's blocks, and what the kernels need to know of each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import gguf
import numpy as np
from gguf import GGMLQuantizationType as GGMLType

from vklab.errors import Unsupported
from vklab.moe import codebooks, k_quants, planes

# MXFP4's scale is 2^(byte − 127). The kernels multiply it by 2^14, and that must still be a finite f32.
MAX_MXFP4_SCALE_BYTE = 240


@dataclass(frozen=True)
class Format:
    """One weight format. Its twin in GLSL is shaders/formats/<name>.glsl."""

    ggml_type: GGMLType
    code_bits: int  # per weight
    split: Callable[[np.ndarray], planes.Planes]
    fine_bytes: int = 0  # per 64 weights
    coarse_bytes: int = 0  # per block
    encoder: Callable[[np.ndarray], np.ndarray] | None = None  # where the gguf package has none
    half_peak: float | None = 2.0**14  # f16 kernels scale the largest weight to just below this; None leaves it
    units: tuple[int, ...] = (0,)  # where a block has the f16 numbers that its weights are proportional to
    can_encode: bool = True
    has_codebook: bool = False
    weights_per_scale: int = 32  # 16 or 32 consecutive weights share a scale

    @property
    def block(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.ggml_type][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.ggml_type][1]

    @property
    def codebook(self) -> np.ndarray:
        """float16 [entries, weights]. Empty for a format that has none."""
        return codebooks.codebook(self.ggml_type.name) if self.has_codebook else np.empty((0, 0), np.float16)

    @property
    def defines(self) -> dict[str, int]:
        """The preprocessor definitions that tell shaders/include/weights.glsl about this format."""
        return {
            "CODE_BITS": self.code_bits,
            "FINE_BYTES": self.fine_bytes,
            "COARSE_BYTES": self.coarse_bytes,
            "BLOCK_WEIGHTS": self.block,
            "CODEBOOK_ENTRIES": self.codebook.shape[0],
            "ENTRY_WEIGHTS": self.codebook.shape[1],
        }

    def bytes_for(self, weights: int) -> int:
        return weights // self.block * self.block_bytes

    def encode(self, rows: np.ndarray) -> np.ndarray:
        """float32 [rows, cols] → uint8 [rows, bytes]. Only for a format that `can_encode`."""
        if self.encoder:
            return self.encoder(rows.reshape(-1, self.block)).reshape(len(rows), -1)
        return gguf.quants.quantize(rows, self.ggml_type).view(np.uint8)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        """uint8 [rows, bytes] → float32 [rows, cols], by the gguf package: the kernels are checked against this."""
        try:
            return gguf.quants.dequantize(rows, self.ggml_type)
        except NotImplementedError:
            raise Unsupported(
                f"The gguf package cannot decode {self.ggml_type.name}, so no result can be checked"
            ) from None


def _with_scale(ggml_type: GGMLType, bits: int, half_peak: float) -> Format:
    return Format(ggml_type, bits, partial(planes.split_with_scale, bits=bits), 4, half_peak=half_peak)


def _with_offset(ggml_type: GGMLType, bits: int) -> Format:
    split = partial(planes.split_with_offset, bits=bits)
    return Format(ggml_type, bits, split, coarse_bytes=4, half_peak=2.0 ** (bits - 9), units=(0, 2))


def _k_with_minimum(ggml_type: GGMLType, bits: int) -> Format:
    encoder = partial(k_quants.encode_with_minimum, bits=bits)
    return Format(ggml_type, bits, partial(planes.split_k, bits=bits), 4, 4, encoder, 2.0 ** (bits - 9), units=(0, 2))


def _no_kernels(blocks: np.ndarray) -> planes.Planes:
    raise Unsupported("vklab's kernels do not read this format")


_with_codebook = partial(Format, can_encode=False, has_codebook=True, half_peak=8.0)

# Where the kernels read codes as tiny f16 numbers, the scale that makes up for it must fit f16: hence a low half_peak.
FORMATS = {
    format.ggml_type.name.lower(): format
    for format in (
        Format(GGMLType.F32, 32, planes.split_f32, units=()),
        Format(GGMLType.F16, 16, planes.split_f16, half_peak=None, units=()),
        Format(GGMLType.BF16, 16, planes.split_bf16, units=()),
        Format(GGMLType.Q8_0, 8, planes.split_q8_0, 4, half_peak=2.0**-2),
        Format(
            GGMLType.Q6_K,
            6,
            planes.split_q6_k,
            4,
            4,
            k_quants.encode_q6_k,
            half_peak=2.0**-4,
            units=(208,),
            weights_per_scale=16,
        ),
        _with_offset(GGMLType.Q5_1, 5),
        _k_with_minimum(GGMLType.Q5_K, 5),
        _with_scale(GGMLType.Q5_0, 5, half_peak=2.0**-5),
        _with_offset(GGMLType.Q4_1, 4),
        _k_with_minimum(GGMLType.Q4_K, 4),
        _with_scale(GGMLType.Q4_0, 4, half_peak=2.0**-6),
        Format(GGMLType.MXFP4, 4, planes.split_mxfp4, 2, half_peak=8.0, units=()),
        Format(
            GGMLType.Q3_K,
            3,
            planes.split_q3_k,
            4,
            4,
            half_peak=2.0**-7,
            units=(108,),
            can_encode=False,
            weights_per_scale=16,
        ),
        Format(
            GGMLType.Q2_K,
            2,
            planes.split_q2_k,
            4,
            4,
            half_peak=2.0**-7,
            units=(80, 82),
            can_encode=False,
            weights_per_scale=16,
        ),
        _with_codebook(GGMLType.IQ4_NL, 4, codebooks.split_iq4_nl, 4),
        _with_codebook(GGMLType.IQ4_XS, 4, codebooks.split_iq4_xs, 2, 2),
        _with_codebook(GGMLType.IQ3_S, 3, codebooks.split_iq3_s, 4, 2),
        _with_codebook(GGMLType.IQ3_XXS, 3, codebooks.split_iq3_xxs, 2, 2),
        _with_codebook(GGMLType.IQ2_S, 2, codebooks.split_iq2_s, 4, 2, weights_per_scale=16),
        _with_codebook(GGMLType.IQ2_XS, 2, codebooks.split_iq2_xs, 4, 2, weights_per_scale=16),
        _with_codebook(GGMLType.IQ2_XXS, 2, codebooks.split_iq2_xxs, 2, 2),
    )
}

# With those that only the ggml engine runs. Q8_1 and Q8_K are for activations.
GGML_FORMATS = FORMATS | {
    type.name.lower(): Format(type, 0, _no_kernels, units=(), can_encode=False)
    for type, (block, _) in gguf.GGML_QUANT_SIZES.items()
    if block > 1 and type.name.lower() not in (*FORMATS, "q8_1", "q8_k")
}
