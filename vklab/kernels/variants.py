"""The variants, as data. Tests, sweeps, the tuner and the widgets all find them here."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from vklab.arguments import check_choice, check_int
from vklab.gpu.compiler import Shader
from vklab.kernels import defaults, launches
from vklab.kernels.launches import Launch, Product, Tunables, require, require_loops

_PAIRS_PER_TURN = {"serial": 1, "ballot": 2, "counted": 2, "sorted": 16}  # at least, while a gather scans the ids

ROUTERS = {
    "fused": "Scores, chooses and renormalises in one dispatch, a subgroup for each token.",
    "chain": "A dispatch for each of score, sort, take, sum, divide and scale.",
}


@dataclass(frozen=True)
class Variant:
    """One way to do mul_mat_id.

    Attributes:
        launch: Gives the grid and constants, or raises `Unsupported` with the condition that fails.
        tunables: The values that each tunable may take.
        gather: How tiles find their pairs: "serial", "ballot", "counted" or "sorted". Empty for a mat-vec.
        operands: The type that weights and activations are multiplied in. Sums are always f32.
        sum_shader: A form of the kernel that also adds up a token's slots. A variant that has one also routes.
    """

    name: str
    technique: str
    shader: Shader
    launch: Callable[[Product, Tunables], Launch]
    defaults: Callable[[Product], Tunables]
    tunables: Mapping[str, tuple[int, ...]]
    gather: str = ""
    operands: str = "f32"
    sum_shader: Shader | None = None


@dataclass(frozen=True)
class Kernel:
    """A variant made ready for one product."""

    variant: Variant
    product: Product
    tunables: Tunables
    launch: Launch


def check_tunables(variant: Variant, tunables: Tunables) -> None:
    for name, value in tunables.items():
        check_choice(f"a tunable of {variant.name}", name, variant.tunables)
        check_choice(name, check_int(name, value, 1, 1024), variant.tunables[name])


def configure(variant: Variant, product: Product, tunables: Tunables | None = None) -> Kernel:
    """`tunables` override the variant's defaults. Raises `Unsupported` if the device or the shape rules it out."""
    check_tunables(variant, tunables or {})
    if variant.gather in ("ballot", "counted"):
        require(product.capabilities.subgroup_ballot, "the device has no subgroup ballots")
    scanned = product.pairs // _PAIRS_PER_TURN[variant.gather] if variant.gather else 0
    require_loops(product.capabilities, scanned + 64 * product.steps * bool(variant.gather), variant.name)
    chosen = {**variant.defaults(product), **(tunables or {})}
    return Kernel(variant, product, chosen, variant.launch(product, chosen))


_NAIVE = Variant(
    "naive",
    "An invocation for each output walks its row alone.",
    Shader("matvec/naive.comp"),
    launches.naive,
    defaults.per_row,
    {"workgroup": (32, 64, 128, 256)},
)


def _tiled(gather: str, technique: str) -> Variant:
    shader = Shader("matmul/tiled.comp", plugs=(("gather.glsl", f"gather/{gather}.glsl"),))
    tunables = {"workgroup": (32, 64, 128, 256), "tile_tokens": (2, 4, 8, 16, 32, 64), "k_split": (1, 2, 4)}
    return Variant(
        f"tiled_{gather}", f"Tiles in f32. {technique}", shader, launches.tiled, defaults.tiled, tunables, gather
    )


VARIANTS = {
    variant.name: variant
    for variant in (
        _NAIVE,
        replace(
            _NAIVE,
            name="matvec",
            technique="mul_mat_vec_id: a subgroup shares two rows, with 16-byte loads and one reduction.",
            shader=Shader("matvec/subgroup.comp"),
            launch=launches.matvec,
        ),
        Variant(
            "matvec_fused",
            "A mat-vec with all loads in flight at once, that also does the top-k and the weighted sum.",
            Shader("matvec/strip.comp"),
            launches.matvec_strip,
            defaults.matvec_strip,
            {
                "workgroup": (32, 64, 128, 192, 256, 384, 512, 768, 1024),
                "row_pairs": (1, 2, 4, 8),
                "in_flight": (1, 2, 3, 4, 6, 8),
            },
            sum_shader=Shader("matvec/strip_sum.comp"),
        ),
        _tiled("serial", "Every invocation scans the id table for its expert's rows."),
        _tiled("ballot", "Each invocation tests one id, and ballots place the matches."),
        _tiled("counted", "As with ballots, but a pre-pass lets empty workgroups leave at once."),
        _tiled("sorted", "A pre-pass builds every expert's row list once."),
        Variant(
            "coopmat",
            "Sorted tiles on cooperative matrices of the device's shape, staged through shared memory.",
            Shader("matmul/coopmat.comp"),
            launches.coopmat,
            defaults.coopmat,
            {"tile_tokens": (8, 16, 32, 64, 128), "tile_rows": (32, 64, 128, 256), "subgroups": (1, 2, 4, 8)},
            "sorted",
            "f16",
        ),
        Variant(
            "coopmat_direct",
            "Sorted tiles on cooperative matrices, with weights dequantized straight into their registers.",
            Shader("matmul/coopmat_direct.comp", plugs=(("fragments.glsl", "include/fragments.glsl"),)),
            launches.coopmat_direct,
            defaults.coopmat_direct,
            {
                "tile_tokens": (8, 16, 24, 32, 48, 64, 80, 96, 128),
                "slices": (1, 2, 3, 4),
                "row_split": (1, 2, 4, 8, 12, 16),
                "token_split": (1, 2),
                "k_split": (1, 2, 3, 4, 5, 6, 8),
                "depth": (2, 3, 4),
                "stage": (1, 2, 3, 4),
                "fill_levels": (1, 2, 3, 4),
            },
            "sorted",
            "f16",
        ),
    )
}


def op_of(name: str) -> str:
    return "topk_moe" if name in ROUTERS else "mul_mat_id"
