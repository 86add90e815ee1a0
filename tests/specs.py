"""Small layers with each kind of routing and activation, for the tests of the peers."""

from dataclasses import replace

from vklab import MoESpec

PLAIN = MoESpec(16, 4, 64, 32, "q8_0")
SPECS = {
    "plain": PLAIN,
    "unnormalized": replace(PLAIN, renormalize=False, scale=0.5, selection_bias=True),
    "gpt-oss": replace(
        PLAIN, gating="topk_softmax", router_bias=True, expert_bias=True, activation="swiglu_oai", glu_limit=1.0
    ),
    "sigmoid": replace(PLAIN, gating="sigmoid", selection_bias=True, scale=2.5),
    "groups": replace(PLAIN, gating="sigmoid", selection_bias=True, groups=4, groups_kept=2),
    "late-groups": replace(PLAIN, gating="topk_softmax", selection_bias=True, groups=2, groups_kept=2),
    "clamped": replace(PLAIN, gating="sqrt_softplus", activation="swiglu_clamped", glu_limit=0.5),
    "on-input": replace(PLAIN, weight_on_input=True, expert_bias=True),
    "llama-4": replace(PLAIN, top_k=1, gating="sigmoid", renormalize=False, weight_on_input=True),
    "gemma-4": replace(PLAIN, activation="geglu", expert_scale=True, expert_bias=True),
    "no-gate": replace(PLAIN, activation="relu2", groups=4, groups_kept=2, group_top_k=1),
    "top-1": replace(PLAIN, top_k=1, gating="sigmoid", renormalize=False),
    "top-12": replace(PLAIN, top_k=12),
}
