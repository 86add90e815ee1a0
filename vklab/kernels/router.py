"""The routers, which turn logits into ids and routing weights, and the f32 kernel that makes the logits."""

from typing import Any

from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.jobs import RouterJob, Scratch
from vklab.kernels.lanes import SUBGROUP_SIZES, Lanes
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.product import next_power_of_two, require, require_loops
from vklab.kernels.variant import Router
from vklab.moe.spec import MoESpec


def logits_step(job: RouterJob, x: Any, router: Any) -> Dispatch:
    limits, lanes, tokens, units = job.capabilities, job.lanes, job.tokens, job.capabilities.compute_units
    quads, expert_tiles = padded(job.spec.d_model) // 4, ceil_div(job.spec.experts, 4)
    widest = 8 if lanes.registers(limits) >= 128 else 4
    tile_tokens = min(widest, next_power_of_two(tokens * expert_tiles / (3 * units)), next_power_of_two(tokens))
    workgroups = expert_tiles * ceil_div(tokens, tile_tokens)
    # A few workgroups are made large, for latency. Many are kept small, which saves on reductions.
    wide = 1024 if workgroups <= units else 256 if workgroups <= 2 * units else 128
    values: dict[str, Any] = lanes.constants(
        1 if limits.on_cpu else min(wide, next_power_of_two(quads), limits.largest_workgroup(lanes.hardware))
    )
    values |= {"QUADS": quads, "TILE_TOKENS": tile_tokens, "tokens": tokens, "experts": job.spec.experts}
    values |= {"Input": x, "Router": router, "Logits": job.logits, "PINS_LOADS": limits.sinks_loads}
    return Dispatch("logits", Shader("router/logits.comp", (lanes.define,)), workgroups, values, lanes.hardware)


def team_for(spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> Lanes:
    """The lanes that rank a token's experts: on Intel several subgroups, where one would run out of registers."""
    if lanes.asked or capabilities.vendor != "intel":
        return lanes
    needed = next_power_of_two(spec.experts) * (8 if spec.groups > 1 else 4) // lanes.registers(capabilities)
    return lanes if needed <= lanes.size else Lanes(min(2 * needed, SUBGROUP_SIZES[-1]), lanes.hardware)


def _subgroup_per_token(file: str, job: RouterJob, values: dict[str, Any]) -> Dispatch:
    lanes = team_for(job.spec, job.capabilities, job.lanes)
    workgroups = ceil_div(job.tokens, lanes.workgroup(64) // lanes.size)
    return Dispatch("top_k", Shader(file, (lanes.define,)), workgroups, values | lanes.constants(64), lanes.hardware)


class Fused(Router):
    name, main_file = "fused", "router/fused.comp"
    technique = "Scores, chooses and renormalises in one dispatch, a subgroup for each token."

    @property
    def folds(self) -> bool:
        return not self.edit

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        """Up to two passes of top_k rounds, each with three loops over a lane's padded experts and two reductions."""
        turns = 3 * ceil_div(2 * spec.experts, lanes.size) + 2 * ceil_div(lanes.size, lanes.hardware) + 8
        require_loops(capabilities, 2 * spec.top_k * turns, "the fused router")

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        return [_subgroup_per_token(self.main_file, job, job.top_k_glsl())]


class Chain(Router):
    name, main_file = "chain", "router/chain_argsort.comp"
    technique = "A dispatch for each of score, sort, take, sum, divide and scale."

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        spec, lanes, gating, workgroup = job.spec, job.lanes, job.gating_glsl(), job.lanes.workgroup(64)
        keys = {"Keys": scratch.words("ranking keys", job.tokens * spec.experts)}
        scores = {"LogScores": scratch.words("scores", job.tokens * spec.experts)}
        sort = keys | {"WORKGROUP": workgroup, "PADDED_EXPERTS": gating["PADDED_EXPERTS"], "Ids": job.ids}
        sort |= {"experts": spec.experts, "top_k": spec.top_k}
        weigh = gating | job.choices() | scores | lanes.constants(64)
        weigh["Sums"] = scratch.words("score sums", 2 * job.tokens)
        take, add_up, divide, scale = range(4)
        operations = [take] + [add_up, divide] * gating["RENORMALIZE"] + [scale] * (spec.scale != 1)
        weigher, per_slot = (
            Shader("router/chain_weights.comp", (lanes.define,)),
            ceil_div(job.tokens * spec.top_k, workgroup),
        )
        return [
            _subgroup_per_token("router/chain_score.comp", job, gating | keys | scores),
            Dispatch("top_k", Shader(self.main_file), job.tokens, sort, lanes.hardware),
            *(Dispatch("top_k", weigher, per_slot, weigh | {"operation": each}, lanes.hardware) for each in operations),
        ]


class Plain(Router):
    name, main_file = "plain_router", "router/plain.comp"
    technique = "As one would first write it: an invocation for each token scans all experts, once for each slot."
    reads_split_logits = False

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        require(spec.groups == 1, f"{self.name} does not choose among groups of experts")
        require_loops(capabilities, (spec.top_k + 5) * spec.experts, self.name)

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        return [Dispatch("top_k", Shader(self.main_file), ceil_div(job.tokens, 64), job.scoring() | job.choices())]
