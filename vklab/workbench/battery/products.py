"""Hard cases for mul_mat_id, alone and inside a layer."""

from dataclasses import replace
from typing import Any

import numpy as np

from vklab.errors import Unsupported
from vklab.kernels.lanes import choose_lanes, possible_sizes
from vklab.kernels.layer import MoELayer
from vklab.kernels.layout import ceil_div
from vklab.kernels.names import is_user_shader
from vklab.kernels.resident import matrix_bytes
from vklab.moe import reference
from vklab.moe.accuracy import judge
from vklab.moe.formats import FORMATS
from vklab.moe.quantized import Quantized, quantize
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_weights
from vklab.workbench.battery.hints import gather_hint, product_hint
from vklab.workbench.battery.mismatch import find_mismatch
from vklab.workbench.battery.trial import Trial, WrongResult, case, expect

product_case = case("mul_mat_id")
_LARGEST_SPREADS = {"f16": 1e4, "q4_1": 1e4, "q5_1": 1e4, "q8_0": 1e6}  # of normal weights that a format can hold


def _expect_close(trial: Trial, result: np.ndarray, expected: np.ndarray) -> None:
    tolerance = trial.standard.tolerance
    fault = judge(result, expected, tolerance).fault
    if fault:
        raise WrongResult(fault, find_mismatch({"value": (result, expected)}, tolerance))


def check_product(trial: Trial, w: Quantized, x: np.ndarray, ids: Any) -> np.ndarray:
    """Run mul_mat_id, compare it with the reference, and return its result."""
    y = trial.product(w, x, ids)
    ids = np.asarray(ids)
    try:
        _expect_close(trial, y, reference.mul_mat_id(w, x, ids))
    except WrongResult as error:
        if error.mismatch and trial.variant and is_user_shader(trial.variant):
            error.hint = _hint(trial, w, x, ids, y, error.mismatch.wrong)
        raise
    return y


def _hint(trial: Trial, w: Quantized, x: np.ndarray, ids: np.ndarray, y: np.ndarray, wrong: np.ndarray) -> str:
    edit = trial.variant.edit
    if edit and "uint gather(" in edit.source.text and "include/ballot.glsl" in edit.source.text:
        return gather_hint(y)
    lanes = choose_lanes(trial.device.capabilities, trial.subgroup_size).size
    return product_hint(w, x, ids, y, wrong, lanes)


def check_layer(trial: Trial, spec: MoESpec, tokens: int) -> None:
    """Run a layer with random weights, and compare it with the reference."""
    weights = random_weights(spec)
    x = trial.normal(tokens, spec.d_model)
    _expect_close(trial, trial.layer(weights, x), reference.layer(weights, x))


def _small_weights(trial: Trial, experts: int = 4, spread: float = 1) -> Quantized:
    """33 rows are one more than a whole number of strips."""
    return trial.weights((experts, 33, trial.spec.d_model), spread=spread)


@product_case
def every_token_to_one_expert(trial: Trial) -> None:
    check_product(trial, _small_weights(trial), trial.inputs(2100), np.full((2100, 2), 3))


@product_case
def ragged_rows_and_columns(trial: Trial) -> None:
    for wanted, width in [("f16", 1), ("f16", 33), ("q8_0", 96), ("mxfp4", 2880)]:
        format = trial.format(wanted)
        block = FORMATS[format].block
        cols = ceil_div(width, block) * block
        ids = trial.rng.integers(3, size=(3, 1))
        check_product(trial, trial.weights((3, 33, cols), format), trial.normal(3, cols), ids)


@product_case
def tiles_one_short_full_and_one_over(trial: Trial) -> None:
    """One expert gets no token. The others get one less than, exactly, or one more than a tile of each size."""
    counts = [0] + [tile + offset for tile in (8, 16, 32, 64, 128) for offset in (-1, 0, 1)]
    ids = trial.rng.permutation(np.repeat(np.arange(len(counts)), counts)).reshape(-1, 2)
    check_product(trial, _small_weights(trial, len(counts)), trial.inputs(len(ids), 2), ids)


@product_case
def one_expert_twice_in_a_token(trial: Trial) -> None:
    check_product(trial, _small_weights(trial), trial.inputs(9, 2), np.full((9, 2), 3))


@product_case
def ids_out_of_range(trial: Trial) -> None:
    w = _small_weights(trial)
    x = trial.inputs(3)
    y = check_product(trial, w, x, [[0, -1], [-1, -1], [3, 1]])
    expect(not y[1].any() and not y[0, 1].any(), "an id of -1 did not give zeros")
    check_product(trial, w, x, np.full((3, 2), -1))
    try:
        check_product(trial, w, x, [[0, 1], [2, 3], [4, 0]])
    except ValueError as error:
        expect("[2, 0]" in str(error), f"the error does not name the position: {error}")
    else:
        raise WrongResult("an id past the last expert was accepted")


