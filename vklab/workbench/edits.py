"""Which of our files a user's shader can replace, and the variant that this makes."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from vklab.arguments import check_choice, check_float
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.fragments import PLAIN_ORDER
from vklab.gpu.shader import Edit, Shader, read_source
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.layout import ceil_div
from vklab.kernels.names import ROUTERS, USER_SHADERS, VARIANTS, check_own_name
from vklab.kernels.plan import Policy, make_plan
from vklab.kernels.standalone import Variant, check_name
from vklab.kernels.variant import TIME_LIMIT_S, BaseVariant, Router
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec

_RUNS_EVERY_VARIANT = Capabilities(
    name="any",
    kind="cpu",
    matrix_shapes=((16, 8, 16),),
    byte_matrix_shapes=((16, 8, 16),),
    fragment_order=PLAIN_ORDER,
    half_arithmetic=True,
)
_GLU = "combine/glu.comp"
_ROUTING_FILES = ("router/", "include/top_k.glsl", "include/gating.glsl")  # matvec_fused only borrows these


def add_shader(
    name: str | Variant, start: str = "", source: FilePath | None = None, *, time_limit_s: float = TIME_LIMIT_S
) -> BaseVariant:
    """Make your own shader a variant or router, in place of any earlier one of its name, and return it.

    Args:
        name: What sweeps and the playground call it. A `vklab.Variant` may stand here alone, and is then known by its
            own name.
        start: What it stands in for: "naive", or "tiled_ballot:gather/ballot.glsl" for another file than the main one.
        source: GLSL, or the path of a file, which is read now.
        time_limit_s: For each compilation, creation of pipelines and submission.
    """
    if isinstance(name, Variant):
        variant = check_own_name(name)
    elif source is None:
        raise TypeError("source must be GLSL or a path, not None")
    else:
        variant = edited_variant(name, start, source, time_limit_s)
    USER_SHADERS[variant.name] = variant
    return variant


def edited_variant(name: str, start: str, source: FilePath, time_limit_s: float = TIME_LIMIT_S) -> BaseVariant:
    """What `add_shader` makes, without its becoming known by name."""
    glsl = read_source("source", source)
    original, file = read_start(start)
    time_limit_s = check_float("time_limit_s", time_limit_s, above=0)
    return check_own_name(original.edited(check_name(name), Edit(file, glsl), time_limit_s))


def read_start(start: str) -> tuple[BaseVariant, str]:
    """The original and the file that "naive", "tiled_ballot:gather/ballot.glsl" or "gather/sort.comp" names."""
    ours: dict[str, BaseVariant] = {"naive": VARIANTS["naive"], **VARIANTS, **ROUTERS}  # the simplest first
    name, _, file = str(start).partition(":")
    if "/" in name and not file:
        return _owner_of(name, ours), name
    check_choice("the variant to start from", name, ours)
    original = ours[name]
    if not file:
        return original, original.main_file
    check_choice(f"the file of {name}", file, files_of(original))
    return original, file


def _owner_of(file: str, ours: dict[str, BaseVariant]) -> BaseVariant:
    """The first variant or router that runs the file."""
    candidates = list(ours.values())
    if file.startswith(_ROUTING_FILES):
        candidates.insert(0, ours["fused"])
    known: set[str] = set()
    for variant in candidates:
        known.update(files_of(variant))
        if file in known:
            return variant
    raise ValueError(f"the file to start from must be one of {', '.join(sorted(known))}; not {file!r}")


def files_of(variant: BaseVariant) -> list[str]:
    """All that a variant or router runs in a layer, its main shader first."""
    files: set[str] = set()
    for shader in _shaders_in_layers(Policy(VARIANTS["naive"]).using(variant)):
        is_for_routing = shader.path.startswith("router/")
        if is_for_routing == isinstance(variant, Router):
            files.update(shader.files())
    return [variant.main_file, *sorted(files - {variant.main_file})]


def _shaders_in_layers(policy: Policy) -> set[Shader]:
    """Those of a layer in each format, of one with a GLU of its own, and of one that needs padding."""
    usual = MoESpec(8, 2, 256, 256)
    specs = [_in_format(usual, format) for format in FORMATS]
    specs += [spec_using(_GLU, usual), MoESpec(8, 2, 8, 8)]
    shaders: set[Shader] = set()
    for spec in specs:
        with suppress(Unsupported):  # not every variant takes every format
            plan = make_plan(spec, 8, _RUNS_EVERY_VARIANT, policy)
            shaders.update(step.shader for step in dry_steps(plan))
    return shaders


def spec_for(variant: BaseVariant | None, spec: MoESpec, weights: str | None = None) -> MoESpec:
    """`spec`, in the format `weights` or else in one that a user's shader can be expected to read."""
    if weights:
        return _in_format(spec, weights)
    if isinstance(variant, Variant) and variant.layout == "gguf":
        return _in_format(spec, "f32")
    if variant and variant.edit:
        return spec_using(variant.edit.file, spec)
    return spec


def spec_using(file: str, spec: MoESpec) -> MoESpec:
    """`spec`, with weight formats for which a layer uses this file."""
    if file == _GLU:  # it runs where gate and up differ in format
        return replace(spec, up_weights="bf16" if spec.weights == "f16" else "f16")
    if file == "formats/codebook.glsl":
        return _in_format(spec, "iq3_s")
    if file.startswith("formats/") and Path(file).stem in FORMATS:
        return _in_format(spec, Path(file).stem)
    return spec


def _in_format(spec: MoESpec, format: str) -> MoESpec:
    """With all three matrices in this format, and with widths rounded up to its blocks."""
    check_choice("weights", format, FORMATS)
    block = FORMATS[format].block
    d_model = ceil_div(spec.d_model, block) * block
    d_ff = ceil_div(spec.d_ff, block) * block
    return replace(spec, weights=format, up_weights=None, down_weights=None, d_model=d_model, d_ff=d_ff)
