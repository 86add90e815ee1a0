"""The variants by name. A name is looked up where it enters the API; from there on, the variant itself travels."""

from types import MappingProxyType
from typing import Any

from vklab.arguments import check_choice
from vklab.errors import Unsupported
from vklab.kernels import coopmat, fragments, halves, int8, matvec, router, standalone, tiled
from vklab.kernels.variant import BaseVariant, ProductVariant, Router

_VARIANTS: list[ProductVariant] = [
    standalone.Plain(),
    matvec.Naive(),
    matvec.MatVec(),
    matvec.FusedMatVec(),
    *map(tiled.Tiled, tiled.Tiled.TECHNIQUES),
    coopmat.CoopMat(),
    fragments.DirectCoopMat(),
    fragments.StreamCoopMat(),
    halves.TiledF16(),
    int8.TiledInt8(),
    int8.CoopMatInt8(),
]
_ROUTERS: list[Router] = [router.Fused(), router.Chain(), router.Plain()]
VARIANTS = MappingProxyType({variant.name: variant for variant in _VARIANTS})
ROUTERS = MappingProxyType({each.name: each for each in _ROUTERS})
RESERVED = (*VARIANTS, *ROUTERS, "vklab", "ggml", "torch", "floor")
USER_SHADERS: dict[str, BaseVariant] = {}  # those that `add_shader` or a `%%shader` cell gave a name


def named(op: str | None = None) -> dict[str, Any]:
    """vklab's own and then the user's, for one op or for both."""
    return {name: each for name, each in {**VARIANTS, **ROUTERS, **USER_SHADERS}.items() if op in (None, each.op)}


def find(argument: str, given: Any, op: str | None = None, in_process: bool = False) -> Any:
    """The variant that an argument stands for. None stays None.

    A shader that the workbench knows by name is promised a child process, so `in_process` refuses it.
    """
    if given is None:
        return None
    if isinstance(given, BaseVariant) and op in (None, given.op):
        return check_own_name(given)
    check_choice(argument, given, known := named(op))
    if in_process and given in USER_SHADERS:
        raise Unsupported(
            f"{given} runs only in a child process: use it in measure, sweep, compare, tune or the playground."
        )
    return known[given]


def check_own_name(variant: BaseVariant) -> BaseVariant:
    if variant.digest and variant.name in RESERVED:
        raise ValueError(f"the name {variant.name!r} is one of vklab's own; choose another")
    return variant
