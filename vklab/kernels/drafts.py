"""A user's shader, standing in for one of ours. vklab/bench/workbench compiles and runs it, in a child process."""

import hashlib
from dataclasses import dataclass, replace

from vklab.errors import Unsupported
from vklab.gpu.compiler import Shader
from vklab.kernels.variants import ROUTERS, VARIANTS

TIME_LIMIT_S = 20.0
DRAFTS: dict[str, "Draft"] = {}  # each is also in VARIANTS or ROUTERS
sandboxed = False  # only the workbench's child sets this


@dataclass(frozen=True)
class Draft:
    """The variant or router `original`, with `source` in place of the `file` in vklab/shaders.

    Attributes:
        origin: What compile errors call the source.
        time_limit_s: For each compilation, creation of pipelines and submission.
    """

    name: str
    original: str
    file: str
    source: str
    origin: str = "cell"
    time_limit_s: float = TIME_LIMIT_S

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.file}\0{self.source}".encode()).hexdigest()[:12]

    def register(self) -> None:
        forget(self.name)
        technique = f"Your own: {self.original}, with another {self.file}."
        DRAFTS[self.name] = self
        if self.original in ROUTERS:
            ROUTERS[self.name] = technique
        else:
            VARIANTS[self.name] = replace(VARIANTS[self.original], name=self.name, technique=technique)


@dataclass(frozen=True, kw_only=True)
class DraftShader(Shader):
    draft: Draft


def forget(name: str) -> None:
    if name in DRAFTS:
        ROUTERS.pop(name, None)
        VARIANTS.pop(name, None)
        del DRAFTS[name]


def original_of(name: str) -> str:
    return DRAFTS[name].original if name in DRAFTS else name


def stand_in(name: str, shader: Shader, will_run: bool) -> Shader:
    """`shader`, as the variant or router of this name has it."""
    if name not in DRAFTS:
        return shader
    if will_run and not sandboxed:
        raise Unsupported(
            f"{name} is your own shader, and runs only in a child process: "
            "use it in %%shader, measure, sweep, compare, tune or the playground."
        )
    return DraftShader(**vars(shader), draft=DRAFTS[name])
