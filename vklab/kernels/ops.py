"""The two ops of a MoE layer, each alone: arrays in, arrays out."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_choice, check_int, to_float32
from vklab.errors import Unsupported
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.program import Program
from vklab.gpu.steps import Dispatch
from vklab.gpu.watchdog import BoundedProgram
from vklab.kernels.gather import gather_steps
from vklab.kernels.jobs import Activations, ProductJob, RouterJob, Scratch
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.layer_steps import check_fits
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.names import find, named
from vklab.kernels.operands import convert_input
from vklab.kernels.plan import Policy, candidates, choose_kernels, choose_router
from vklab.kernels.product import Product
from vklab.kernels.resident import matrix_bytes, upload_matrices, upload_optional
from vklab.kernels.variant import Kernel, ProductVariant, Router
from vklab.moe.quantized import Quantized, check_shape, check_weights, encode_array, own_format
from vklab.moe.routing import most_repeats
from vklab.moe.spec import MAX_EXPERTS, MAX_TOKENS, MoESpec


def variants(
    op: str, *, device: DeviceChoice = None, subgroup_size: int | None = None, int8: bool = False
) -> list[str]:
    """The names of the variants that this device can run. Your own are listed once they have a name.

    Args:
        op: "topk_moe" for the routers, or "mul_mat_id".
        device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
        subgroup_size: List only those that run at this size.
        int8: Also list those that round the activations to 8 bits, and so are less exact.
    """
    check_choice("op", op, ("topk_moe", "mul_mat_id"))
    capabilities = open_device(device).capabilities
    lanes = choose_lanes(capabilities, subgroup_size)
    if op == "topk_moe":
        return list(named(op))
    sample = Product(capabilities, lanes, "q8_0", experts=8, rows=64, cols=64, tokens=8, top_k=2)
    wanted = [variant for variant in named(op).values() if int8 or variant.operands != "int8"]
    return [variant.name for variant in wanted if _can_run(variant, sample)]


def _can_run(variant: ProductVariant, product: Product) -> bool:
    try:
        variant.require(product)
    except Unsupported:
        return False
    return True


def topk_moe(
    logits: ArrayLike,
    top_k: int,
    gating: str = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    variant: str | Router | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Route tokens. Returns int32 ids and float32 weights, both [tokens, top_k].

    The best expert comes first and ties go to the lowest id. NaN ranks last, and a NaN logit has weight 0.

    Args:
        logits: [tokens, experts].
        top_k: How many experts each token goes to.
        gating: How logits become scores: "softmax", "topk_softmax", "sigmoid" or "sqrt_softplus".
        renormalize: Make each token's weights add up to 1. With "topk_softmax" they always do.
        bias: [experts], added for the ranking. It changes the choice, never a weight.
        scale: Multiplies the weights, after `renormalize`.
        variant: A name from `variants("topk_moe")`. The default is "fused".
        subgroup_size: A power of two from 4 to 128. A size that the device lacks is clustered or emulated.
        device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
    """
    logits = check_array("logits", logits, ("tokens", "experts"))
    tokens = check_int("the tokens of logits", len(logits), 0, MAX_TOKENS)
    experts = check_int("the experts of logits", logits.shape[1], 1, MAX_EXPERTS)
    if bias is not None:
        bias = check_array("bias", bias, ("experts",))
        if bias.shape != (experts,):
            raise ValueError(f"bias must have shape [{experts}], not {list(bias.shape)}")
        bias = to_float32("bias", bias)
    spec = MoESpec(
        experts, top_k, 1, 1, gating=gating, renormalize=renormalize, scale=scale, selection_bias=bias is not None
    )
    policy = Policy(router=find("variant", variant, "topk_moe", in_process=True), subgroup_size=subgroup_size)
    device = open_device(device)
    router, lanes = plan_topk_moe(spec, tokens, device, policy)
    if tokens == 0:
        return np.zeros((0, top_k), np.int32), np.zeros((0, top_k), np.float32)

    scratch = Scratch(device)
    logit_buffer = device.upload(to_float32("logits", logits))
    steps = topk_moe_steps(router, spec, tokens, device, lanes, logit_buffer, upload_optional(device, bias), scratch)
    Program(device, [*scratch.poison(), *steps]).run()
    return scratch.read("ids", tokens, np.int32), scratch.read("routing weights", tokens)


def plan_topk_moe(spec: MoESpec, tokens: int, device: Device, policy: Policy) -> tuple[Router, Lanes]:
    """The router for a lone top-k. Raises `Unsupported` if its buffers would not fit."""
    lanes = choose_lanes(device.capabilities, policy.subgroup_size)
    router = choose_router(policy, spec, device.capabilities, lanes)
    dry = Scratch()
    topk_moe_steps(router, spec, tokens, device, lanes, dry.words("logits", tokens * spec.experts), None, dry)
    device.check_fits({f"The {name}": size for name, size in dry.sizes.items()}, advice="Use fewer tokens.")
    return router, lanes


