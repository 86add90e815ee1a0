"""The tunables that each variant starts from, as rules of the product's shape. `vklab tune` may find better.

The GPU rules were fitted on an H100, and scale with the number of compute units.
"""

import math

from vklab.kernels.launches import Product, Tunables, matrix_shape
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
    """As many invocations as the device holds at once: their number is what keeps loads in flight."""
    limits = product.capabilities
    if limits.kind == "cpu":
        return {"workgroup": 32, "row_pairs": 8, "in_flight": 1}
    per_unit = (product.tokens if product.sums_slots else product.pairs) * product.strips * 2 / limits.compute_units
    if not product.sums_slots:
        return {"workgroup": 256 if per_unit <= 6 else 128, "row_pairs": 4 if per_unit <= 12 else 8, "in_flight": 1}
    workgroup = min(512 if per_unit <= 4 else 256, limits.max_invocations)
    return {"workgroup": workgroup, "row_pairs": 4 if per_unit <= 6 else 8, "in_flight": 2 if per_unit <= 2 else 1}


def tiled(product: Product) -> Tunables:
    """A CPU is fastest when all lanes read the same input, and takes seconds to compile a wide tile."""
    if product.capabilities.kind == "cpu":
        widest = 16 if product.multiply_adds >= 5e7 else 8
        return {"workgroup": 32, "tile_tokens": _tile_tokens(product, 2, widest), "k_split": 1}
    k_split = min(4, product.lanes.hardware // 2)
    return {"workgroup": 128, "tile_tokens": _tile_tokens(product, 4, 16), "k_split": k_split}


def coopmat(product: Product) -> Tunables:
    m, n, _ = matrix_shape(product.capabilities)
    if product.capabilities.kind == "cpu":  # as fast as larger tiles, and compiled in a quarter of the time
        return {"tile_tokens": _tile_tokens(product, n, 32), "tile_rows": 64, "subgroups": 64 // m}
    tile_tokens = _tile_tokens(product, n, 64)
    subgroups = 4 if tile_tokens > 16 else 2
    return {"tile_tokens": tile_tokens, "tile_rows": 32 * subgroups, "subgroups": subgroups}


def _direct(
    tile_tokens: int, slices: int, row_split: int, k_split: int = 1, stage: int = 1, levels: int = 1
) -> Tunables:
    tile = {"tile_tokens": tile_tokens, "slices": slices, "row_split": row_split, "token_split": 1, "k_split": k_split}
    return tile | {"depth": 2, "stage": stage, "fill_levels": levels}


def _k_split(product: Product, most: int) -> int:
    return max(split for split in (1, 2, 3, 4, 5, 6, 8) if split <= most and product.steps % split == 0)


def _direct_dense(product: Product) -> Tunables:
    """The router's product has few outputs, so it finds its parallelism along K."""
    per_unit = product.tokens * product.strips / product.capabilities.compute_units
    if per_unit <= 32:
        return _direct(16, 1, 1, _k_split(product, 8))
    if per_unit <= 128:
        return _direct(16, 1, 2, _k_split(product, 5))
    if per_unit <= 1024:
        return _direct(32, 1, 4, _k_split(product, 3 if per_unit <= 320 else 1))
    return _direct(64, 2, 4)


def coopmat_direct(product: Product) -> Tunables:
    """Narrow tiles stream weights at the speed of memory. Wide ones dequantize less often, but are few and large."""
    if product.experts == 1 and product.matrices == 1 and product.format == "f16":
        return _direct_dense(product)
    rows, bits = product.pairs / product.experts, FORMATS[product.format].code_bits
    if rows <= 6.5:
        k_split = _k_split(product, 3) if product.steps >= 16 else 1
        k_split = 2 if k_split == 3 and product.steps % 2 == 0 else k_split
        return _direct(8, 2, 2, k_split) if k_split > 1 else _direct(8, 2, 4, stage=2)
    if rows <= 18:
        return _direct(16 if rows <= 11 else 24, 2, 4, stage=2)
    plenty = product.multiply_adds >= 6e7 * product.capabilities.compute_units
    if bits <= 6 and 28 < rows <= 42:
        return _direct(48, 2, 4, stage=2, levels=3)
    if plenty and bits <= 6 and rows > 42:
        return _direct(64, 4, 4, levels=4)
    if plenty and bits <= 16 and rows >= 96:
        return _direct(128, 2, 4, levels=4)
    if rows > 42 and (plenty or bits > 8):
        return _direct(64, 2, 4, stage=2, levels=2)
    if product.steps <= 8:
        return _direct(32, 2, 8, stage=2, levels=2)
    return _direct(32, 2, 4, stage=2 if bits <= 6 else 1, levels=2)
