"""The MoE layers of published models, each in the weight format that it is commonly run in."""

from dataclasses import replace
from typing import Any

from vklab.arguments import check_choice
from vklab.moe.spec import MoESpec

_GPT_OSS: dict[str, Any] = dict(gating="topk_softmax", router_bias=True, expert_bias=True, activation="swiglu_oai")
_BIASED_SIGMOID: dict[str, Any] = dict(gating="sigmoid", selection_bias=True, shared_experts=1)
_DEEPSEEK_V4: dict[str, Any] = _BIASED_SIGMOID | dict(gating="sqrt_softplus", activation="swiglu_clamped")
_LLAMA_4: dict[str, Any] = dict(gating="sigmoid", renormalize=False, weight_on_input=True, shared_experts=1)

# Each begins with experts, top_k, d_model, d_ff and the format.
PRESETS = {
    spec.name: spec
    for spec in (
        MoESpec(32, 8, 1024, 512, "q8_0", name="granite-1b"),
        MoESpec(40, 8, 1536, 512, "q8_0", name="granite-3b"),
        MoESpec(32, 4, 2880, 2880, "mxfp4", name="gpt-oss-20b", **_GPT_OSS),
        MoESpec(128, 4, 2880, 2880, "mxfp4", name="gpt-oss-120b", **_GPT_OSS),
        MoESpec(128, 8, 2048, 768, "q4_k", name="qwen3-30b"),
        MoESpec(256, 8, 2048, 512, "q4_k", name="qwen3.5-35b", shared_experts=1),
        MoESpec(256, 8, 2048, 512, "q4_k", name="qwen3.6-35b", shared_experts=1),
        MoESpec(512, 10, 2048, 512, "q4_k", name="qwen3-next-80b", shared_experts=1),
        MoESpec(256, 8, 7168, 2048, "q4_k", name="deepseek-v3", scale=2.5, groups=8, groups_kept=4, **_BIASED_SIGMOID),
        MoESpec(256, 6, 4096, 2048, "mxfp4", name="deepseek-v4-flash", scale=1.5, glu_limit=10.0, **_DEEPSEEK_V4),
        MoESpec(128, 8, 4096, 1408, "q8_0", name="glm-4.5-air", **_BIASED_SIGMOID),  # 1408 is no multiple of 256
        MoESpec(16, 1, 5120, 8192, "q4_k", name="llama-4-scout", **_LLAMA_4),
        MoESpec(8, 2, 4096, 14336, "q4_k", name="mixtral-8x7b"),
        MoESpec(64, 8, 2048, 1024, "q4_k", name="olmoe-1b-7b", renormalize=False),
    )
}


def preset(name: str, **changes: Any) -> MoESpec:
    """A published model's spec, such as `preset("granite-3b")` or `preset("granite-3b", weights="f16")`.

    Args:
        name: One of the presets in docs/models.md. The error for any other name lists them.
        **changes: New values for any fields of `MoESpec`.
    """
    check_choice("name", name, PRESETS)
    return replace(PRESETS[name], **changes)