def topk_moe_steps(
    router: Router, spec: MoESpec, tokens: int, device: Device, lanes: Lanes, logits: Any, bias: Any, scratch: Scratch
) -> list[Dispatch]:
    """A lone top-k, from logits to the scratch buffers "ids" and "routing weights"."""
    job = RouterJob(
        replace(spec, router_bias=False),  # given logits include it
        tokens,
        device.capabilities,
        lanes,
        logits,
        ids=scratch.words("ids", tokens * spec.top_k),
        shares=scratch.words("routing weights", tokens * spec.top_k),
        selection_bias=bias,
    )
    steps = router.with_edit(router.steps(job, scratch))
    router.require_edit_in(steps)
    return steps


def mul_mat_id(
    w: Quantized | ArrayLike,
    x: ArrayLike,
    ids: ArrayLike,
    variant: str | ProductVariant | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> np.ndarray:
    """y[token, slot] = w[ids[token, slot]] @ x[token], as float32 [tokens, top_k, rows].

    Args:
        w: Finite weights [experts, rows, cols]: a `Quantized`, or an array. Any but f16 and bf16 is taken as f32.
        x: [tokens, cols], or [tokens, top_k, cols] for an input to each slot.
        ids: The experts [tokens, top_k]. An id of −1 gives a row of zeros.
        variant: A name from `variants("mul_mat_id")`, or a `Variant`. By default the plan chooses.
        subgroup_size: A power of two from 4 to 128. A size that the device lacks is clustered or emulated.
        device: A `Device`, an index or part of a name. The default is the best GPU, else lavapipe.
    """
    if isinstance(w, Quantized):
        format = w.format
    else:
        format = own_format(w)
        w = check_array("w", w, ("experts", "rows", "cols"))
    experts, rows, cols = check_shape("w", w.shape, format)
    ids = check_array("ids", ids, ("tokens", "top_k"), integer=True)
    x = check_array("x", x, ("tokens", "cols"), ("tokens", "top_k", "cols"))
    tokens = check_int("the tokens of ids", len(ids), 0, MAX_TOKENS)
    top_k = check_int("the top_k of ids", ids.shape[1], 1, MAX_EXPERTS)
    if x.shape not in [(tokens, cols), (tokens, top_k, cols), (tokens, 1, cols)]:
        raise ValueError(f"x must have shape [{tokens}, {cols}] or [{tokens}, {top_k}, {cols}], not {list(x.shape)}")

    device = open_device(device)
    policy = Policy.of(variant, in_process=True)
    lanes = choose_lanes(device.capabilities, subgroup_size)
    slots_per_input = 1 if x.shape == (tokens, top_k, cols) else top_k
    product = Product(device.capabilities, lanes, format, experts, rows, cols, max(tokens, 1), top_k, slots_per_input)
    kernel = plan_mul_mat_id(product, device, policy)  # refuses what is too large, before any array is read
    if tokens == 0:
        return np.zeros((0, top_k, rows), np.float32)
    repeats = most_repeats(ids, experts)
    if repeats > 1:
        kernel = plan_mul_mat_id(replace(product, repeats=repeats), device, policy)
    if isinstance(w, Quantized):
        check_weights("w", w)
    else:
        w = encode_array("w", w, format)
    return _run_mul_mat_id(kernel, w, to_float32("x", x), ids.astype(np.int32), device)


def _run_mul_mat_id(kernel: Kernel, w: Quantized, x: np.ndarray, ids: np.ndarray, device: Device) -> np.ndarray:
    product = kernel.product
    scratch = Scratch(device)
    x_buffer = device.upload(pad_last(x))
    id_buffer = device.upload(np.maximum(ids, 0) if kernel.variant.is_standalone else ids)
    matrices = upload_matrices(device, w, kernel.variant.layout)
    steps = mul_mat_id_steps(kernel, matrices, x_buffer, id_buffer, scratch)
    BoundedProgram(device, [*scratch.poison(), *steps]).run()
    padded_y = scratch.read("output", product.tokens).reshape(product.tokens, product.top_k, -1)
    y = np.ascontiguousarray(padded_y[..., : product.rows])
    y[ids < 0] = 0
    return y


def plan_mul_mat_id(product: Product, device: Device, policy: Policy) -> Kernel:
    """The kernel for a lone mul_mat_id. Raises `Unsupported` if its buffers would not fit."""
    work = {variant: [("mul_mat_id", product)] for variant in candidates(policy)}
    (kernel,) = choose_kernels(work, policy).kernels
    dry = Scratch()
    mul_mat_id_steps(kernel, None, dry.words("input", product.input_rows * padded(product.cols)), None, dry)
    weights = {"w": matrix_bytes(kernel.variant.layout, product.format, product.experts, product.rows, product.cols)}
    check_fits(device, kernel.variant, {f"The {name}": size for name, size in dry.sizes.items()}, weights)
    return kernel


def mul_mat_id_steps(kernel: Kernel, matrices: Any, x: Any, ids: Any, scratch: Scratch) -> list[Dispatch]:
    """A whole mul_mat_id, from padded f32 rows to those in the scratch buffer "output"."""
    variant = kernel.variant
    gathering, gathered = gather_steps(kernel, ids, scratch)
    converting, converted = convert_input(kernel, "input", x, scratch)
    output = Activations(scratch.words("output", kernel.product.slots * padded(kernel.product.rows)))
    job = ProductJob("mul_mat_id", [matrices], converted, output, ids, gathered=gathered)
    steps = variant.with_edit([*gathering, *converting, *variant.steps(kernel, job, scratch)])
    variant.require_edit_in(steps)
    return steps
