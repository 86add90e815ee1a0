"""A MoE layer as a ggml graph.

The Vulkan backend fuses runs of nodes only when they come exactly as llama.cpp emits them, reshapes included. After
any change here, check with `vklab profile` that the fusions still fire.
"""

import math
from typing import NamedTuple

from vklab.llamacpp.library import Context, Tensor, shape_of, strides_of
from vklab.moe.spec import MoESpec

_LEAST_SUM = 2.0**-14  # llama.cpp's lower bound on the divisor when it renormalizes


class Router(NamedTuple):
    matrix: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None


class Projection(NamedTuple):
    matrices: Tensor
    bias: Tensor | None
    scale: Tensor | None = None  # [experts, 1]


def max_tensors(spec: MoESpec) -> int:
    """A bound on the tensors that one layer makes or reads."""
    return 80 + 2 * spec.top_k


def add_layer(
    graph: Context,
    spec: MoESpec,
    router: Router,
    gate_up: list[Projection],
    down: Projection,
    x: Tensor,
    residual: bool,
) -> tuple[Tensor, Tensor]:
    """Append moe(x) or x + moe(x), and return it and the ids. `gate_up` is gate and up, up alone, or both in one."""
    tokens = shape_of(x)[2]
    logits = graph.mul_mat(router.matrix, x)
    if router.bias:
        logits = graph.add(logits, router.bias)
    graph.keep(logits)  # if the top-k's results could land on the logits, it would be fused for one token only
    ids, shares, _ = route(graph, spec, logits, router.selection_bias)

    def project(projection: Projection, inputs: Tensor) -> Tensor:
        product = graph.mul_mat_id(projection.matrices, inputs, ids)
        product = graph.add_id(product, projection.bias, ids) if projection.bias else product
        if not projection.scale:
            return product
        scales = graph.repeat_4d(graph.reshape(projection.scale, spec.experts, 1), 1, spec.experts, tokens, 1)
        return graph.mul(product, graph.get_rows(scales, ids))

    inputs = graph.reshape(x, tokens, 1, spec.d_model)
    if spec.weight_on_input:
        inputs = graph.mul(graph.repeat_4d(inputs, spec.d_model, spec.top_k, tokens, 1), shares)
    halves = [project(projection, inputs) for projection in gate_up]
    if len(halves) == 1 and spec.has_gate:
        _, token_bytes, slot_bytes, _ = strides_of(halves[0])
        halves = [
            graph.view_3d(halves[0], spec.d_ff, spec.top_k, tokens, slot_bytes, token_bytes, offset)
            for offset in (0, slot_bytes // 2)
        ]
    outputs = project(down, _glu(graph, spec, *halves) if spec.has_gate else graph.sqr(graph.relu(*halves)))
    if not spec.weight_on_input:
        outputs = graph.mul(outputs, shares)

    # All the views come first, which leaves the additions side by side to become one dispatch.
    _, token_bytes, slot_bytes, _ = strides_of(outputs)
    total, *terms = (
        graph.append(graph.view_2d(outputs, spec.d_model, tokens, token_bytes, slot * slot_bytes))
        for slot in range(spec.top_k)
    )
    if spec.top_k == 1:
        total = graph.cont(total)  # llama.cpp copies a single expert's output
    for term in (*terms, x) if residual else terms:
        total = graph.add(total, term)
    return graph.append(total), ids


def route(
    graph: Context, spec: MoESpec, logits: Tensor, selection_bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Append the routing. Returns ids [tokens, top_k], weights [tokens, top_k, 1], and the tensor that owns those."""
    tokens, scores = shape_of(logits)[2], logits
    if spec.gating == "softmax":
        scores = graph.soft_max(scores)
    elif spec.gating == "sigmoid":
        scores = graph.sigmoid(scores)
    elif spec.gating == "sqrt_softplus":
        scores = graph.sqrt(graph.softplus(scores))

    ranking = graph.add(scores, selection_bias) if selection_bias else scores
    if spec.weight_on_input and not selection_bias and spec.groups == 1:
        ranking = logits  # as llama.cpp does for Llama 4
    if spec.groups > 1:
        ranking = _mask_groups(graph, spec, ranking)
    ids = graph.argsort_top_k(ranking, spec.top_k)

    shares = holder = graph.get_rows(graph.reshape(scores, tokens, spec.experts, 1), ids)
    if spec.gating == "topk_softmax" or spec.renormalize:
        rows = graph.reshape(shares, tokens, spec.top_k)
        if spec.gating == "topk_softmax":
            rows = graph.soft_max(rows)
        else:
            rows = graph.div(rows, graph.clamp(graph.sum_rows(rows), _LEAST_SUM, math.inf))
        shares, holder = graph.reshape(rows, tokens, spec.top_k, 1), rows
    if spec.scale != 1:
        shares = holder = graph.scale(shares, spec.scale)
    return ids, graph.append(shares), holder


def _mask_groups(graph: Context, spec: MoESpec, ranking: Tensor) -> Tensor:
    """The ranking, with −inf for the experts outside each token's best groups."""
    tokens, size = shape_of(ranking)[2], spec.experts // spec.groups
    grouped = graph.reshape(ranking, tokens, spec.groups, size)
    best = graph.argsort_top_k(grouped, spec.group_top_k)
    scores = graph.get_rows(graph.reshape(grouped, tokens, spec.groups, size, 1), best)
    sums = graph.sum_rows(graph.reshape(scores, tokens, spec.groups, spec.group_top_k))
    kept = graph.argsort_top_k(graph.reshape(sums, tokens, spec.groups), spec.groups_kept)
    masked = graph.set_rows(graph.fill(grouped, -math.inf), graph.get_rows(grouped, kept), kept)
    return graph.reshape(masked, tokens, spec.experts)


def _glu(graph: Context, spec: MoESpec, gate: Tensor, up: Tensor) -> Tensor:
    if spec.activation == "geglu":
        return graph.geglu_split(gate, up)
    if spec.activation == "swiglu_oai":
        return graph.swiglu_oai(gate, up, spec.glu_alpha, spec.glu_limit)
    if spec.activation == "swiglu_clamped":
        if hasattr(graph, "swiglu_clamp"):
            return graph.swiglu_clamp(gate, up, spec.glu_limit)
        gate, up = graph.clamp(gate, -math.inf, spec.glu_limit), graph.clamp(up, -spec.glu_limit, spec.glu_limit)
    return graph.swiglu_split(gate, up)
