"""The variants by name. A name is looked up where it enters the API; from there on, the variant itself travels."""

from types import MappingProxyType
from typing import Any

from vklab.arguments import check_choice
from vklab.errors import Unsupported
from vklab.kernels import coopmat, fragments, int8, matvec, router, standalone, tiled
from vklab.kernels.variant import BaseVariant, ProductVariant, Router

_VARIANTS: list[ProductVariant] = [
    standalone.Plain(),
    matvec.Naive(),
    matvec.MatVec(),
    matvec.FusedMatVec(),
    tiled.Tiled("serial"),
    tiled.Tiled("ballot"),
    tiled.Tiled("counted"),
    tiled.Tiled("sorted"),
    coopmat.CoopMat(),
    fragments.DirectCoopMat(),
    fragments.StreamCoopMat(),
    tiled.TiledF16(),
    int8.TiledInt8(),
    int8.CoopMatInt8(),
]
_ROUTERS: list[Router] = [router.FusedRouter(), router.ChainRouter(), router.PlainRouter()]
VARIANTS = MappingProxyType({each.name: each for each in _VARIANTS})
ROUTERS = MappingProxyType({each.name: each for each in _ROUTERS})
# No user's shader may have one of these names, which charts and results use. Registering an engine adds its name.
RESERVED_NAMES = {*VARIANTS, *ROUTERS, "floor"}
USER_SHADERS: dict[str, BaseVariant] = {}  # those that `add_shader` or a `%%shader` cell gave a name


def named(op: str | None = None) -> dict[str, Any]:
    """vklab's own and then the user's, for one op or for both."""
    every = {**VARIANTS, **ROUTERS, **USER_SHADERS}
    return {name: variant for name, variant in every.items() if op in (None, variant.op)}


def find(argument: str, given: Any, op: str | None = None, in_process: bool = False) -> Any:
    """The variant that a caller's `argument` stands for. None stays None.

    A shader that the workbench named may hang the driver, so it runs only in a child process: `in_process` refuses it.
    """
    if given is None:
        return None
    if isinstance(given, BaseVariant) and op in (None, given.op):
        return check_own_name(given)
    known = named(op)
    check_choice(argument, given, known)
    if in_process and given in USER_SHADERS:
        raise Unsupported(
            f"{given} runs only in a child process: use it in measure, sweep, compare, tune or the playground."
        )
    return known[given]


def is_user_shader(variant: BaseVariant) -> bool:
    """Whether it runs a user's GLSL, edited from ours or written from scratch. Only those have a digest."""
    return bool(variant.digest)


def check_own_name(variant: BaseVariant) -> BaseVariant:
    """A user's shader may not pass for one of vklab's."""
    if variant.name in RESERVED_NAMES and is_user_shader(variant):
        raise ValueError(f"the name {variant.name!r} is one of vklab's own; choose another")
    return variant
