"""The weight formats: ggml's blocks, and what the kernels need to know of each."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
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
    """One weight format. Its twin in GLSL is shaders/formats/<name>.glsl.

    Attributes:
        ggml_type: Gives the name, the size of a block and the decoder.
        code_bits: Bits per weight in the planes of codes.
        split: Takes blocks apart into planes.
        fine_bytes: Bytes per 64 weights in the plane of fine scales.
        coarse_bytes: Bytes per block in the plane of coarse scales.
        weights_per_scale: How many consecutive weights share a scale, 16 or 32. The int8 kernels sum that many.
        units: The byte offsets in a block of the f16 numbers that its weights are proportional to.
        half_peak: The f16 kernels scale a strip's largest weight to just below this; None leaves it as it is. It is
            low where they read codes as tiny f16 numbers, because the scale that makes up for that must fit f16 too.
        has_codebook: Its codes are indices into a codebook.
        can_encode: Whether `encode` works.
        encoder: From float32 [blocks, weights] to uint8 [blocks, bytes], where the gguf package has no encoder.
    """

    ggml_type: GGMLType
    code_bits: int
    split: Callable[[np.ndarray], planes.Planes]
    _: KW_ONLY
    fine_bytes: int = 0
    coarse_bytes: int = 0
    weights_per_scale: int = 32
    units: tuple[int, ...] = (0,)
    half_peak: float | None = 2.0**14
    has_codebook: bool = False
    can_encode: bool = True
    encoder: Callable[[np.ndarray], np.ndarray] | None = None

    @property
    def block(self) -> int:
        """The weights in a block."""
        return gguf.GGML_QUANT_SIZES[self.ggml_type][0]

    @property
    def block_bytes(self) -> int:
        return gguf.GGML_QUANT_SIZES[self.ggml_type][1]

    @property
    def codebook(self) -> np.ndarray:
        """float16 [entries, weights]. Empty for a format that has none."""
        if not self.has_codebook:
            return np.empty((0, 0), np.float16)
        return codebooks.codebook(self.ggml_type.name)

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
    """Q4_0 and Q5_0."""
    return Format(ggml_type, bits, partial(planes.split_with_scale, bits=bits), fine_bytes=4, half_peak=half_peak)


def _with_offset(ggml_type: GGMLType, bits: int) -> Format:
    """Q4_1 and Q5_1."""
    split = partial(planes.split_with_offset, bits=bits)
    return Format(ggml_type, bits, split, coarse_bytes=4, units=(0, 2), half_peak=2.0 ** (bits - 9))


def _k_with_minimum(ggml_type: GGMLType, bits: int) -> Format:
    """Q4_K and Q5_K."""
    return Format(
        ggml_type,
        bits,
        partial(planes.split_k, bits=bits),
        fine_bytes=4,
        coarse_bytes=4,
        units=(0, 2),
        half_peak=2.0 ** (bits - 9),
        encoder=partial(k_quants.encode_with_minimum, bits=bits),
    )


_k_with_runs_of_16 = partial(Format, fine_bytes=4, coarse_bytes=4, weights_per_scale=16)
_with_codebook = partial(Format, has_codebook=True, can_encode=False, half_peak=8.0)

_KERNEL_FORMATS = (
    Format(GGMLType.F32, 32, planes.split_f32, units=()),
    Format(GGMLType.F16, 16, planes.split_f16, units=(), half_peak=None),
    Format(GGMLType.BF16, 16, planes.split_bf16, units=()),
    Format(GGMLType.Q8_0, 8, planes.split_q8_0, fine_bytes=4, half_peak=2.0**-2),
    _k_with_runs_of_16(
        GGMLType.Q6_K, 6, planes.split_q6_k, units=(208,), half_peak=2.0**-4, encoder=k_quants.encode_q6_k
    ),
    _with_offset(GGMLType.Q5_1, 5),
    _k_with_minimum(GGMLType.Q5_K, 5),
    _with_scale(GGMLType.Q5_0, 5, half_peak=2.0**-5),
    _with_offset(GGMLType.Q4_1, 4),
    _k_with_minimum(GGMLType.Q4_K, 4),
    _with_scale(GGMLType.Q4_0, 4, half_peak=2.0**-6),
    Format(GGMLType.MXFP4, 4, planes.split_mxfp4, fine_bytes=2, units=(), half_peak=8.0),
    _k_with_runs_of_16(GGMLType.Q3_K, 3, planes.split_q3_k, units=(108,), half_peak=2.0**-7, can_encode=False),
    _k_with_runs_of_16(GGMLType.Q2_K, 2, planes.split_q2_k, units=(80, 82), half_peak=2.0**-7, can_encode=False),
    _with_codebook(GGMLType.IQ4_NL, 4, codebooks.split_iq4_nl, fine_bytes=4),
    _with_codebook(GGMLType.IQ4_XS, 4, codebooks.split_iq4_xs, fine_bytes=2, coarse_bytes=2),
    _with_codebook(GGMLType.IQ3_S, 3, codebooks.split_iq3_s, fine_bytes=4, coarse_bytes=2),
    _with_codebook(GGMLType.IQ3_XXS, 3, codebooks.split_iq3_xxs, fine_bytes=2, coarse_bytes=2),
    _with_codebook(GGMLType.IQ2_S, 2, codebooks.split_iq2_s, fine_bytes=4, coarse_bytes=2, weights_per_scale=16),
    _with_codebook(GGMLType.IQ2_XS, 2, codebooks.split_iq2_xs, fine_bytes=4, coarse_bytes=2, weights_per_scale=16),
    _with_codebook(GGMLType.IQ2_XXS, 2, codebooks.split_iq2_xxs, fine_bytes=2, coarse_bytes=2),
)


def _refuse_to_split(blocks: np.ndarray) -> planes.Planes:
    raise Unsupported("vklab's kernels do not read this format")


def _formats_without_kernels() -> dict[str, Format]:
    formats = {}
    for ggml_type, (block, _) in gguf.GGML_QUANT_SIZES.items():
        name = ggml_type.name.lower()
        is_for_weights = block > 1 and name not in ("q8_1", "q8_k")  # those two are for activations
        if is_for_weights and name not in FORMATS:
            formats[name] = Format(ggml_type, 0, _refuse_to_split, units=(), can_encode=False)
    return formats


FORMATS = {format.ggml_type.name.lower(): format for format in _KERNEL_FORMATS}  # those that vklab's kernels run
GGML_FORMATS = FORMATS | _formats_without_kernels()  # all that a spec or a GGUF file may name
