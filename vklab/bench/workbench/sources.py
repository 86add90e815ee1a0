"""Which of our files a user's shader can replace, and how it becomes a draft."""

import re
from dataclasses import replace
from pathlib import Path

from vklab.arguments import check_choice, check_float
from vklab.bench.points import ENGINES
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.compiler import Edit
from vklab.gpu.fragments import PLAIN_ORDER
from vklab.kernels.drafts import DRAFTS, TIME_LIMIT_S, Draft, belongs_to
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.layout import ceil_div
from vklab.kernels.plan import Policy, make_plan
from vklab.kernels.variants import ROUTERS, VARIANTS
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec

MAX_SOURCE_BYTES = 1 << 20
_ANY_VARIANT = Capabilities("any", "", "cpu", matrix_shapes=((16, 8, 16),), fragment_order=PLAIN_ORDER)
_MAIN_FILES = {"fused": "router/fused.comp", "chain": "router/chain_argsort.comp"}
_PASTED = str.maketrans("\xa0\u202f", "  ", "\ufeff\u200b")  # what editors and web pages add unseen
_GLU = "combine/glu.comp"


def spec_using(file: str, spec: MoESpec) -> MoESpec:
    """`spec`, in the weight formats that bring this file into its layer, and in whole blocks of them."""
    if file == _GLU:  # it runs where gate and up differ
        return replace(spec, up_weights="bf16" if spec.weights == "f16" else "f16")
    if file.startswith("formats/") and Path(file).stem in FORMATS:
        block = FORMATS[Path(file).stem].block
        d_model, d_ff = (ceil_div(width, block) * block for width in (spec.d_model, spec.d_ff))
        return replace(spec, weights=Path(file).stem, d_model=d_model, d_ff=d_ff)
    return spec


def spec_for(name: str | None, spec: MoESpec) -> MoESpec:
    """As `spec_using`, for a draft's file. For any other name, `spec` itself."""
    return spec_using(DRAFTS[name].edit.file, spec) if name in DRAFTS else spec


def files_of(name: str) -> list[str]:
    """All that a variant or router runs in a layer, its main shader first."""
    policy = Policy("naive").naming(name)
    specs = [
        spec_using(file, MoESpec(8, 2, 256, 256)) for file in (_GLU, *(f"formats/{each}.glsl" for each in FORMATS))
    ]
    steps = [step for spec in specs for step in dry_steps(make_plan(spec, 8, _ANY_VARIANT, policy))]
    files = {file for shader in {step.shader for step in steps if belongs_to(name, step)} for file in shader.files()}
    main = _MAIN_FILES.get(name) or VARIANTS[name].shader.path
    return [main, *sorted(files - {main})]


def read_start(start: str) -> tuple[str, str]:
    """The original and the file that "naive", "tiled_ballot:gather/ballot.glsl" or "gather/sort.comp" names."""
    ours = [name for name in [*VARIANTS, *ROUTERS] if name not in DRAFTS]
    original, _, file = str(start).partition(":")
    if "/" in original and not file:  # a file alone stands in the first variant or router that has it
        owners = {each: name for name in reversed(ours) for each in files_of(name)}
        owners |= dict.fromkeys(["include/top_k.glsl", "include/gating.glsl"], "fused")  # matvec_fused borrows them
        check_choice("the file to start from", original, sorted(owners))
        return owners[original], original
    check_choice("the variant to start from", original, ours)
    files = files_of(original)
    check_choice(f"the file of {original}", file or files[0], files)
    return original, file or files[0]


def add_shader(name: str, start: str, source: str | Path, *, time_limit_s: float = TIME_LIMIT_S) -> None:
    """Make your own shader a variant or router called `name`, in place of any earlier one of that name.

    Args:
        start: What it stands in for: "naive", or "tiled_ballot:gather/ballot.glsl" for another file than the main one.
        source: GLSL, or the `Path` of a file, which is read now.
        time_limit_s: For each compilation, creation of pipelines and submission.
    """
    if not (isinstance(name, str) and re.fullmatch(r"[\w.+-]{1,60}", name)):
        raise ValueError(f"name must be up to 60 letters, digits and _.+-, not {name!r}")
    if name in (*VARIANTS, *ROUTERS, *ENGINES, "floor") and name not in DRAFTS:
        raise ValueError(f"the name {name!r} is one of vklab's own; choose another")
    if not isinstance(source, str | Path):
        raise TypeError(f"source must be GLSL or a Path, not {source!r}")
    if isinstance(source, str) and re.fullmatch(r"[^\n;]+\.(comp|glsl)", source):
        raise ValueError(f"a string is taken as GLSL; for a file, give Path({source!r})")
    origin = source.name if isinstance(source, Path) else "cell"
    if (source.expanduser().stat().st_size if isinstance(source, Path) else len(source)) > MAX_SOURCE_BYTES:
        raise ValueError(f"source is over the limit of {MAX_SOURCE_BYTES:,} bytes")
    try:
        text = source.expanduser().read_text(encoding="utf-8") if isinstance(source, Path) else source
    except UnicodeDecodeError as error:
        raise ValueError(f"{source} must be saved as UTF-8: {error}") from None
    original, file = read_start(start)
    text = text.replace("\r\n", "\n").translate(_PASTED)
    Draft(name, original, Edit(file, text, origin), check_float("time_limit_s", time_limit_s, above=0)).register()
