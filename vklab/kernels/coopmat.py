"""Sorted tiles on cooperative matrices, with f16 operands. The defaults were fitted on an H100."""

from vklab.gpu.capabilities import Capabilities
from vklab.kernels.halves import OnHalfTiles, half_tile
from vklab.kernels.layout import STRIP, ceil_div
from vklab.kernels.product import Launch, Pace, Product, Tunables, require
from vklab.kernels.tiled import tile_tokens_for


def matrix_shape(capabilities: Capabilities) -> tuple[int, int, int]:
    """The device's largest cooperative matrix that divides a strip and a step."""
    require(capabilities.matrix_shapes, "the device has no f16 cooperative matrices")
    usable = [
        (m, n, k) for m, n, k in capabilities.matrix_shapes if m in (8, 16) and n in (8, 16, 32) and k in (8, 16, 32)
    ]
    require(usable, f"none of the device's matrix shapes {capabilities.matrix_shapes} divides a strip of 16 rows")
    return max(usable)


def require_whole_matrices(product: Product, tunables: Tunables, m: int, n: int) -> None:
    own = " or ".join(map(str, product.capabilities.native_subgroup_sizes))
    is_native = product.lanes.mode == "native"
    require(is_native, f"cooperative matrices run only at the device's own subgroup size, {own}")
    tile_tokens, rows, subgroups = tunables["tile_tokens"], tunables["tile_rows"], tunables["subgroups"]
    require(tile_tokens % n == 0, f"a tile of {tile_tokens} tokens is no multiple of the matrix's {n}")
    require(rows % (subgroups * m) == 0, f"{rows} rows do not divide among {subgroups} subgroups in matrices of {m}")


def _distrust(limits: Capabilities) -> str:
    """The devices on which ggml switches cooperative matrices off, though their drivers offer them."""
    if limits.vendor == "intel" and limits.min_subgroup_size < 16:
        return "ggml has found cooperative matrices slower than plain arithmetic on Intel's GPUs before Xe2"
    if limits.vendor == "amd" and limits.driver.startswith("AMD") and not limits.mixed_dots:
        return "AMD's own drivers offer cooperative matrices on GPUs before RDNA3, which have no matrix units"
    return "not every Adreno that offers cooperative matrices has matrix units" * ("Adreno" in limits.name)


class OnMatrixUnits(OnHalfTiles):
    on_matrix_units = True

    def objection(self, product: Product) -> str:
        if product.capabilities.on_cpu:
            return "a CPU only emulates matrix units, and is faster in plain f32"
        return _distrust(product.capabilities) or super().objection(product)


class CoopMat(OnMatrixUnits):
    name, main_file = "coopmat", "matmul/coopmat.comp"
    technique = "Sorted tiles on cooperative matrices of the device's shape, staged through shared memory."
    tunables = {"tile_tokens": (8, 16, 32, 64, 128), "tile_rows": (32, 64, 128, 256), "subgroups": (1, 2, 4, 8)}
    pace, overhead_us, matrix_logits_from = Pace(20e3, 28e3, 430e3), 15.0, 1 << 29

    def defaults(self, product: Product) -> Tunables:
        m, n, _ = matrix_shape(product.capabilities)
        if product.capabilities.on_cpu:  # as fast as larger tiles, and compiled in a quarter of the time
            return {"tile_tokens": tile_tokens_for(product, n, 32), "tile_rows": 64, "subgroups": 64 // m}
        if product.capabilities.vendor == "intel":  # one matrix of rows for each subgroup, to fit in its registers
            tile_tokens = tile_tokens_for(product, n, 64 if n > 8 and product.registers >= 128 else max(n, 16))
            return {"tile_tokens": tile_tokens, "tile_rows": 8 * m, "subgroups": 8}
        tile_tokens = tile_tokens_for(product, n, 64)
        subgroups = 4 if tile_tokens > 16 else 2
        return {"tile_tokens": tile_tokens, "tile_rows": 32 * subgroups, "subgroups": subgroups}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        m, n, k = matrix_shape(product.capabilities)
        rows, subgroups = tunables["tile_rows"], tunables["subgroups"]
        require_whole_matrices(product, tunables, m, n)
        strips = rows // STRIP // product.matrices
        staging = (rows + tunables["tile_tokens"]) * 9
        constants = half_tile(product, subgroups * product.lanes.size, tunables, strips, staging, n)
        constants |= {"GROUP_STRIPS": strips, "SUBGROUPS": subgroups, "M": m, "N": n, "K": k}
        return Launch(ceil_div(product.strips, strips), constants)
