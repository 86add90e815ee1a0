"""From a product and a variant's tunables to a grid and constants. What cannot work is refused here, uncompiled."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from vklab.errors import Unsupported
from vklab.gpu.capabilities import Capabilities
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import STEP, STRIP, ceil_div, padded

Tunables = Mapping[str, int]


@dataclass(frozen=True)
class Product:
    """One mul_mat_id to be run on one device."""

    capabilities: Capabilities
    lanes: Lanes
    format: str
    experts: int
    rows: int
    cols: int
    tokens: int
    top_k: int
    matrices: int = 1  # 2 for gate and up together
    repeats: int = 1  # how often one token may name the same expert
    sums_slots: bool = False  # the kernel also adds up each token's slots

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    @property
    def multiply_adds(self) -> int:
        return self.pairs * self.rows * self.cols

    @property
    def steps(self) -> int:
        return padded(self.cols) // STEP

    @property
    def strips(self) -> int:
        return padded(self.rows) // STRIP

    @property
    def active_experts(self) -> float:
        """How many experts get any token, on average, under uniform routing."""
        return self.experts * (1 - (1 - min(1, self.top_k / self.experts)) ** self.tokens)

    def sorted_tiles(self, tile_tokens: int) -> int:
        """The most tiles that any routing can need."""
        active = min(self.experts, self.pairs)
        return min(active + (self.pairs - active) // tile_tokens, self.experts * self.tiles_per_expert(tile_tokens))

    def tiles_per_expert(self, tile_tokens: int) -> int:
        return ceil_div(self.tokens * self.repeats, tile_tokens)


@dataclass(frozen=True)
class Launch:
    """`workgroups` counts those of one tile for a kernel that gathers, and all of them otherwise."""

    workgroups: int
    constants: Mapping[str, int] = field(default_factory=dict)


def require(condition: object, reason: str) -> None:
    if not condition:
        raise Unsupported(reason)


def require_loops(capabilities: Capabilities, turns: int, what: str) -> None:
    limit = capabilities.max_loop_turns
    require(turns < limit, f"{what} may loop {turns:,} times, and this driver stops at {limit:,}; update Mesa")


def require_router_loops(capabilities: Capabilities, lanes: Lanes, experts: int, top_k: int) -> None:
    """Up to two passes of top_k rounds, each with three loops over a lane's padded experts and two reductions."""
    turns = 2 * top_k * (3 * ceil_div(2 * experts, lanes.size) + 2 * ceil_div(lanes.size, lanes.hardware) + 8)
    require_loops(capabilities, turns, "the fused router")


def _fit(product: Product, workgroup: int, shared_bytes: int) -> None:
    limits = product.capabilities
    require(
        workgroup <= limits.max_invocations, f"{workgroup} invocations are over the limit of {limits.max_invocations}"
    )
    require(
        shared_bytes <= limits.shared_bytes,
        f"{shared_bytes} bytes of shared memory are over the limit of {limits.shared_bytes}",
    )


def _emulation_bytes(product: Product, workgroup: int) -> int:
    return 56 * workgroup // product.lanes.hardware if product.lanes.mode == "emulated" else 0


def naive(product: Product, tunables: Tunables) -> Launch:
    constants = product.lanes.constants(tunables["workgroup"])
    _fit(product, constants["WORKGROUP"], 0)
    return Launch(ceil_div(product.pairs * padded(product.rows), constants["WORKGROUP"]), constants)


