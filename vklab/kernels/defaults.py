"""The tunables that each variant starts from, as rules of the product's shape. `vklab tune` may find better."""

import math

from vklab.kernels.launches import Product, Tunables, matrix_shape
from vklab.kernels.layout import ceil_div
from vklab.moe.formats import FORMATS


def next_power_of_two(value: float) -> int:
    return 1 << max(0, math.ceil(value) - 1).bit_length()


def _busy_rows(product: Product) -> float:
    """The rows that nearly every expert stays within under uniform routing: the mean and two deviations."""
    mean = product.pairs / product.experts
    return min(
        product.tokens * product.repeats, mean + 2 * math.sqrt(mean * max(0, 1 - product.top_k / product.experts))
    )


def _tile_tokens(product: Product, least: int, most: int) -> int:
    return min(max(next_power_of_two(_busy_rows(product)), least), most)


def per_row(product: Product) -> Tunables:
    return {"workgroup": 64}


def matvec_strip(product: Product) -> Tunables:
    if product.capabilities.kind == "cpu":
        return {"workgroup": 32, "row_pairs": 8, "in_flight": 1}
    steps = product.steps * (product.top_k if product.sums_slots else 1)
    row_pairs = 4 if product.sums_slots else 8
    most = 4 if FORMATS[product.format].code_bits * product.matrices <= 16 else 2
    return {"workgroup": 256, "row_pairs": row_pairs, "in_flight": min(most, ceil_div(steps * row_pairs, 64))}


def tiled(product: Product) -> Tunables:
    return {"workgroup": 128, "tile_tokens": _tile_tokens(product, 8, 32)}


def coopmat(product: Product) -> Tunables:
    tile_tokens = _tile_tokens(product, matrix_shape(product.capabilities)[1], 64)
    return {"tile_tokens": tile_tokens, "tile_rows": 128 if tile_tokens > 16 else 64, "subgroups": 4}


def coopmat_direct(product: Product) -> Tunables:
    tile_tokens = _tile_tokens(product, 8, 128)
    depth = 2 if tile_tokens <= 64 else 1
    return {
        "tile_tokens": tile_tokens,
        "slices": 2,
        "row_split": 8 if tile_tokens >= 64 else 4,
        "token_split": 1,
        "k_split": 1,
        "depth": depth,
        "stage": depth,
        "fill_levels": min(4, max(1, tile_tokens // 16)),
    }
