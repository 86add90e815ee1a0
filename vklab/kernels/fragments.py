"""coopmat_direct and coopmat_stream: cooperative matrices that the shader fills lane by lane, as only NVIDIA's allow.

The thresholds in their heuristics were fitted on an H100.
"""

from dataclasses import dataclass, replace

from vklab.errors import Unsupported
from vklab.gpu.shader import Shader
from vklab.gpu.steps import Dispatch
from vklab.kernels.coopmat import objection_to_matrices
from vklab.kernels.gather import objection_to_tiles, require_gather, tile_count
from vklab.kernels.jobs import ProductJob, Scratch
from vklab.kernels.layout import ceil_div
from vklab.kernels.operands import (
    ROUND_BYTES,
    half_step,
    require_invocation_per_strip,
    require_subnormal_halves,
    round_tokens,
)
from vklab.kernels.product import Launch, Pace, Product, Tunables, require
from vklab.kernels.variant import Kernel, ProductVariant
from vklab.moe.formats import FORMATS

PLUGS = (("fragments.glsl", "include/fragments.glsl"),)  # the tests plug in an emulation
_LANES = 32
_FRAGMENT_TOKENS = 8
_MOST_TOKENS_FOR_ONE_FRAGMENT = 6.5  # for each expert, on average; the busy ones then still fit in one tile


class _OnFragments(ProductVariant):
    """What the two variants share."""

    operands = "f16"
    gather = "sorted"
    matrix_logits_from = 3 << 24
    plain_tile: "DirectTile | StreamTile"  # fills in for the defaults where a user's tunables clash with them

    def require(self, product: Product) -> None:
        capabilities = product.capabilities
        require_gather(self, product)
        require(capabilities.matrix_shapes, capabilities.why_no_matrices)
        require(
            capabilities.fragment_order,
            "it needs 16×8×16 cooperative matrices laid out in registers as on NVIDIA's GPUs",
        )
        require_subnormal_halves(capabilities)
        probed_size = capabilities.subgroup_size
        require(product.lanes.size == probed_size, f"it runs only at the device's own subgroup size, {probed_size}")

    def configure(self, product: Product, tunables: Tunables | None = None) -> Kernel:
        """The defaults leave little room. Where `tunables` do not fit with them, the rest come from the plain tile."""
        try:
            return super().configure(product, tunables)
        except Unsupported:
            if not tunables:
                raise
        return super().configure(product, {**vars(self.plain_tile), **tunables})

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        return [half_step(kernel, job)]


def _order_constants(product: Product) -> dict[str, int]:
    """The probed order of the elements, as include/fragments.glsl takes it: three bits for each."""

    def packed(indices: tuple[int, ...]) -> int:
        return sum(index << 3 * place for place, index in enumerate(indices))

    order = product.capabilities.fragment_order
    return {"WEIGHT_ORDER": packed(order[:8]), "SUM_ORDER": packed(order[8:])}


@dataclass(frozen=True, kw_only=True)
class DirectTile:
    """A workgroup has row_split × token_split × k_split subgroups."""

    tile_tokens: int
    slices: int = 2  # the strips that one subgroup multiplies, of gate and up together
    row_split: int = 4  # subgroups that share out the rows
    token_split: int = 1  # subgroups that share out the tokens
    k_split: int = 1  # subgroups that share out the columns
    depth: int = 2  # the steps of weights that a subgroup holds: one in use, and the others being loaded
    stage: int = 1  # a subgroup's steps between two barriers
    fill_levels: int = 1  # copies of the main loop, so that a tile that is partly full does less work
    pinned: int = 1  # 1 starts the loads a step ahead of their use, which takes registers; 0 leaves it to the compiler


