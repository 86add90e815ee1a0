"""The routers, which turn logits into ids and routing weights, and the f32 kernel that makes the logits."""

from dataclasses import replace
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

_WORKGROUP = 64
_TAKE, _ADD_UP, _DIVIDE, _SCALE = range(4)  # the operations of router/chain_weights.comp


def logits_step(job: RouterJob, x: Any, router: Any) -> Dispatch:
    """A workgroup takes four experts and a tile of tokens."""
    capabilities = job.capabilities
    lanes = job.lanes
    quads = padded(job.spec.d_model) // 4
    expert_tiles = ceil_div(job.spec.experts, 4)
    # Tiles grow only while every compute unit keeps about three workgroups, and while their sums fit in registers.
    tile_tokens = min(
        next_power_of_two(job.tokens * expert_tiles / (3 * capabilities.compute_units)),
        next_power_of_two(job.tokens),
        8 if lanes.registers(capabilities) >= 128 else 4,
    )
    workgroups = expert_tiles * ceil_div(job.tokens, tile_tokens)
    values = {
        **lanes.constants(_logits_workgroup(job, workgroups, quads)),
        "QUADS": quads,
        "TILE_TOKENS": tile_tokens,
        "PINS_LOADS": capabilities.sinks_loads,
        "tokens": job.tokens,
        "experts": job.spec.experts,
        "Input": x,
        "Router": router,
        "Logits": job.logits,
    }
    return Dispatch("logits", Shader("router/logits.comp", (lanes.define,)), workgroups, values, lanes.hardware)


def _logits_workgroup(job: RouterJob, workgroups: int, quads: int) -> int:
    """A few workgroups are made large, for latency. Many are kept small, which saves on reductions."""
    capabilities = job.capabilities
    if capabilities.on_cpu:
        return job.lanes.size
    if workgroups <= capabilities.compute_units:
        wanted = 1024
    elif workgroups <= 2 * capabilities.compute_units:
        wanted = 256
    else:
        wanted = 128
    return min(wanted, next_power_of_two(quads), capabilities.largest_workgroup(job.lanes.hardware))


def team_for(spec: MoESpec, capabilities: Capabilities, lanes: Lanes, in_matvec: bool = False) -> Lanes:
    """The lanes that rank a token's experts: on Intel several subgroups, where one would run out of registers."""
    if lanes.asked or capabilities.vendor != "intel":
        return lanes
    registers_per_expert = 8 if spec.groups > 1 else 4
    if in_matvec and (spec.selection_bias or spec.groups > 1):  # it has two copies of this longer ranking
        registers_per_expert *= 2
    lanes_needed = next_power_of_two(spec.experts) * registers_per_expert // lanes.registers(capabilities)
    if lanes_needed <= lanes.size:
        return lanes
    return Lanes(min(2 * lanes_needed, SUBGROUP_SIZES[-1]), lanes.hardware)


def _team_per_token(file: str, job: RouterJob, values: dict[str, Any]) -> Dispatch:
    lanes = team_for(job.spec, job.capabilities, job.lanes)
    constants = lanes.constants(_WORKGROUP)
    workgroups = ceil_div(job.tokens, constants["WORKGROUP"] // lanes.size)
    return Dispatch("top_k", Shader(file, (lanes.define,)), workgroups, values | constants, lanes.hardware)


class FusedRouter(Router):
    name = "fused"
    technique = "Scores, chooses and renormalises in one dispatch, a subgroup for each token."
    main_file = "router/fused.comp"
    can_fold = True

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        # Up to two passes of top_k rounds, each with three loops over a lane's padded experts and two reductions.
        turns_per_round = 3 * ceil_div(2 * spec.experts, lanes.size) + 2 * ceil_div(lanes.size, lanes.hardware) + 8
        require_loops(capabilities, 2 * spec.top_k * turns_per_round, "the fused router")

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        step = _team_per_token(self.main_file, job, job.top_k_glsl())
        return [replace(step, needs_descriptors=job.needs_descriptors)]


class ChainRouter(Router):
    name = "chain"
    technique = "A dispatch for each of score, sort, take, sum, divide and scale."
    main_file = "router/chain_argsort.comp"

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        keys = scratch.words("ranking keys", job.tokens * job.spec.experts)
        scores = scratch.words("scores", job.tokens * job.spec.experts)
        score = _team_per_token("router/chain_score.comp", job, job.gating_glsl() | {"Keys": keys, "LogScores": scores})
        return [score, self._sort_step(job, keys), *self._weight_steps(job, scores, scratch)]

    def _sort_step(self, job: RouterJob, keys: Any) -> Dispatch:
        values = {
            "WORKGROUP": job.lanes.workgroup(_WORKGROUP),
            "PADDED_EXPERTS": next_power_of_two(job.spec.experts),
            "experts": job.spec.experts,
            "top_k": job.spec.top_k,
            "Keys": keys,
            "Ids": job.ids,
        }
        return Dispatch("top_k", Shader(self.main_file), job.tokens, values, job.lanes.hardware)

    def _weight_steps(self, job: RouterJob, scores: Any, scratch: Scratch) -> list[Dispatch]:
        values = {
            **job.gating_glsl(),
            **job.choices(),
            **job.lanes.constants(_WORKGROUP),
            "LogScores": scores,
            "Sums": scratch.words("score sums", 2 * job.tokens),
        }
        operations = [_TAKE]
        if values["RENORMALIZE"]:
            operations += [_ADD_UP, _DIVIDE]
        if job.spec.scale != 1:
            operations.append(_SCALE)
        shader = Shader("router/chain_weights.comp", (job.lanes.define,))
        grid = ceil_div(job.tokens * job.spec.top_k, values["WORKGROUP"])
        return [
            Dispatch("top_k", shader, grid, values | {"operation": each}, job.lanes.hardware) for each in operations
        ]


class PlainRouter(Router):
    name = "plain_router"
    technique = "As one would first write it: an invocation for each token scans all experts, once for each slot."
    main_file = "router/plain.comp"
    reads_split_logits = False

    def require(self, spec: MoESpec, capabilities: Capabilities, lanes: Lanes) -> None:
        require(spec.groups == 1, f"{self.name} does not choose among groups of experts")
        require_loops(capabilities, (spec.top_k + 5) * spec.experts, self.name)

    def steps(self, job: RouterJob, scratch: Scratch) -> list[Dispatch]:
        grid = ceil_div(job.tokens, _WORKGROUP)
        return [Dispatch("top_k", Shader(self.main_file), grid, job.scoring() | job.choices())]