def matvec(product: Product, tunables: Tunables) -> Launch:
    constants = product.lanes.constants(tunables["workgroup"])
    _fit(product, constants["WORKGROUP"], _emulation_bytes(product, constants["WORKGROUP"]))
    teams = constants["WORKGROUP"] // product.lanes.size
    return Launch(ceil_div(product.pairs * padded(product.rows) // 2, teams), constants)


def matvec_strip(product: Product, tunables: Tunables) -> Launch:
    constants = product.lanes.constants(tunables["workgroup"])
    workgroup, row_pairs = constants["WORKGROUP"], tunables["row_pairs"]
    _fit(product, workgroup, 16 * workgroup + 16 + _emulation_bytes(product, workgroup))
    require(
        workgroup % max(4 * row_pairs, product.lanes.workgroup(1)) == 0,
        "the workgroup must hold whole subgroups and steps",
    )
    vectors = product.tokens if product.sums_slots else product.pairs
    constants |= {"ROW_PAIRS": row_pairs, "IN_FLIGHT": tunables["in_flight"]}
    return Launch(vectors * product.strips * 8 // row_pairs, constants)


def tiled(product: Product, tunables: Tunables) -> Launch:
    constants = product.lanes.constants(tunables["workgroup"])
    workgroup, tile_tokens, k_split = constants["WORKGROUP"], tunables["tile_tokens"], tunables["k_split"]
    _fit(product, workgroup, 516 * tile_tokens + workgroup + _emulation_bytes(product, workgroup))
    require(tile_tokens <= workgroup, f"a tile of {tile_tokens} tokens does not suit {workgroup} invocations")
    require(2 * k_split <= product.lanes.hardware, f"K cannot be split {k_split} ways in so narrow a subgroup")
    require(k_split <= tile_tokens, f"K cannot be split {k_split} ways in a tile of {tile_tokens} tokens")
    constants |= {"TILE_TOKENS": tile_tokens, "RUN_TOKENS": min(tile_tokens // 2, 8), "K_SPLIT": k_split}
    return Launch(ceil_div(product.strips, workgroup // k_split // 4 // product.matrices), constants)


def _half_tile(
    product: Product,
    workgroup: int,
    tile_tokens: int,
    strips: int,
    staging_vectors: int,
    least_round: int,
    k_split: int = 1,
) -> Launch:
    """What matmul/half_tile.glsl needs. Results leave in the largest rounds that cost no further shared memory."""
    slices = strips * product.matrices
    require(slices <= workgroup, f"{slices} strips need as many invocations")
    stride = k_split * slices * 5 | 1
    fitting = max(staging_vectors, 1400) // stride // least_round * least_round
    round_tokens = min(max(fitting, least_round), tile_tokens)
    _fit(product, workgroup, 16 * max(staging_vectors, round_tokens * stride) + 12 * tile_tokens + 4 * slices + 16)
    constants = {"WORKGROUP": workgroup, "TILE_TOKENS": tile_tokens, "ROUND_TOKENS": round_tokens}
    return Launch(ceil_div(product.strips, strips), constants)


def matrix_shape(capabilities: Capabilities) -> tuple[int, int, int]:
    """The device's largest cooperative matrix that divides a strip and a step."""
    require(capabilities.matrix_shapes, "the device has no f16 cooperative matrices")
    usable = [
        (m, n, k) for m, n, k in capabilities.matrix_shapes if m in (8, 16) and n in (8, 16, 32) and k in (8, 16, 32)
    ]
    require(usable, f"none of the device's matrix shapes {capabilities.matrix_shapes} divides a strip of 16 rows")
    return max(usable)


def _require_own_subgroups(product: Product) -> None:
    own = product.capabilities.subgroup_size
    require(product.lanes.size == own, f"cooperative matrices run only at the device's own subgroup size, {own}")


def coopmat(product: Product, tunables: Tunables) -> Launch:
    m, n, k = matrix_shape(product.capabilities)
    _require_own_subgroups(product)
    tile_tokens, rows, subgroups = tunables["tile_tokens"], tunables["tile_rows"], tunables["subgroups"]
    require(tile_tokens % n == 0, f"a tile of {tile_tokens} tokens is no multiple of the matrix's {n}")
    require(rows % (subgroups * m) == 0, f"{rows} rows do not divide among {subgroups} subgroups in matrices of {m}")
    strips = rows // STRIP // product.matrices
    launch = _half_tile(product, subgroups * product.lanes.size, tile_tokens, strips, (rows + tile_tokens) * 9, n)
    return Launch(
        launch.workgroups, {**launch.constants, "GROUP_STRIPS": strips, "SUBGROUPS": subgroups, "M": m, "N": n, "K": k}
    )


def coopmat_direct(product: Product, tunables: Tunables) -> Launch:
    require(product.capabilities.fragment_order, "the device has no 16×8×16 matrices in a lane order that it knows")
    _require_own_subgroups(product)
    tile_tokens, token_split, k_split = tunables["tile_tokens"], tunables["token_split"], tunables["k_split"]
    slices, stage = tunables["slices"], tunables["stage"]
    require(slices % product.matrices == 0, "a subgroup must hold as many strips of gate as of up")
    require(tunables["depth"] % stage == 0, "stage must divide depth")
    require(product.steps % k_split == 0, f"{product.steps} steps cannot be split {k_split} ways")
    require(
        tile_tokens % (8 * token_split * tunables["fill_levels"]) == 0,
        "each subgroup and fill level needs whole columns of 8 tokens",
    )
    require(slices * tile_tokens // token_split <= 320, "the sums would not fit in registers")
    workgroup, own_strips = 32 * tunables["row_split"] * token_split * k_split, slices // product.matrices
    staging = 2 * stage * k_split * tile_tokens * 9
    launch = _half_tile(
        product, workgroup, tile_tokens, own_strips * tunables["row_split"], staging, 8 * token_split, k_split
    )
    constants = {name.upper(): value for name, value in tunables.items()}
    order = product.capabilities.fragment_order
    constants["WEIGHT_ORDER"] = sum(index << 3 * place for place, index in enumerate(order[:8]))
    constants["SUM_ORDER"] = sum(index << 3 * place for place, index in enumerate(order[8:]))
    return Launch(launch.workgroups, {**constants, **launch.constants, "OWN_STRIPS": own_strips})