class DirectCoopMat(_OnFragments):
    name = "coopmat_direct"
    technique = "Sorted tiles on cooperative matrices, with weights dequantized straight into their registers."
    main_file = "matmul/coopmat_direct.comp"
    tunables = {
        "tile_tokens": (8, 16, 24, 32, 48, 64, 80, 96, 128),
        "slices": (1, 2, 3, 4),
        "row_split": (1, 2, 4, 8, 12, 16),
        "token_split": (1, 2),
        "k_split": (1, 2, 3, 4, 5, 6, 8),
        "depth": (2, 3, 4),
        "stage": (1, 2, 3, 4),
        "fill_levels": (1, 2, 3, 4),
        "pinned": (0, 1),
    }
    plain_tile = DirectTile(tile_tokens=32)
    pace = Pace(bytes_per_us=25e3, dequantized_weights_per_us=38e3, multiply_adds_per_us=560e3, overhead_us=10.5)

    def objection(self, product: Product) -> str:
        return objection_to_matrices(product) or objection_to_tiles(product)

    def defaults(self, product: Product) -> DirectTile:
        """Narrow tiles stream weights at the speed of memory. Wide ones dequantize less often, but are few."""
        is_router = product.experts == 1 and product.matrices == 1 and product.format == "f16"
        if is_router:
            return _router_tile(product)
        most_for_narrow = 18 if product.code_bits <= 6 else 11
        if product.tokens_per_expert <= most_for_narrow:
            return _narrow_tile(product)
        if product.tokens_per_expert <= 42:
            return _medium_tile(product)
        return _wide_tile(product)

    def launch(self, product: Product, tile: DirectTile) -> Launch:
        k_split = tile.k_split
        slices = tile.slices * tile.row_split
        require(slices % product.matrices == 0, "slices × row_split must be even, for as many strips of gate as of up")
        require(tile.depth % tile.stage == 0, "stage must divide depth")
        require(product.steps % k_split == 0, f"k_split={k_split} does not divide a row's {product.steps} steps of 64")
        least_tokens = _FRAGMENT_TOKENS * tile.token_split
        require(tile.tile_tokens % least_tokens == 0, "tile_tokens must be a multiple of 8 × token_split")
        require(
            tile.tile_tokens >= least_tokens * tile.fill_levels,
            "tile_tokens must be at least 8 × token_split × fill_levels",
        )
        require(tile.slices * tile.tile_tokens // tile.token_split <= 320, "the sums would not fit in registers")
        workgroup = _LANES * tile.row_split * tile.token_split * k_split
        strips = slices // product.matrices
        require_invocation_per_strip(product, strips, workgroup)
        # A ring of two stages loads one of them at once, if the row has whole stages.
        loads_stages = tile.depth == 2 * tile.stage and product.steps % (k_split * tile.stage) == 0
        constants = {
            **_order_constants(product),
            "WORKGROUP": workgroup,
            "TILE_TOKENS": tile.tile_tokens,
            "OWN_SLICES": tile.slices,
            "ROW_SPLIT": tile.row_split,
            "TOKEN_SPLIT": tile.token_split,
            "K_SPLIT": k_split,
            "DEPTH": tile.depth,
            "STAGE": tile.stage,
            "FILL_LEVELS": tile.fill_levels,
            "BURST": tile.stage if loads_stages else 1,
            "PINS_LOADS": bool(tile.pinned),
        }
        shader = Shader(self.main_file, plugs=PLUGS)
        constants["ROUND_TOKENS"] = round_tokens(product, shader, constants, least_tokens, ROUND_BYTES)
        return Launch(shader, ceil_div(product.strips, strips) * tile_count(product, tile.tile_tokens), constants)


def _narrow_tile(product: Product) -> DirectTile:
    """For a few tokens an expert, where reading the weights is all that takes time."""
    if product.tokens_per_expert <= _MOST_TOKENS_FOR_ONE_FRAGMENT:
        tile_tokens = 8
    elif product.tokens_per_expert <= 11:
        tile_tokens = 16
    else:
        tile_tokens = 24
    k_split = _narrow_k_split(product, tile_tokens)
    # A subgroup with a long way to go along K gains from more loads in flight, if they fit in its registers.
    has_long_way = product.code_bits <= 4 and product.steps // k_split >= 32
    if has_long_way and tile_tokens <= 16:
        pinned = int(tile_tokens == 8 or _has_cheap_cells(product))  # the others have no registers left for it
        if tile_tokens == 16 and k_split == 1:
            return DirectTile(tile_tokens=16, depth=4, stage=2, fill_levels=2, pinned=pinned)
        row_split = 2 if tile_tokens == 8 and k_split > 1 else 4
        return DirectTile(
            tile_tokens=tile_tokens, row_split=row_split, k_split=k_split, depth=4, stage=2, pinned=pinned
        )
    if k_split > 1:
        return _pinned_if_small(DirectTile(tile_tokens=tile_tokens, row_split=2, k_split=k_split))
    if tile_tokens <= 16:
        return DirectTile(tile_tokens=tile_tokens, stage=2)
    if not _has_cheap_cells(product):  # eight subgroups share the staging, which saves registers
        tile = DirectTile(tile_tokens=24, row_split=8, stage=2, fill_levels=3)
        return replace(tile, depth=4, pinned=0) if has_long_way else tile
    if has_long_way and product.steps % 2:  # stages of two do not divide such a row
        return DirectTile(tile_tokens=24, slices=4 if product.strips % 3 else 3, fill_levels=3, pinned=0)
    return DirectTile(tile_tokens=24, stage=2, fill_levels=3)


def _has_cheap_cells(product: Product) -> bool:
    """Four bits a code and one level of scales. Such cells take few registers, which leaves room for more strips."""
    return product.code_bits <= 4 and FORMATS[product.format].coarse_bytes == 0


def _narrow_k_split(product: Product, tile_tokens: int) -> int:
    """Memory is kept busy only if each compute unit has a dozen subgroups. Few active experts get there along K."""
    if tile_tokens == 8:
        is_long_row = product.steps >= 16
    else:
        is_long_row = tile_tokens == 16 and product.steps >= 64 and _has_cheap_cells(product)
    least = 2 if is_long_row else 1
    most = min(8 if tile_tokens == 8 else 2, product.steps // 8, product.largest_workgroup // 64)
    splits = [split for split in (1, 2, 3, 4, 5, 8) if least <= split <= most and product.steps % split == 0]
    unsplit_subgroups = product.active_experts * product.strips * product.matrices / 2
    subgroups_per_unit = unsplit_subgroups / product.capabilities.compute_units
    for split in splits:
        if subgroups_per_unit * split >= 12:
            return split
    return max(splits, default=1)


def _medium_tile(product: Product) -> DirectTile:
    """For a few dozen tokens an expert."""
    if product.code_bits <= 6 and product.tokens_per_expert > 28:
        # Small codes are dear to dequantize, so a busy expert should still need only one tile.
        return DirectTile(tile_tokens=48, depth=4, stage=2, fill_levels=3)
    return _tile_of_32(product)


def _wide_tile(product: Product) -> DirectTile:
    """For many tokens an expert: the widest tile that still leaves every compute unit enough workgroups."""
    bits = product.code_bits
    has_full_tiles = product.tokens_per_expert >= 96
    has_plenty_of_work = product.multiply_adds >= 6e7 * product.capabilities.compute_units
    if has_plenty_of_work and bits <= 6:
        return _wide_tile_for_small_codes(product)
    if bits <= 16 and has_full_tiles and has_plenty_of_work:
        if bits == 8 and product.steps <= 8:  # short rows give a workgroup little to do, so it takes more of them
            return DirectTile(tile_tokens=64, slices=4, fill_levels=4, pinned=0)
        would_spill = bits == 8 and product.matrices == 2  # with four copies of the main loop
        return DirectTile(tile_tokens=128, fill_levels=2 if would_spill else 4, pinned=0)
    if has_plenty_of_work or bits > 8:  # float weights are large, so they are worth reading less often
        return DirectTile(tile_tokens=64, stage=2, fill_levels=2)
    if bits == 8 and has_full_tiles:
        if product.matrices == 1:
            return DirectTile(tile_tokens=128, fill_levels=4, pinned=0)
        return DirectTile(tile_tokens=48, slices=4, fill_levels=3, pinned=0)
    return _tile_of_32(product)  # wider tiles would be too few


def _wide_tile_for_small_codes(product: Product) -> DirectTile:
    """They are the dearest to dequantize, so an expert should need few tiles."""
    # Half the experts would overflow a tile of 64, and be dequantized twice.
    saves_a_tile = 56 <= product.tokens_per_expert <= 68
    # A compute unit holds two workgroups. If tiles of 128 fill them once, each overflow starts a second wave.
    workgroups_of_128 = product.slots / 128 * product.strips * product.matrices / 8
    fills_one_wave = workgroups_of_128 <= 2 * product.capabilities.compute_units
    fits_three_strips = _has_cheap_cells(product) and product.strips % 3 == 0
    if saves_a_tile and fits_three_strips:
        return DirectTile(tile_tokens=80, slices=3, fill_levels=4 if product.matrices == 2 else 3)
    if saves_a_tile or fills_one_wave:
        return DirectTile(tile_tokens=80, stage=2, fill_levels=4)
    if fits_three_strips:
        return DirectTile(tile_tokens=96, slices=3, fill_levels=4, pinned=0)
    if product.matrices == 2 and not _has_cheap_cells(product):  # four strips of these would spill registers
        return DirectTile(tile_tokens=128, fill_levels=4, pinned=0)
    return DirectTile(tile_tokens=64, slices=4, fill_levels=4, pinned=0)


def _tile_of_32(product: Product) -> DirectTile:
    if product.steps <= 8:  # short rows give a workgroup little to do, so it takes more of them
        return DirectTile(tile_tokens=32, row_split=8, stage=2, fill_levels=2, pinned=0)
    return DirectTile(tile_tokens=32, stage=2 if product.code_bits <= 8 else 1, fill_levels=2)


def _router_tile(product: Product) -> DirectTile:
    """The router's product has few outputs. The fewer they are, the more of its parallelism lies along K."""

    def k_split_up_to(most: int) -> int:
        return max(split for split in (1, 2, 3, 4, 5, 6, 8) if split <= most and product.steps % split == 0)

    strips_per_unit = product.tokens * product.strips / product.capabilities.compute_units
    if strips_per_unit <= 32:
        tile = DirectTile(tile_tokens=16, slices=1, row_split=1, k_split=k_split_up_to(8))
    elif strips_per_unit <= 128:
        tile = DirectTile(tile_tokens=16, slices=1, row_split=2, k_split=k_split_up_to(5))
    elif strips_per_unit <= 320:
        tile = DirectTile(tile_tokens=32, row_split=2, k_split=k_split_up_to(3))
    elif strips_per_unit <= 1024:
        tile = DirectTile(tile_tokens=32, k_split=k_split_up_to(2))
    else:
        return DirectTile(tile_tokens=128, pinned=0)
    return _pinned_if_small(tile)


def _pinned_if_small(tile: DirectTile) -> DirectTile:
    """With more than four subgroups, the registers that pinning takes would soon cost a whole workgroup."""
    return tile if tile.row_split * tile.k_split <= 4 else replace(tile, pinned=0)


@dataclass(frozen=True, kw_only=True)
class StreamTile:
    """A workgroup takes two strips, of gate and up together."""

    tile_tokens: int
    k_split: int  # its subgroups, which share out the columns
    in_flight: int  # the steps that a subgroup loads before it uses any


class StreamCoopMat(_OnFragments):
    name = "coopmat_stream"
    technique = "Narrow tiles on cooperative matrices, whose subgroups share out a row and stream it with no barrier."
    main_file = "matmul/coopmat_stream.comp"
    tunables = {"tile_tokens": (8, 16), "k_split": (1, 2, 3, 4, 5, 6, 7, 8, 12, 16), "in_flight": (1, 2, 3, 4)}
    plain_tile = StreamTile(tile_tokens=8, k_split=1, in_flight=1)
    pace = Pace(bytes_per_us=26.5e3, dequantized_weights_per_us=40e3, multiply_adds_per_us=260e3, overhead_us=7.8)

    def objection(self, product: Product) -> str:
        if product.multiply_adds >= 1e8:  # then even for one token, the matrix units save more than the sort costs
            return objection_to_matrices(product)
        return objection_to_matrices(product) or objection_to_tiles(product)

    def defaults(self, product: Product) -> StreamTile:
        tile_tokens = 8 if product.tokens_per_expert <= _MOST_TOKENS_FOR_ONE_FRAGMENT else 16
        k_split = _stream_k_split(product, tile_tokens)
        k_split = max(1, min(k_split, product.steps // 4))  # each subgroup gets at least four steps
        return StreamTile(tile_tokens=tile_tokens, k_split=k_split, in_flight=_steps_in_flight(product, k_split))

    def launch(self, product: Product, tile: StreamTile) -> Launch:
        steps = product.steps
        require(steps % tile.in_flight == 0, f"in_flight={tile.in_flight} does not divide a row's {steps} steps")
        require(tile.k_split * tile.in_flight <= steps, f"{steps} steps are too few for k_split={tile.k_split}")
        constants = {
            **_order_constants(product),
            "WORKGROUP": _LANES * tile.k_split,
            "TILE_TOKENS": tile.tile_tokens,
            "IN_FLIGHT": tile.in_flight,
            "PINS_LOADS": True,
        }
        grid = product.strips * product.matrices // 2 * tile_count(product, tile.tile_tokens)
        return Launch(Shader(self.main_file, plugs=PLUGS), grid, constants)


def _stream_k_split(product: Product, tile_tokens: int) -> int:
    """Memory is kept busy only if each compute unit has some thirty subgroups. Few experts get there along K."""
    steps = product.steps
    tiles = product.active_experts * max(1, product.tokens_per_expert / tile_tokens)
    workgroups_per_unit = tiles * product.strips * product.matrices / 2 / product.capabilities.compute_units
    is_cheap = _has_cheap_cells(product) and tile_tokens == 8  # such a workgroup takes few registers, and may be large
    if steps >= 192 and (workgroups_per_unit < 2 or (is_cheap and workgroups_per_unit > 4)):
        return 16
    if steps >= 64 and (workgroups_per_unit < 8 or is_cheap):
        return 8
    if steps <= 16 and is_cheap and workgroups_per_unit > 25:  # then a subgroup for each workgroup is enough
        return 1
    if steps % 6 == 3:  # an odd number of steps, which three subgroups share evenly
        return 3
    if product.code_bits == 8 and steps <= 24 and workgroups_per_unit > 9:  # with four, they would not all run at once
        return 2
    return 4


def _steps_in_flight(product: Product, k_split: int) -> int:
    """Small cells are small loads, so a subgroup keeps several in flight if it is alone or the row is long."""
    if k_split == 1 and product.steps % 2 == 0 and _has_cheap_cells(product):
        return 2
    if product.code_bits > 6 or product.steps < 32:
        return 1
    if product.steps % 16 == 0:
        return 2 if k_split < 16 or _has_cheap_cells(product) else 1
    return 3 if product.code_bits <= 4 and product.steps % (3 * k_split) == 0 else 1
