"""A lab for Mixture-of-Experts kernels on Vulkan. docs/api.md says which names are public."""

import importlib
from typing import TYPE_CHECKING, Any

from vklab.bench.profile import profile
from vklab.bench.sweep import measure, sweep
from vklab.bench.tune import tune
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, open_device
from vklab.kernels.layer import MoELayer, explain
from vklab.kernels.ops import mul_mat_id, topk_moe, variants
from vklab.kernels.standalone import Variant
from vklab.moe.presets import preset
from vklab.moe.quantized import Quantized, quantize
from vklab.moe.spec import MoESpec
from vklab.results.files import load_results, save_results

if TYPE_CHECKING:
    from vklab.llamacpp import Ggml
    from vklab.llamacpp.readers import read_bench
    from vklab.llamacpp.rerun import rerun
    from vklab.models import load_spec
    from vklab.ui.comparison import compare

# What is not part of the core loads on first use.
_MODULES = {
    "Ggml": "llamacpp",
    "compare": "ui.comparison",
    "load_spec": "models",
    "read_bench": "llamacpp.readers",
    "rerun": "llamacpp.rerun",
}

__all__ = [
    "Device",
    "DeviceError",
    "Ggml",
    "MoELayer",
    "MoESpec",
    "Quantized",
    "Unsupported",
    "Variant",
    "compare",
    "explain",
    "load_results",
    "load_spec",
    "measure",
    "mul_mat_id",
    "open_device",
    "preset",
    "profile",
    "quantize",
    "read_bench",
    "rerun",
    "save_results",
    "sweep",
    "topk_moe",
    "tune",
    "variants",
]


def __getattr__(name: str) -> Any:
    if name in ("policies", "ui"):
        return importlib.import_module(f"vklab.{name}")
    if name not in _MODULES:
        raise AttributeError(f"module 'vklab' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vklab.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
