"""Which of our files a user's shader can replace, and the variant that this makes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from vklab.arguments import check_choice, check_float
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.fragments import PLAIN_ORDER
from vklab.gpu.shader import Edit, read_source
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.layout import ceil_div
from vklab.kernels.names import ROUTERS, USER_SHADERS, VARIANTS, check_own_name
from vklab.kernels.plan import Policy, make_plan
from vklab.kernels.standalone import Variant, check_name
from vklab.kernels.variant import TIME_LIMIT_S, BaseVariant, Router
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec

_SHAPES = ((16, 8, 16),)
_ANY_VARIANT = Capabilities(
    "any",
    "",
    "cpu",
    matrix_shapes=_SHAPES,
    byte_matrix_shapes=_SHAPES,
    fragment_order=PLAIN_ORDER,
    half_arithmetic=True,
)
_GLU = "combine/glu.comp"


def _in_format(spec: MoESpec, format: str) -> MoESpec:
    check_choice("weights", format, FORMATS)
    d_model, d_ff = (
        ceil_div(width, FORMATS[format].block) * FORMATS[format].block for width in (spec.d_model, spec.d_ff)
    )
    return replace(spec, weights=format, up_weights=None, down_weights=None, d_model=d_model, d_ff=d_ff)


def spec_using(file: str, spec: MoESpec) -> MoESpec:
    """`spec`, with weight formats for which a layer uses this file, and with widths rounded up to their blocks."""
    if file == _GLU:  # it runs where gate and up differ
        return replace(spec, up_weights="bf16" if spec.weights == "f16" else "f16")
    format = "iq3_s" if file == "formats/codebook.glsl" else Path(file).stem
    return _in_format(spec, format) if file.startswith("formats/") and format in FORMATS else spec


def spec_for(variant: BaseVariant | None, spec: MoESpec, weights: str | None = None) -> MoESpec:
    """`spec`, in the format `weights` or else in one that a user's shader can be expected to read."""
    if weights or (isinstance(variant, Variant) and variant.layout == "gguf"):
        return _in_format(spec, weights or "f32")
    return spec_using(variant.edit.file, spec) if variant and variant.edit else spec


def files_of(variant: BaseVariant) -> list[str]:
    """All that a variant or router runs in a layer, its main shader first."""
    policy = Policy(VARIANTS["naive"]).using(variant)
    specs = [
        spec_using(file, MoESpec(8, 2, 256, 256)) for file in (_GLU, *(f"formats/{each}.glsl" for each in FORMATS))
    ]
    specs.append(MoESpec(8, 2, 8, 8))  # it needs padding
    shaders = set()
    for spec in specs:
        with suppress(Unsupported):  # not every variant takes every format
            shaders |= {step.shader for step in dry_steps(make_plan(spec, 8, _ANY_VARIANT, policy))}
    own = [shader for shader in shaders if shader.path.startswith("router/") == isinstance(variant, Router)]
    return [variant.main_file, *sorted({file for shader in own for file in shader.files()} - {variant.main_file})]


def read_start(start: str) -> tuple[BaseVariant, str]:
    """The original and the file that "naive", "tiled_ballot:gather/ballot.glsl" or "gather/sort.comp" names."""
    ours: dict[str, BaseVariant] = {"naive": VARIANTS["naive"], **VARIANTS, **ROUTERS}
    original, _, file = str(start).partition(":")
    if "/" in original and not file:  # a file alone belongs to the first variant or router that has it
        owners = {each: variant for variant in reversed(ours.values()) for each in files_of(variant)}
        routing = ("router/", "include/top_k.glsl", "include/gating.glsl")  # matvec_fused only borrows these
        owners |= {each: ours["fused"] for each in files_of(ours["fused"]) if each.startswith(routing)}
        check_choice("the file to start from", original, sorted(owners))
        return owners[original], original
    check_choice("the variant to start from", original, ours)
    files = files_of(ours[original])
    check_choice(f"the file of {original}", file or files[0], files)
    return ours[original], file or files[0]


def edited_variant(name: str, start: str, source: FilePath, time_limit_s: float = TIME_LIMIT_S) -> BaseVariant:
    glsl, (original, file) = read_source("source", source), read_start(start)
    limit_s = check_float("time_limit_s", time_limit_s, above=0)
    return check_own_name(original.edited(check_name(name), Edit(file, glsl), limit_s))


def add_shader(
    name: str | Variant, start: str = "", source: FilePath | None = None, *, time_limit_s: float = TIME_LIMIT_S
) -> BaseVariant:
    """Make your own shader a variant or router called `name`, in place of any earlier one of that name, and return it.

    `add_shader(variant)` makes a `vklab.Variant` known by its name, which gives it a curve in the playground.

    Args:
        start: What it stands in for: "naive", or "tiled_ballot:gather/ballot.glsl" for another file than the main one.
        source: GLSL, or the path of a file, which is read now.
        time_limit_s: For each compilation, creation of pipelines and submission.
    """
    given: Any = source
    variant = check_own_name(name) if isinstance(name, Variant) else edited_variant(name, start, given, time_limit_s)
    USER_SHADERS[variant.name] = variant
    return variant
