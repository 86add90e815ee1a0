"""Cooperative matrices that the shader fills lane by lane, as only NVIDIA's allow. Fitted on an H100."""

from vklab.errors import Unsupported
from vklab.kernels.coopmat import OnMatrixUnits
from vklab.kernels.halves import half_tile
from vklab.kernels.layout import ceil_div
from vklab.kernels.product import Launch, Pace, Product, Tunables, require
from vklab.kernels.variant import Kernel
from vklab.moe.formats import FORMATS


def _tile(tile_tokens: int, slices: int, row_split: int, k_split: int = 1, stage: int = 1, levels: int = 1) -> Tunables:
    tile = {"tile_tokens": tile_tokens, "slices": slices, "row_split": row_split, "token_split": 1, "k_split": k_split}
    return tile | {"depth": 2, "stage": stage, "fill_levels": levels}


def _k_split(product: Product, most: int) -> int:
    return max(split for split in (1, 2, 3, 4, 5, 6, 8) if split <= most and product.steps % split == 0)


class _OnFragments(OnMatrixUnits):
    """The Python side of shaders/include/fragments.glsl."""

    plugs = (("fragments.glsl", "include/fragments.glsl"),)
    matrix_logits_from = 3 << 24

    @staticmethod
    def fragment_constants(product: Product) -> dict[str, int]:
        order = product.capabilities.fragment_order
        require(order, "it needs 16×8×16 cooperative matrices laid out in registers as on NVIDIA's GPUs")
        own = product.capabilities.subgroup_size  # at which that layout was probed
        require(product.lanes.size == own, f"it runs only at the device's own subgroup size, {own}")
        orders = {"WEIGHT_ORDER": order[:8], "SUM_ORDER": order[8:]}
        return {name: sum(index << 3 * place for place, index in enumerate(each)) for name, each in orders.items()}


class DirectCoopMat(_OnFragments):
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
    pace, overhead_us = Pace(25e3, 38e3, 560e3), 10.5

    def defaults(self, product: Product) -> Tunables:
        """Narrow tiles stream weights at the speed of memory. Wide ones dequantize less often, but are few."""
        if product.experts == 1 and product.matrices == 1 and product.format == "f16":
            return self._dense_defaults(product)
        rows, bits = product.slots / product.experts, FORMATS[product.format].code_bits
        if rows <= (18 if bits <= 6 else 11):
            return self._narrow_defaults(product, 8 if rows <= 6.5 else 16 if rows <= 11 else 24)
        plenty, lone = product.multiply_adds >= 6e7 * product.capabilities.compute_units, product.matrices == 1
        if bits <= 6 and 28 < rows <= 42:
            return _tile(48, 2, 4, stage=2, levels=3)
        if plenty and rows > 42 and FORMATS[product.format].coarse_bytes and product.steps >= 16 and lone:
            return _tile(128, 2, 4, levels=4)  # two levels of scales make dequantizing dear
        if plenty and bits <= 6 and rows > 42:
            return _tile(64, 4, 4, levels=4)
        if plenty and bits <= 16 and rows >= 96:
            return _tile(128, 2, 4, levels=4)
        if rows > 42 and (plenty or bits > 8):
            return _tile(64, 2, 4, stage=2, levels=2)
        if rows >= 96 and bits == 8 and not lone:
            return _tile(48, 4, 4, levels=3)
        if product.steps <= 8:
            return _tile(32, 2, 8, stage=2, levels=2)
        return _tile(32, 2, 4, stage=2 if bits <= 6 else 1, levels=2)

    def configure(self, product: Product, tunables: Tunables | None = None) -> Kernel:
        """The defaults leave little room. Where `tunables` do not fit with them, the rest come from a plain tile."""
        try:
            return super().configure(product, tunables)
        except Unsupported:
            if not tunables:
                raise
        return super().configure(product, {**_tile(32, 2, 4), **tunables})

    @staticmethod
    def _narrow_defaults(product: Product, tile_tokens: int) -> Tunables:
        """Memory is kept busy only if each compute unit has a dozen subgroups. Few active experts get there along K."""
        subgroups = product.active_experts * product.strips * product.matrices / 2 / product.capabilities.compute_units
        least = 2 if tile_tokens == 8 and product.steps >= 16 else 1
        most = min(8 if tile_tokens == 8 else 2, product.steps // 8, product.largest_workgroup // 64)
        splits = [split for split in (1, 2, 3, 4, 5, 8) if least <= split <= most and product.steps % split == 0] or [1]
        k_split = next((split for split in splits if subgroups * split >= 12), splits[-1])
        levels = 3 if tile_tokens == 24 else 1
        tile = _tile(tile_tokens, 2, 2, k_split) if k_split > 1 else _tile(tile_tokens, 2, 4, stage=2, levels=levels)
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
            return _tile(32, 2, 2 if per_unit <= 320 else 4, _k_split(product, 3 if per_unit <= 320 else 2))
        return _tile(128, 2, 4)

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        constants = self.fragment_constants(product)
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
        constants |= {name.upper(): value for name, value in tunables.items() if name != "slices"}
        constants |= half_tile(product, workgroup, tunables, strips, staging, 8 * token_split)
        has_registers = slices * tile_tokens <= 128 and workgroup <= 128  # to spare, for pinned loads
        constants |= {"OWN_STRIPS": own_strips, "PINS_LOADS": has_registers}
        return Launch(ceil_div(product.strips, strips), constants)


class StreamCoopMat(_OnFragments):
    name, main_file = "coopmat_stream", "matmul/coopmat_stream.comp"
    technique = "Narrow tiles on cooperative matrices, whose subgroups share out a row and stream it with no barrier."
    tunables = {"tile_tokens": (8, 16), "k_split": (1, 2, 3, 4, 5, 6, 7, 8, 12, 16), "in_flight": (1, 2, 3, 4)}
    pace, overhead_us = Pace(26.5e3, 40e3, 260e3), 8.5

    def defaults(self, product: Product) -> Tunables:
        """Memory is kept busy only if each compute unit has some thirty subgroups. Few experts get there along K."""
        rows, steps = product.slots / product.experts, product.steps
        tile_tokens = 8 if rows <= 6.5 else 16
        tiles = product.active_experts * max(1, rows / tile_tokens)
        is_sparse = tiles * product.strips * product.matrices / 2 < 8 * product.capabilities.compute_units
        in_flight = 2 if FORMATS[product.format].code_bits <= 6 and steps % 16 == 0 and steps >= 32 else 1
        k_split = max(1, min(8 if is_sparse and steps >= 64 else 3 if steps % 6 == 3 else 4, steps // 4))
        return {"tile_tokens": tile_tokens, "k_split": k_split, "in_flight": in_flight}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        constants = self.fragment_constants(product)
        tile_tokens, k_split, in_flight = tunables["tile_tokens"], tunables["k_split"], tunables["in_flight"]
        require(product.steps % in_flight == 0, f"in_flight={in_flight} does not divide a row's {product.steps} steps")
        require(k_split * in_flight <= product.steps, f"{product.steps} steps are too few for k_split={k_split}")
        product.require_room(32 * k_split, 160 * k_split * tile_tokens)
        constants |= {"WORKGROUP": 32 * k_split, "TILE_TOKENS": tile_tokens, "IN_FLIGHT": in_flight, "PINS_LOADS": True}
        return Launch(product.strips * product.matrices // 2, constants)
