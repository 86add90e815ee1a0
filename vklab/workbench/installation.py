"""What is installed, what each device can run, and what to do about the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib import metadata

from vklab.bench.child import Child, ChildError
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.adapters import VALIDATION_LAYER
from vklab.gpu.binding import INSTALL_HINT, vk
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.shader import CompileError, compile_shader, glslc
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.names import ROUTERS, VARIANTS
from vklab.kernels.plan import Policy, make_plan
from vklab.llamacpp.capture import build_layer
from vklab.llamacpp.library import Library, find_libraries
from vklab.llamacpp.tools import find_tool
from vklab.moe.spec import MoESpec
from vklab.parallel import parallel_map


@dataclass(frozen=True)
class Tool:
    name: str
    needed: bool
    found: bool
    detail: str  # its version, or what to do


def _version(packed: int) -> str:
    return f"{packed >> 22}.{packed >> 12 & 0x3FF}.{packed & 0xFFF}"


def _validation_layer() -> str:
    for layer in vk.vkEnumerateInstanceLayerProperties():
        if layer.layerName == VALIDATION_LAYER:
            return _version(layer.specVersion)
    raise Unsupported(f"Without it, races and misuse of Vulkan go unreported. {INSTALL_HINT}")


def _ggml() -> str:
    with Child(Library, libraries := find_libraries()) as child:  # a foreign build may crash as it loads
        return f"{child.call('describe', timeout_s=60)} in {libraries[0].parent}"


def _torch() -> str:
    for package in metadata.distributions(name="torch"):
        return package.version
    raise Unsupported("To compare with it on an NVIDIA GPU: pip install torch")


def tools() -> list[Tool]:
    def look(name: str, needed: bool, version: Callable[[], str]) -> Tool:
        try:
            return Tool(name, needed, True, version())
        except (Unsupported, DeviceError, ChildError, OSError) as error:
            return Tool(name, needed, False, str(error))

    return [
        look("Vulkan loader", True, lambda: _version(vk.vkEnumerateInstanceVersion())),
        look("glslc", True, lambda: "{1} at {0}".format(*glslc())),
        look("validation layer", False, _validation_layer),
        look("ggml", False, _ggml),
        look("capture layer", False, lambda: f"{build_layer().name}, built by {find_tool('cc')}"),
        look("edits of ggml", False, lambda: f"with {find_tool('c++')} and {find_tool('git')}"),
        look("torch", False, _torch),
    ]


def obstacles(capabilities: Capabilities) -> dict[str, str]:
    """For each router and variant, why a small layer cannot be planned or compiled with it. Empty where it can."""
    spec = MoESpec(8, 2, 64, 64, "q8_0")

    def obstacle(policy: Policy) -> str:
        try:
            plan = make_plan(spec, 8, capabilities, policy)
            for step in dry_steps(plan):
                compile_shader(step.shader)
        except CompileError as error:
            return " ".join(str(error).splitlines()[:2]) + " A newer glslc may build it; ./run brings one."
        except Unsupported as error:
            return str(error.__cause__ or error)  # without the names of variant and device
        return ""

    policies = {name: Policy(VARIANTS["naive"]).using(each) for name, each in {**ROUTERS, **VARIANTS}.items()}
    return dict(zip(policies, parallel_map(obstacle, policies.values()), strict=True))
