"""A user's shader, standing in for one of ours. vklab/bench/workbench runs it, in a child process."""

import hashlib
from dataclasses import dataclass, replace

from vklab.errors import Unsupported
from vklab.gpu.compiler import Edit
from vklab.gpu.program import Dispatch
from vklab.kernels.variants import ROUTERS, VARIANTS

TIME_LIMIT_S = 20.0
DRAFTS: dict[str, "Draft"] = {}  # each is also in VARIANTS or ROUTERS


class UnusedDraft(Unsupported):
    """The work at hand does not use the file that a draft replaces."""


@dataclass(frozen=True)
class Draft:
    """The variant or router `original`, with one file edited.

    Attributes:
        time_limit_s: For each compilation, creation of pipelines and submission.
    """

    name: str
    original: str
    edit: Edit
    time_limit_s: float = TIME_LIMIT_S

    @property
    def digest(self) -> str:
        return hashlib.sha256(f"{self.original}\0{self.edit.file}\0{self.edit.source}".encode()).hexdigest()[:12]

    def register(self) -> None:
        forget(self.name)
        technique = f"Your own: {self.original}, with another {self.edit.file}."
        DRAFTS[self.name] = self
        if self.original in ROUTERS:
            ROUTERS[self.name] = technique
        else:
            VARIANTS[self.name] = replace(VARIANTS[self.original], name=self.name, technique=technique)


def forget(name: str) -> None:
    if name in DRAFTS:
        ROUTERS.pop(name, None)
        VARIANTS.pop(name, None)
        del DRAFTS[name]


def original_of(name: str) -> str:
    return DRAFTS[name].original if name in DRAFTS else name


def belongs_to(name: str, step: Dispatch) -> bool:
    """A router has the shaders in router/, and a variant all the others."""
    return step.shader.path.startswith("router/") == (name in ROUTERS)


def with_draft(name: str, steps: list[Dispatch]) -> list[Dispatch]:
    """The steps as the variant or router of this name has them. Ours never runs under a user's name."""
    if name not in DRAFTS:
        return steps
    edit = DRAFTS[name].edit
    edited = {step.shader for step in steps if belongs_to(name, step) and edit.file in step.shader.files()}
    if not edited:
        raise UnusedDraft(f"{name} replaces {edit.file}, which has no part in this op, shape and weight format")
    return [replace(step, shader=replace(step.shader, edit=edit)) if step.shader in edited else step for step in steps]
