"""The dispatches of the router: logits, then top-k, fused or as a chain."""

from collections.abc import Mapping
from typing import Any

from vklab.gpu.capabilities import Capabilities
from vklab.gpu.compiler import Shader
from vklab.gpu.program import Dispatch
from vklab.kernels.defaults import next_power_of_two
from vklab.kernels.drafts import original_of, with_draft
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.scratch import Scratch
from vklab.moe.spec import GATINGS, MoESpec


def routing_values(spec: MoESpec, tokens: int, scratch: Scratch) -> dict[str, Any]:
    """What include/gating.glsl needs, but for the logits and the biases."""
    return {
        "tokens": tokens,
        "experts": spec.experts,
        "top_k": spec.top_k,
        "PADDED_EXPERTS": next_power_of_two(spec.experts),
        "PADDED_TOP_K": max(8, next_power_of_two(spec.top_k)),
        "GATING": GATINGS.index(spec.gating),
        "RENORMALIZE": bool(spec.renormalize or spec.gating == "topk_softmax"),
        "ROUTER_BIAS": bool(spec.router_bias),
        "SELECTION_BIAS": bool(spec.selection_bias),
        "GROUPS": spec.groups,
        "GROUPS_KEPT": spec.groups_kept,
        "ROUTE_SCALE": spec.scale,
        "Ids": scratch.words("ids", tokens * spec.top_k),
        "Shares": scratch.words("routing weights", tokens * spec.top_k),
    }


def logits_step(spec: MoESpec, capabilities: Capabilities, lanes: Lanes, values: Mapping[str, Any]) -> Dispatch:
    """`values` has the routing values, and Input, Router and Logits."""
    tokens, quads, expert_tiles = values["tokens"], padded(spec.d_model) // 4, ceil_div(spec.experts, 4)
    tile_tokens = min(
        8, next_power_of_two(tokens * expert_tiles / (2 * capabilities.compute_units)), next_power_of_two(tokens)
    )
    workgroups = expert_tiles * ceil_div(tokens, tile_tokens)
    # Few workgroups spread wide, for latency. Many stay narrow, which saves on reductions.
    wide = (
        1024
        if workgroups <= capabilities.compute_units
        else 256
        if workgroups <= 4 * capabilities.compute_units
        else 64
    )
    workgroup = 1 if capabilities.kind == "cpu" else min(wide, next_power_of_two(quads), capabilities.max_invocations)
    constants = lanes.constants(workgroup) | {"QUADS": quads, "TILE_TOKENS": tile_tokens}
    return Dispatch(
        "logits", Shader("router/logits.comp", (lanes.define,)), workgroups, {**values, **constants}, lanes.hardware
    )


def top_k_steps(router: str, lanes: Lanes, values: Mapping[str, Any], scratch: Scratch) -> list[Dispatch]:
    """`values` has the routing values, and Logits, RouterBias and SelectionBias."""
    tokens, experts = values["tokens"], values["experts"]
    values = {**values, **lanes.constants(64)}
    per_team = ceil_div(tokens, values["WORKGROUP"] // lanes.size)

    def step(name: str, workgroups: int, **more: int) -> Dispatch:
        shader = Shader(f"router/{name}.comp", (lanes.define,))
        return Dispatch("top_k", shader, workgroups, {**values, **more}, lanes.hardware)

    if original_of(router) == "fused":
        return [step("fused", per_team)]
    values |= {
        "Keys": scratch.words("ranking keys", tokens * experts),
        "LogScores": scratch.words("scores", tokens * experts),
        "Sums": scratch.words("score sums", 2 * tokens),
    }
    take, add_up, divide, scale = range(4)
    operations = [take] + [add_up, divide] * values["RENORMALIZE"] + [scale] * (values["ROUTE_SCALE"] != 1)
    per_pair = ceil_div(tokens * values["top_k"], values["WORKGROUP"])
    weights = [step("chain_weights", per_pair, operation=operation) for operation in operations]
    return [step("chain_score", per_team), step("chain_argsort", tokens), *weights]


def topk_moe_steps(
    router: str, lanes: Lanes, spec: MoESpec, tokens: int, logits: Any, bias: Any, scratch: Scratch
) -> list[Dispatch]:
    """A lone top-k, from logits to the buffers "ids" and "routing weights"."""
    values = routing_values(spec, tokens, scratch)
    values |= {"Logits": logits, "SelectionBias": bias, "ROUTER_BIAS": False, "RouterBias": None}
    return with_draft(router, top_k_steps(router, lanes, values, scratch))
