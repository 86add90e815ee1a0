"""The two ops of a MoE layer, each alone: arrays in, arrays out."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_choice, check_int, to_float32
from vklab.gpu.compiler import Shader
from vklab.gpu.device import Device, DeviceChoice, open_device
from vklab.gpu.program import Dispatch, Program
from vklab.kernels.lanes import choose_lanes
from vklab.kernels.launches import Product, Tunables
from vklab.kernels.layout import device_bytes, pad_last, padded, repack
from vklab.kernels.plan import Policy, choose_router, choose_variant, configure_named, obstacle
from vklab.kernels.product_steps import mul_mat_id_steps
from vklab.kernels.resident import upload_optional
from vklab.kernels.router_steps import topk_moe_steps
from vklab.kernels.scratch import Scratch
from vklab.kernels.variants import ROUTERS, VARIANTS, Kernel
from vklab.moe.quantized import Quantized, check_shape, encode_array
from vklab.moe.spec import MAX_EXPERTS, MAX_TOKENS, MoESpec


def variants(op: str, *, device: DeviceChoice = None, subgroup_size: int | None = None) -> list[str]:
    """The names of the variants of "topk_moe" or "mul_mat_id" that this device can run."""
    check_choice("op", op, ("topk_moe", "mul_mat_id"))
    capabilities = open_device(device).capabilities
    sample = Product(capabilities, choose_lanes(capabilities, subgroup_size), "f16", 8, 64, 64, 8, 2)
    return list(ROUTERS) if op == "topk_moe" else [name for name in VARIANTS if not obstacle(name, sample)]


def topk_moe(
    logits: ArrayLike,
    top_k: int,
    gating: str = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    scale: float = 1.0,
    variant: str | None = None,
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
    bias = None if bias is None else to_float32("bias", check_array("bias", bias, ("experts",)))
    if bias is not None and bias.shape != (experts,):
        raise ValueError(f"bias must have shape [{experts}], not {list(bias.shape)}")
    spec = MoESpec(
        experts, top_k, 1, 1, gating=gating, renormalize=renormalize, scale=scale, selection_bias=bias is not None
    )
    if variant is not None:
        check_choice("variant", variant, ROUTERS)
    device = open_device(device)
    lanes = choose_lanes(device.capabilities, subgroup_size)
    variant = choose_router(variant, spec, device.capabilities, lanes)
    if not tokens:
        return np.zeros((0, top_k), np.int32), np.zeros((0, top_k), np.float32)
    device.check_fits({"logits": 4 * logits.size})

    scratch, logit_buffer = Scratch(device), device.upload(to_float32("logits", logits))
    steps = topk_moe_steps(variant, lanes, spec, tokens, logit_buffer, upload_optional(device, bias), scratch)
    Program(device, [*scratch.poison(), *steps]).run()
    return scratch.read("ids", tokens, np.int32), scratch.read("routing weights", tokens)


def plan_mul_mat_id(
    product: Product, device: Device, x_rows: int, variant: str | None, tunables: Tunables | None = None
) -> Kernel:
    """The kernel for a lone mul_mat_id, once it is known to fit."""
    kernel = configure_named(choose_variant(product, Policy(variant))[0], product, tunables)
    sizes = Scratch()
    mul_mat_id_steps(kernel, None, None, x_rows, None, sizes)
    weights = {"w": device_bytes(product.format, product.experts, product.rows, product.cols)}
    device.check_fits(
        {"x": 4 * x_rows * padded(product.cols)} | {f"The {name}": size for name, size in sizes.sizes.items()}, weights
    )
    return kernel


def _most_repeats(ids: np.ndarray, experts: int) -> int:
    """How often one token may name the same expert. Refuses an id that names none."""
    if (bad := np.argwhere((ids < -1) | (ids >= experts))).size:
        place = bad[0].tolist()
        raise ValueError(f"ids{place} is {ids[*place]}; it must be from 0 to {experts - 1}, or -1 for none")
    return 1 + int((np.diff(np.sort(ids)) == 0).sum(axis=1).max())


def mul_mat_id(
    w: Quantized | ArrayLike,
    x: ArrayLike,
    ids: ArrayLike,
    variant: str | None = None,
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
    device = open_device(device)
    lanes = choose_lanes(device.capabilities, subgroup_size)
    product = Product(device.capabilities, lanes, format, experts, rows, cols, tokens or 1, top_k)
    kernel = plan_mul_mat_id(product, device, x.size // cols or 1, variant)  # what is too large is refused unread
    if not tokens:
        return np.zeros((0, top_k, rows), np.float32)
    if (repeats := _most_repeats(ids, experts)) > 1:
        kernel = plan_mul_mat_id(replace(product, repeats=repeats), device, x.size // cols, variant)
    scratch, id_buffer = Scratch(device), device.upload(ids.astype(np.int32))
    matrices = device.upload(repack(w if isinstance(w, Quantized) else encode_array("w", w, format)))
    steps = mul_mat_id_steps(
        kernel, matrices, device.upload(pad_last(to_float32("x", x))), x.size // cols, id_buffer, scratch
    )
    if (ids < 0).any():
        values = {"Ids": id_buffer, "Output": scratch.buffers["output"], "rows": padded(rows)}
        steps.append(Dispatch("mul_mat_id", Shader("combine/zero_skipped.comp"), ids.size, values))
    Program(device, [*scratch.poison(), *steps]).run()
    return np.ascontiguousarray(scratch.read("output", tokens).reshape(tokens, top_k, -1)[..., :rows])
