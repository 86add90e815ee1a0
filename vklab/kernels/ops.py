"""The two ops of a MoE layer, each alone: arrays in, arrays out."""

from contextlib import suppress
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
from vklab.kernels.jobs import Activations, ProductJob, RouterJob, Scratch
from vklab.kernels.lanes import Lanes, choose_lanes
from vklab.kernels.layer_steps import check_fits
from vklab.kernels.layout import pad_last, padded
from vklab.kernels.names import find, named
from vklab.kernels.plan import Policy, candidates, choose_kernels, choose_router
from vklab.kernels.product import Product, require
from vklab.kernels.resident import matrix_bytes, upload_matrices, upload_optional
from vklab.kernels.variant import Kernel, ProductVariant, Router
from vklab.moe.quantized import Quantized, check_shape, check_weights, encode_array
from vklab.moe.routing import most_repeats
from vklab.moe.spec import MAX_EXPERTS, MAX_TOKENS, MoESpec


def variants(
    op: str, *, device: DeviceChoice = None, subgroup_size: int | None = None, int8: bool = False
) -> list[str]:
    """The names of the variants of "topk_moe" or "mul_mat_id" that this device can run.

    Those that round the activations to 8 bits are less exact, and are listed only with `int8`.
    """
    check_choice("op", op, ("topk_moe", "mul_mat_id"))
    capabilities = open_device(device).capabilities
    sample = Product(capabilities, choose_lanes(capabilities, subgroup_size), "q8_0", 8, 64, 64, 8, 2)
    able = []
    for name, variant in named(op).items():
        with suppress(Unsupported):
            if isinstance(variant, ProductVariant):
                require(int8 or variant.operands != "int8", "not asked for")
                variant.configure(sample)
            able.append(name)
    return able


def topk_moe_steps(
    router: Router, spec: MoESpec, tokens: int, device: Device, lanes: Lanes, logits: Any, bias: Any, scratch: Scratch
) -> list[Dispatch]:
    """A lone top-k, from logits to the scratch buffers "ids" and "routing weights"."""
    ids, shares = (scratch.words(name, tokens * spec.top_k) for name in ("ids", "routing weights"))
    job = RouterJob(
        replace(spec, router_bias=False), tokens, device.capabilities, lanes, logits, ids, shares, None, bias
    )
    router.require_edit_in(steps := router.with_edit(router.steps(job, scratch)))
    return steps


