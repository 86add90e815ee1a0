"""vklab's kernels as an experts implementation of transformers. torch is loaded only by the call."""

from vklab.arguments import check_choice
from vklab.errors import Unsupported
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.names import find
from vklab.kernels.variant import ProductVariant
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Encoder, check_encoder


def experts_implementation(
    *,
    weights: str | None = None,
    encoder: Encoder | None = None,
    variant: str | ProductVariant | None = None,
    device: DeviceChoice = None,
) -> str:
    """Register vklab's kernels with transformers, and return the name for `model.set_experts_implementation`.

    The model keeps its router and its shared experts. docs/transformers.md has the limits.

    Args:
        weights: A format to quantize the experts to, such as "q4_0". By default they stay f32, f16 or bf16.
        encoder: A `Ggml`, to quantize with llama.cpp's encoder, as in `quantize`.
        variant: A name from `variants("mul_mat_id")`, or a `Variant`. By default the plan chooses.
        device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
    """
    if weights is not None:
        check_choice("weights", weights, FORMATS)
        check_encoder(weights, encoder)
    elif encoder is not None:
        raise ValueError("encoder needs weights, the format to encode")
    variant = find("variant", variant, "mul_mat_id", in_process=True)
    try:
        from vklab.pytorch.experts import Implementation, register
    except ImportError as error:
        raise Unsupported(
            f"experts_implementation needs torch and transformers: `pip install torch 'transformers>=5.27'` ({error})"
        ) from None
    return register(Implementation(weights, encoder, variant, open_device(device)))
