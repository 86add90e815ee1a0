"""Cards that can be compiled for without having one: Mesa's real drivers, on shims that stand in for the kernel."""

import json
import os
import subprocess
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from vklab.arguments import check_choice
from vklab.bench.child import Child
from vklab.errors import Unsupported
from vklab.files import check_path
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities
from vklab.paths import DATA

CAPABILITIES_FILE = DATA / "cards.json"
COMPILED_FILE = DATA / "cards.csv"
_HOW_TO_GET = (
    "On Debian 13, install mesa-vulkan-drivers and mesa-drm-shim from the backports, which covers AMD. On Debian 12, "
    "or for Intel, run vklab's scripts/unpack_mesa.sh FOLDER and set VKLAB_MESA_DIR to that folder."
)
_LIBRARY_PLACES = ("usr/lib/*-linux-gnu", "usr/lib64", "usr/lib", "lib/*-linux-gnu", "lib64", "lib")
_LIBRARIES = {
    "amd": ("libvulkan_radeon.so", "libdrm.so.2", "libdrm_amdgpu.so.1", "libamdgpu_noop_drm_shim.so"),
    "intel": ("libvulkan_intel.so", "libdrm.so.2", "libintel_noop_drm_shim.so"),
}
_CHIP_VARIABLES = {"amd": "AMDGPU_GPU_ID", "intel": "INTEL_STUB_GPU_DEVICE_ID"}


@dataclass(frozen=True)
class Target:
    """`chip` is what the shim is asked for, and `mark` is in the name of the device that the driver then shows."""

    name: str
    vendor: str
    chip: str
    mark: str

    def _libraries(self) -> list[Path]:
        """The driver, then what must be preloaded. Conda's own libdrm would bypass the shim."""
        root = check_path("VKLAB_MESA_DIR", os.environ.get("VKLAB_MESA_DIR") or "/").absolute()
        names = _LIBRARIES[self.vendor]
        found = {name: [path for place in _LIBRARY_PLACES for path in root.glob(f"{place}/{name}")] for name in names}
        missing = [name for name in names if not found[name]]
        if missing:
            raise Unsupported(
                f"Compiling for the {self.name} needs {', '.join(missing)}, not found under {root}. {_HOW_TO_GET}"
            )
        return [found[name][0] for name in names]

    def child(self, factory: Callable[..., Any], *args: Any, env: Mapping[str, str] | None = None) -> Child:
        """A process whose Vulkan has this card. Whatever is submitted there returns at once, without having run.

        It starts through the dynamic loader that lies beside the driver. So an unpacked Mesa may need a newer C
        library than the system's, and programs that the process starts do not inherit the shim.
        """
        driver, *preloaded = self._libraries()
        loader = next(driver.parent.glob("ld-linux*.so.?"), None)
        if not loader:
            raise Unsupported(f"The dynamic loader is not beside {driver}. {_HOW_TO_GET}")
        if any(sign in str(driver) for sign in " :;"):
            raise ValueError(f"the dynamic loader cannot take a path with a space, colon or semicolon: {driver}")
        launcher = [str(loader), "--library-path", str(driver.parent), "--preload", " ".join(map(str, preloaded))]
        chip = {_CHIP_VARIABLES[self.vendor]: self.chip}
        return Child(self._enter, driver, factory, args, env={**chip, **(env or {})}, launcher=launcher)

    def _enter(self, driver: Path, factory: Callable[..., Any], args: tuple[Any, ...]) -> Any:
        """In the child, whose parent removes its TMPDIR. `factory` gets the device's index first."""
        # A program started with vfork, such as glslc, shares the shim's table of open files, and closes its device.
        subprocess._USE_VFORK = False  # type: ignore[misc]
        manifest = Path(os.environ["TMPDIR"], "driver.json")
        entry = {"library_path": str(driver), "api_version": "1.4.0"}
        manifest.write_text(json.dumps({"file_format_version": "1.0.0", "ICD": entry}))
        os.environ |= {"VK_DRIVER_FILES": str(manifest), "VK_ICD_FILENAMES": str(manifest)}
        for index, adapter in enumerate(adapters()):
            if self.mark in adapter.capabilities.name:
                return factory(index, *args)
        raise Unsupported(f"The shim beside {driver} does not know the {self.name}. {_HOW_TO_GET}")


TARGETS = {
    "rx580": Target("Radeon RX 580 (GCN)", "amd", "polaris10", "POLARIS10"),
    "rx6800": Target("Radeon RX 6800 (RDNA2)", "amd", "navi21", "NAVI21"),
    "rx7900xtx": Target("Radeon RX 7900 XTX (RDNA3)", "amd", "navi31", "NAVI31"),
    "780m": Target("Radeon 780M (RDNA3)", "amd", "phoenix", "PHOENIX"),
    "rx9070xt": Target("Radeon RX 9070 XT (RDNA4)", "amd", "gfx1201", "GFX1201"),
    "iris-xe": Target("Iris Xe", "intel", "9a49", "TGL"),
    "a770": Target("Arc A770", "intel", "56a0", "A770"),
    "b580": Target("Arc B580", "intel", "e20b", "B580"),
}


def find_target(name: Any) -> Target:
    check_choice("target", name, TARGETS)
    return TARGETS[name]


def _lists_to_tuples(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(_lists_to_tuples(each) for each in value)
    return value


@cache
def recorded_capabilities() -> dict[str, Capabilities]:
    """Of each target, and of "h100" and "lavapipe". scripts/record_cards.py writes them."""
    stored = json.loads(CAPABILITIES_FILE.read_text(encoding="utf-8"))
    return {
        card: Capabilities(**{name: _lists_to_tuples(value) for name, value in fields.items()})
        for card, fields in stored.items()
    }