@product_case
def sums_beyond_f16(trial: Trial) -> None:
    """256 · 16 · 16 is 65,536, and the largest f16 is 65,504."""
    shape = (1, 33, 256)
    format = trial.format("f16")
    w = quantize(np.full(shape, 16), format) if FORMATS[format].can_encode else trial.weights(shape, format, 1000)
    y = check_product(trial, w, np.full((3, 256), 16), np.zeros((3, 1), int))
    if (w.dequantize() == 16).all():
        expect((y == 65536).all(), f"256 · 16 · 16 gave {y.flat[0]}")


@product_case
def values_beyond_f16(trial: Trial) -> None:
    ids = [[0], [1], [2]]
    spike = trial.inputs(3)
    spike[1, 5] = 1e5
    for x in (spike, 1e-9 * trial.inputs(3), 1e20 * trial.inputs(3)):
        check_product(trial, _small_weights(trial), x, ids)
    for spread in (1e-5, _LARGEST_SPREADS.get(trial.spec.weights, 5e4)):
        check_product(trial, _small_weights(trial, 3, spread), trial.inputs(3), ids)


@product_case
def values_beyond_f16_after_the_glu(trial: Trial) -> None:
    layer = MoELayer.random(trial.spec, device=trial.device)
    x = trial.inputs(4) * np.array([[1], [1], [1e3], [1e-6]], np.float32)
    x[1, 5] = 1e5
    for row, expected in zip(layer(x, **trial.choice), reference.layer(layer.weights, x), strict=True):
        _expect_close(trial, row[None], expected[None])


@product_case
def a_token_of_nan_stays_alone(trial: Trial) -> None:
    layer = MoELayer.random(trial.spec, device=trial.device)
    x = trial.inputs(4)
    expected = reference.layer(layer.weights, x)
    x[1, 5] = np.nan
    y = layer(x, **trial.choice)
    expect(np.isnan(y[1]).all(), "a token with a NaN came out as numbers")
    _expect_close(trial, y[[0, 2, 3]], expected[[0, 2, 3]])


@product_case
def biases_and_a_weight_on_the_input(trial: Trial) -> None:
    check_layer(trial, replace(trial.spec, expert_bias=True, weight_on_input=True), 4)


@product_case
def a_layer_with_k_above_the_subgroup_size(trial: Trial) -> None:
    top_k = choose_lanes(trial.device.capabilities, trial.subgroup_size).size + 1
    check_layer(trial, replace(trial.spec, experts=top_k + 2, top_k=top_k), 2)


@product_case
def weights_past_a_limit(trial: Trial) -> None:
    """Weights that are reached by address may pass the binding range, but none may pass one allocation."""
    w = _small_weights(trial, 64)
    x = trial.inputs(3)
    ids = np.full((3, 1), 63)
    size_bytes = matrix_bytes(trial.variant.layout, w.format, *w.shape)
    binding_bytes = size_bytes if trial.variant.is_standalone else size_bytes // 8
    check_product(trial.claiming(max_binding_bytes=binding_bytes), w, x, ids)
    try:
        check_product(trial.claiming(max_allocation_bytes=size_bytes - 1), w, x, ids)
    except Unsupported:
        return
    raise WrongResult("weights larger than one allocation were not refused")


@product_case
def too_many_workgroups(trial: Trial) -> None:
    check_product(
        trial.claiming(max_workgroups=7, max_workgroups_yz=7),
        _small_weights(trial, 16),
        trial.inputs(20),
        trial.rng.integers(16, size=(20, 2)),
    )


@product_case
def narrow_and_wide_subgroups(trial: Trial) -> str:
    """The narrowest and the widest size, emulated or real, other than the one that all the other cases run at."""
    if trial.subgroup_size:
        raise Unsupported(f"it did not run, since the subgroup size is fixed at {trial.subgroup_size}")
    capabilities = trial.device.capabilities
    usual = choose_lanes(capabilities).size
    possible = possible_sizes(capabilities)
    native = capabilities.native_subgroup_sizes
    tried = []
    refusal = "the device has no other"
    for size in sorted({possible[0], possible[-1], native[0], native[-1]} - {usual}):
        ids = trial.rng.integers(4, size=(70, 2))
        try:
            check_product(replace(trial, subgroup_size=size), _small_weights(trial), trial.inputs(70), ids)
        except Unsupported as error:
            refusal = str(error)
        else:
            tried.append(str(size))
    if not tried:
        raise Unsupported(f"it did not run at any other subgroup size than {usual}: {refusal}")
    return f"with subgroups of {' and '.join(tried)}"
