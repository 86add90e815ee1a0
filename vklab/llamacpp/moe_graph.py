"""A MoE layer as a ggml graph.

The backends fuse runs of nodes only when they come exactly as llama.cpp emits them, reshapes included. After any change
here, check with `vklab profile` that the fusions still fire.
"""

import math
from typing import NamedTuple

from vklab.llamacpp.graph import Graph, Tensor, shape_of, strides_of
from vklab.moe.spec import MoESpec

_MIN_WEIGHT_SUM = 2.0**-14  # llama.cpp's lower bound on the divisor when it renormalizes


class RouterTensors(NamedTuple):
    matrix: Tensor
    bias: Tensor | None
    selection_bias: Tensor | None


class Projection(NamedTuple):
    """One matrix for each expert, with what follows its product."""

    matrices: Tensor
    bias: Tensor | None
    scale: Tensor | None  # a factor for each expert


class RoutingTensors(NamedTuple):
    ids: Tensor  # [tokens, top_k]
    weights: Tensor  # [tokens, top_k, 1]
    weights_owner: Tensor  # `weights` itself, or the tensor of which it is a view


def max_tensors(spec: MoESpec) -> int:
    """A bound on the tensors that one layer makes or reads."""
    return 80 + 2 * spec.top_k


def add_layer(
    graph: Graph,
    spec: MoESpec,
    router: RouterTensors,
    gate_up: list[Projection],
    down: Projection,
    x: Tensor,
    residual: bool,
    router_input: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Append moe(x), or x + moe(x). Returns that and the ids. `gate_up` is gate and up, up alone, or both in one.

    The router reads `router_input`, by default x.
    """
    tokens = shape_of(x)[2]
    logits = graph.mul_mat(router.matrix, router_input or x)
    if router.bias:
        logits = graph.add(logits, router.bias)
    # If the top-k's results may reuse the logits' memory, some backends fuse the top-k for one token only.
    graph.keep(logits)
    ids, weights, _ = add_routing(graph, spec, logits, router.selection_bias)

    inputs = graph.reshape(x, tokens, 1, spec.d_model)
    if spec.weight_on_input:
        inputs = graph.mul(graph.repeat(inputs, tokens, spec.top_k, spec.d_model), weights)
    products = [_project(graph, spec, projection, inputs, ids) for projection in gate_up]
    outputs = _project(graph, spec, down, _activate(graph, spec, products), ids)
    if not spec.weight_on_input:
        outputs = graph.mul(outputs, weights)

    y = _sum_slots(graph, spec, outputs)
    if residual:
        y = graph.add(y, x)
    return graph.append(y), ids


def add_routing(graph: Graph, spec: MoESpec, logits: Tensor, selection_bias: Tensor | None) -> RoutingTensors:
    tokens = shape_of(logits)[2]
    scores = _scores(graph, spec, logits)
    ids = graph.argsort_top_k(_ranking(graph, spec, logits, scores, selection_bias), spec.top_k)

    weights = graph.get_rows(graph.reshape(scores, tokens, spec.experts, 1), ids)
    owner = weights
    if spec.gating == "topk_softmax" or spec.renormalize:
        rows = graph.reshape(weights, tokens, spec.top_k)
        if spec.gating == "topk_softmax":
            owner = graph.soft_max(rows)
        else:
            owner = graph.div(rows, graph.clamp(graph.sum_rows(rows), _MIN_WEIGHT_SUM, math.inf))
        weights = graph.reshape(owner, tokens, spec.top_k, 1)
    if spec.scale != 1:
        weights = graph.scale(weights, spec.scale)
        owner = weights
    return RoutingTensors(ids, graph.append(weights), owner)


def _scores(graph: Graph, spec: MoESpec, logits: Tensor) -> Tensor:
    if spec.gating == "softmax":
        return graph.soft_max(logits)
    if spec.gating == "sigmoid":
        return graph.sigmoid(logits)
    if spec.gating == "sqrt_softplus":
        return graph.sqrt(graph.softplus(logits))
    return logits


def _ranking(graph: Graph, spec: MoESpec, logits: Tensor, scores: Tensor, selection_bias: Tensor | None) -> Tensor:
    """The values by which the experts are chosen."""
    is_llama_4 = spec.weight_on_input and not selection_bias and spec.groups == 1
    if is_llama_4:
        return logits
    ranking = graph.add(scores, selection_bias) if selection_bias else scores
    return _mask_groups(graph, spec, ranking) if spec.groups > 1 else ranking


def _mask_groups(graph: Graph, spec: MoESpec, ranking: Tensor) -> Tensor:
    """The ranking, with −inf for the experts outside each token's best groups."""
    tokens = shape_of(ranking)[2]
    group_size = spec.experts // spec.groups
    grouped = graph.reshape(ranking, tokens, spec.groups, group_size)
    best_in_group = graph.argsort_top_k(grouped, spec.group_top_k)
    best_values = graph.get_rows(graph.reshape(grouped, tokens, spec.groups, group_size, 1), best_in_group)
    group_scores = graph.sum_rows(graph.reshape(best_values, tokens, spec.groups, spec.group_top_k))
    kept_groups = graph.argsort_top_k(graph.reshape(group_scores, tokens, spec.groups), spec.groups_kept)
    masked = graph.set_rows(graph.fill(grouped, -math.inf), graph.get_rows(grouped, kept_groups), kept_groups)
    return graph.reshape(masked, tokens, spec.experts)


def _project(graph: Graph, spec: MoESpec, projection: Projection, inputs: Tensor, ids: Tensor) -> Tensor:
    product = graph.mul_mat_id(projection.matrices, inputs, ids)
    if projection.bias:
        product = graph.add_id(product, projection.bias, ids)
    if projection.scale:
        tokens = shape_of(ids)[2]
        scales = graph.repeat(graph.reshape(projection.scale, spec.experts, 1), tokens, spec.experts, 1)
        product = graph.mul(product, graph.get_rows(scales, ids))
    return product


def _activate(graph: Graph, spec: MoESpec, products: list[Tensor]) -> Tensor:
    if not spec.has_gate:
        return graph.sqr(graph.relu(products[0]))
    gate, up = products if len(products) == 2 else _split_merged(graph, spec, products[0])
    if spec.activation == "geglu":
        return graph.geglu_split(gate, up)
    if spec.activation == "swiglu_oai":
        return graph.swiglu_oai(gate, up, spec.glu_alpha, spec.glu_limit)
    if spec.activation == "swiglu_clamped":
        if hasattr(graph, "swiglu_clamp"):
            return graph.swiglu_clamp(gate, up, spec.glu_limit)
        gate = graph.clamp(gate, -math.inf, spec.glu_limit)
        up = graph.clamp(up, -spec.glu_limit, spec.glu_limit)
    return graph.swiglu_split(gate, up)


def _split_merged(graph: Graph, spec: MoESpec, product: Tensor) -> list[Tensor]:
    """Views of gate and up, which are the two halves of each slot."""
    tokens = shape_of(product)[1]
    _, token_bytes, slot_bytes, _ = strides_of(product)
    offsets = (0, slot_bytes // 2)
    return [graph.view_3d(product, spec.d_ff, spec.top_k, tokens, slot_bytes, token_bytes, each) for each in offsets]


def _sum_slots(graph: Graph, spec: MoESpec, outputs: Tensor) -> Tensor:
    tokens = shape_of(outputs)[1]
    _, token_bytes, slot_bytes, _ = strides_of(outputs)
    # All the views are appended first. That leaves the additions side by side, and they become one dispatch.
    slots = [
        graph.append(graph.view_2d(outputs, spec.d_model, tokens, token_bytes, slot * slot_bytes))
        for slot in range(spec.top_k)
    ]
    if spec.top_k == 1:
        return graph.cont(slots[0])  # llama.cpp copies a single expert's output
    total = slots[0]
    for slot in slots[1:]:
        total = graph.add(total, slot)
    return total
