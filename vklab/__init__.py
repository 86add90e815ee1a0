"""A lab for Mixture-of-Experts kernels on Vulkan. docs/api.md says which names are public.

Every child process imports this package, so nothing here may load torch, altair or ipywidgets, or open a device.
"""
# ruff: noqa: E402 (each wing's lines stand together, so that they can be deleted with it)

from vklab import ui as ui
from vklab.bench.engine import register_engine
from vklab.bench.limits import device_limits
from vklab.bench.own_engine import OwnEngine
from vklab.bench.profile import profile
from vklab.bench.startup import profile_startup
from vklab.bench.sweep import measure, sweep
from vklab.bench.tune import tune
from vklab.comparing import compare
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, open_device
from vklab.kernels.layer import MoELayer, explain
from vklab.kernels.ops import mul_mat_id, topk_moe, variants
from vklab.kernels.standalone import Variant
from vklab.models import load_spec
from vklab.moe.presets import preset
from vklab.moe.quantized import Quantized, quantize
from vklab.moe.spec import MoESpec
from vklab.results.files import load_results, save_results
from vklab.results.recordings import load_recording
from vklab.results.ties import tie_or_noise

__all__ = [
    "Device",
    "DeviceError",
    "MoELayer",
    "MoESpec",
    "Quantized",
    "Unsupported",
    "Variant",
    "compare",
    "device_limits",
    "explain",
    "load_recording",
    "load_results",
    "load_spec",
    "measure",
    "mul_mat_id",
    "open_device",
    "preset",
    "profile",
    "profile_startup",
    "quantize",
    "save_results",
    "sweep",
    "tie_or_noise",
    "topk_moe",
    "tune",
    "variants",
]
register_engine(OwnEngine)

# The wing for llama.cpp.
from vklab import policies as policies
from vklab.llamacpp import Ggml
from vklab.llamacpp.estimate import estimate
from vklab.llamacpp.readers import read_bench
from vklab.llamacpp.rerun import rerun

__all__ += ["Ggml", "estimate", "read_bench", "rerun"]
register_engine(Ggml)

# The wing for torch.
from vklab.pytorch.engine import Torch
from vklab.pytorch.implementation import experts_implementation

__all__ += ["experts_implementation"]
register_engine(Torch)