def plan_topk_moe(spec: MoESpec, tokens: int, device: Device, policy: Policy) -> tuple[Router, Lanes]:
    """The router for a lone top-k, once it is known to fit."""
    lanes, sizes = choose_lanes(device.capabilities, policy.subgroup_size), Scratch()
    router = choose_router(policy, spec, device.capabilities, lanes)
    topk_moe_steps(router, spec, tokens, device, lanes, sizes.words("logits", tokens * spec.experts), None, sizes)
    device.check_fits({f"The {name}": size for name, size in sizes.sizes.items()}, advice="Use fewer tokens.")
    return router, lanes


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
    """Route tokens: logits [tokens, experts] → int32 ids and float32 weights, both [tokens, top_k].

    The best expert comes first and ties go to the lowest id. NaN ranks last, and a NaN logit has weight 0.
    `gating` is "softmax", "topk_softmax", "sigmoid" or "sqrt_softplus". `bias` [experts] changes the choice only.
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
    router, lanes = plan_topk_moe(spec, tokens, device := open_device(device), policy)
    if not tokens:
        return np.zeros((0, top_k), np.int32), np.zeros((0, top_k), np.float32)
    scratch, logit_buffer = Scratch(device), device.upload(to_float32("logits", logits))
    steps = topk_moe_steps(router, spec, tokens, device, lanes, logit_buffer, upload_optional(device, bias), scratch)
    Program(device, [*scratch.poison(), *steps]).run()
    return scratch.read("ids", tokens, np.int32), scratch.read("routing weights", tokens)


def mul_mat_id_steps(kernel: Kernel, matrices: Any, x: Any, ids: Any, scratch: Scratch) -> list[Dispatch]:
    """A whole mul_mat_id, from padded f32 rows to those in the scratch buffer "output"."""
    variant, product = kernel.variant, kernel.product
    gather, gathered = variant.gather_steps(kernel, ids, scratch)
    conversion, operand = variant.operand("input", product, x, scratch)
    output = Activations(scratch.words("output", product.slots * padded(product.rows)))
    job = ProductJob("mul_mat_id", [matrices], operand, output, ids, gathered=gathered)
    variant.require_edit_in(steps := variant.with_edit([*gather, *conversion, *variant.steps(kernel, job, scratch)]))
    return steps


def plan_mul_mat_id(product: Product, device: Device, policy: Policy) -> Kernel:
    """The kernel for a lone mul_mat_id, once it is known to fit."""
    (kernel,), _, _ = choose_kernels({each: [("mul_mat_id", product)] for each in candidates(policy)}, policy)
    sizes = Scratch()
    mul_mat_id_steps(kernel, None, sizes.words("input", product.input_rows * padded(product.cols)), None, sizes)
    weights = {"w": matrix_bytes(kernel.variant.layout, product.format, product.experts, product.rows, product.cols)}
    check_fits(device, kernel.variant, {f"The {name}": size for name, size in sizes.sizes.items()}, weights)
    return kernel


def mul_mat_id(
    w: Quantized | ArrayLike,
    x: ArrayLike,
    ids: ArrayLike,
    variant: str | ProductVariant | None = None,
    subgroup_size: int | None = None,
    device: DeviceChoice = None,
) -> np.ndarray:
    """y[token, slot] = w[ids[token, slot]] @ x[token], as float32 [tokens, top_k, rows].

    `w` is [experts, rows, cols]: a `Quantized`, a float16 array, or any other array, which is taken as f32.
    `x` is [tokens, cols], or [tokens, top_k, cols] for an input to each slot. An id of −1 gives a row of zeros.
    """
    if isinstance(w, Quantized):
        format = w.format
    else:
        w = check_array("w", w, ("experts", "rows", "cols"))
        format = "f16" if w.dtype == np.float16 else "f32"
    experts, rows, cols = check_shape("w", w.shape, format)
    ids = check_array("ids", ids, ("tokens", "top_k"), integer=True)
    x = check_array("x", x, ("tokens", "cols"), ("tokens", "top_k", "cols"))
    tokens = check_int("the tokens of ids", len(ids), 0, MAX_TOKENS)
    top_k = check_int("the top_k of ids", ids.shape[1], 1, MAX_EXPERTS)
    if x.shape not in [(tokens, cols), (tokens, top_k, cols), (tokens, 1, cols)]:
        raise ValueError(f"x must have shape [{tokens}, {cols}] or [{tokens}, {top_k}, {cols}], not {list(x.shape)}")
    device, policy = open_device(device), Policy.of(variant, in_process=True)
    shape = experts, rows, cols, tokens or 1, top_k, 1 if x.shape == (tokens, top_k, cols) else top_k
    product = Product(device.capabilities, choose_lanes(device.capabilities, subgroup_size), format, *shape)
    kernel = plan_mul_mat_id(product, device, policy)  # what is too large is refused before it is read
    if not tokens:
        return np.zeros((0, top_k, rows), np.float32)
    if (repeats := most_repeats(ids, experts)) > 1:
        kernel = plan_mul_mat_id(replace(product, repeats=repeats), device, policy)
    scratch, x_buffer = Scratch(device), device.upload(pad_last(to_float32("x", x)))
    id_buffer = device.upload((ids if kernel.variant.skips_slots else np.maximum(ids, 0)).astype(np.int32))
    if isinstance(w, Quantized):
        check_weights("w", w)
    else:
        w = encode_array("w", w, format)
    steps = mul_mat_id_steps(kernel, upload_matrices(device, w, kernel.variant.layout), x_buffer, id_buffer, scratch)
    BoundedProgram(device, [*scratch.poison(), *steps]).run()
    y = np.ascontiguousarray(scratch.read("output", tokens).reshape(tokens, top_k, -1)[..., :rows])
    y[ids < 0] = 0
    return y
