"""What is installed, what each device can run, and what to do about the rest."""

from collections.abc import Callable
from dataclasses import dataclass

from vklab.bench.child import ChildError
from vklab.bench.engine import ENGINES
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import VALIDATION_LAYER
from vklab.gpu.binding import INSTALL_HINT, vk
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import CompileError, compile_shader, glslc
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.kernels.plan import Policy, make_plan
from vklab.kernels.variant import BaseVariant
from vklab.moe.spec import MoESpec
from vklab.parallel import parallel_map


@dataclass(frozen=True)
class Tool:
    name: str
    needed: bool
    found: bool
    detail: str  # its version, or what to do


def tools() -> list[Tool]:
    """vklab's own, and then those of each engine."""
    needed = {"Vulkan loader": _loader, "glslc": _compiler}
    optional: dict[str, Callable[[], str]] = {"validation layer": _validation_layer}
    for engine in ENGINES.values():
        optional |= engine.tools()
    return [_look_for(name, name in needed, describe) for name, describe in (needed | optional).items()]


def _look_for(name: str, needed: bool, describe: Callable[[], str]) -> Tool:
    try:
        return Tool(name, needed, found=True, detail=describe())
    except (Unsupported, DeviceError, ChildError, OSError) as error:
        return Tool(name, needed, found=False, detail=str(error))


def _loader() -> str:
    return _version_text(vk.vkEnumerateInstanceVersion())


def _compiler() -> str:
    path, version = glslc()
    return f"{version} at {path}"


def _validation_layer() -> str:
    for layer in vk.vkEnumerateInstanceLayerProperties():
        if layer.layerName == VALIDATION_LAYER:
            return _version_text(layer.specVersion)
    raise Unsupported(f"Without it, races and misuse of Vulkan go unreported. {INSTALL_HINT}")


def _version_text(packed: int) -> str:
    return f"{packed >> 22}.{packed >> 12 & 0x3FF}.{packed & 0xFFF}"


def obstacles(capabilities: Capabilities) -> dict[str, str]:
    """For each router and variant, why a small layer cannot be planned or compiled with it. Empty where it can."""
    ours: dict[str, BaseVariant] = {**ROUTERS, **VARIANTS}
    found = parallel_map(lambda variant: _obstacle(variant, capabilities), ours.values())
    return dict(zip(ours, found, strict=True))


def _obstacle(variant: BaseVariant, capabilities: Capabilities) -> str:
    policy = Policy(VARIANTS["naive"]).using(variant)
    try:
        plan = make_plan(MoESpec(8, 2, 64, 64, "q8_0"), 8, capabilities, policy)
        for step in dry_steps(plan):
            compile_shader(step.shader)
    except CompileError as error:
        first_error = " ".join(str(error).splitlines()[:2])
        return f"{first_error} A newer glslc may build it; ./run brings one."
    except Unsupported as error:
        return str(error.__cause__ or error)  # the cause is without the names of variant and device
    return ""
