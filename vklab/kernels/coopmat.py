"""Sorted tiles on cooperative matrices, with f16 operands. The defaults were fitted on an H100."""

from vklab.gpu.capabilities import Capabilities
from vklab.kernels.halves import OnHalfTiles, half_tile
from vklab.kernels.layout import STRIP, ceil_div
from vklab.kernels.product import Launch, Pace, Product, Tunables, require
from vklab.kernels.tiled import tile_tokens_for
from vklab.moe.formats import FORMATS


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


class _OnMatrixUnits(OnHalfTiles):
    on_matrix_units = True

    def objection(self, product: Product) -> str:
        if product.capabilities.on_cpu:
            return "a CPU only emulates matrix units, and is faster in plain f32"
        return _distrust(product.capabilities) or super().objection(product)


class CoopMat(_OnMatrixUnits):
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


def _tile(tile_tokens: int, slices: int, row_split: int, k_split: int = 1, stage: int = 1, levels: int = 1) -> Tunables:
    tile = {"tile_tokens": tile_tokens, "slices": slices, "row_split": row_split, "token_split": 1, "k_split": k_split}
    return tile | {"depth": 2, "stage": stage, "fill_levels": levels}


def _k_split(product: Product, most: int) -> int:
    return max(split for split in (1, 2, 3, 4, 5, 6, 8) if split <= most and product.steps % split == 0)


class DirectCoopMat(_OnMatrixUnits):
    name, main_file = "coopmat_direct", "matmul/coopmat_direct.comp"
    technique = "Sorted tiles on cooperative matrices, with weights dequantized straight into their registers."
    tunables = {
        "tile_tokens": (8, 16, 24, 32, 48, 64, 80, 96, 128),
        "slices": (1, 2, 3, 4),
        "row_split": (1, 2, 4, 8, 12, 16),
        "token_split": (1, 2),
        "k_split": (1, 2, 3, 4, 5, 6, 8),
        "depth": (2, 3, 4),
        "stage": (1, 2, 3, 4),
        "fill_levels": (1, 2, 3, 4),
    }
    plugs = (("fragments.glsl", "include/fragments.glsl"),)
    pace, overhead_us, matrix_logits_from = Pace(25e3, 38e3, 560e3), 10.5, 1 << 24

    def defaults(self, product: Product) -> Tunables:
        """Narrow tiles stream weights at the speed of memory. Wide ones dequantize less often, but are few."""
        if product.experts == 1 and product.matrices == 1 and product.format == "f16":
            return self._dense_defaults(product)
        rows, bits = product.slots / product.experts, FORMATS[product.format].code_bits
        if rows <= 18:
            return self._narrow_defaults(product, 8 if rows <= 6.5 else 16 if rows <= 11 else 24)
        plenty = product.multiply_adds >= 6e7 * product.capabilities.compute_units
        if bits <= 6 and 28 < rows <= 42:
            return _tile(48, 2, 4, stage=2, levels=3)
        if plenty and rows > 42 and FORMATS[product.format].coarse_bytes and product.steps >= 16:
            return _tile(128, 2, 4, levels=4)  # two levels of scales make dequantizing dear
        if plenty and bits <= 6 and rows > 42:
            return _tile(64, 4, 4, levels=4)
        if plenty and bits <= 16 and rows >= 96:
            return _tile(128, 2, 4, levels=4)
        if rows > 42 and (plenty or bits > 8):
            return _tile(64, 2, 4, stage=2, levels=2)
        if product.steps <= 8:
            return _tile(32, 2, 8, stage=2, levels=2)
        return _tile(32, 2, 4, stage=2 if bits <= 6 else 1, levels=2)

    @staticmethod
    def _narrow_defaults(product: Product, tile_tokens: int) -> Tunables:
        """Memory is kept busy only if each compute unit has a dozen subgroups. Few active experts get there along K."""
        subgroups = product.active_experts * product.strips * product.matrices / 2 / product.capabilities.compute_units
        least = 2 if tile_tokens == 8 and product.steps >= 16 else 1
        most = min(8 if tile_tokens == 8 else 2, product.steps // 8, product.largest_workgroup // 64)
        splits = [split for split in (1, 2, 3, 4, 5, 8) if least <= split <= most and product.steps % split == 0] or [1]
        k_split = next((split for split in splits if subgroups * split >= 12), splits[-1])
        tile = _tile(tile_tokens, 2, 2, k_split) if k_split > 1 else _tile(tile_tokens, 2, 4, stage=2)
        # A subgroup with a long way to go along K gains from more loads in flight, if they fit in its registers.
        is_long = FORMATS[product.format].code_bits <= 4 and product.steps // k_split >= 32
        return (
            {**tile, "depth": 4, "stage": 2}
            if is_long and tile_tokens * k_split <= (64 if tile_tokens == 8 else 16)
            else tile
        )

    @staticmethod
    def _dense_defaults(product: Product) -> Tunables:
        """The router's product has few outputs, so it finds its parallelism along K."""
        per_unit = product.tokens * product.strips / product.capabilities.compute_units
        if per_unit <= 32:
            return _tile(16, 1, 1, _k_split(product, 8))
        if per_unit <= 128:
            return _tile(16, 1, 2, _k_split(product, 5))
        if per_unit <= 1024:
            return _tile(32, 1, 4, _k_split(product, 3 if per_unit <= 320 else 1))
        return _tile(64, 2, 4)

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        order = product.capabilities.fragment_order
        require(order, "it needs 16×8×16 cooperative matrices laid out in registers as on NVIDIA's GPUs")
        own = product.capabilities.subgroup_size  # at which that layout was probed
        require(product.lanes.size == own, f"it runs only at the device's own subgroup size, {own}")
        tile_tokens, token_split, k_split = tunables["tile_tokens"], tunables["token_split"], tunables["k_split"]
        slices, stage, row_split = tunables["slices"], tunables["stage"], tunables["row_split"]
        require(slices % product.matrices == 0, "slices must be even, to hold as many strips of gate as of up")
        require(tunables["depth"] % stage == 0, "stage must divide depth")
        require(product.steps % k_split == 0, f"k_split={k_split} does not divide a row's {product.steps} steps of 64")
        require(
            tile_tokens % (8 * token_split * tunables["fill_levels"]) == 0,
            "tile_tokens must be a multiple of 8 × token_split × fill_levels",
        )
        require(slices * tile_tokens // token_split <= 320, "the sums would not fit in registers")
        own_strips, staging = slices // product.matrices, 2 * stage * k_split * tile_tokens * 9
        workgroup, strips = 32 * row_split * token_split * k_split, own_strips * row_split
        constants = {name.upper(): value for name, value in tunables.items() if name != "slices"}
        constants |= half_tile(product, workgroup, tunables, strips, staging, 8 * token_split)
        constants["WEIGHT_ORDER"] = sum(index << 3 * place for place, index in enumerate(order[:8]))
        constants["SUM_ORDER"] = sum(index << 3 * place for place, index in enumerate(order[8:]))
        return Launch(ceil_div(product.strips, strips), constants | {"OWN_STRIPS": own_strips})
