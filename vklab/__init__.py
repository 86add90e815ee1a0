"""A lab for Mixture-of-Experts kernels on Vulkan. docs/api.md says which names are public."""

from vklab.bench.results_file import load_results, save_results
from vklab.bench.sweeps import measure, sweep
from vklab.bench.tuning import tune
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device, open_device
from vklab.kernels.layer import MoELayer, explain
from vklab.kernels.ops import mul_mat_id, topk_moe, variants
from vklab.models import load_spec
from vklab.moe.presets import preset
from vklab.moe.quantized import Quantized, quantize
from vklab.moe.spec import MoESpec
from vklab.peers.readers import read_bench
from vklab.peers.rerun import rerun
from vklab.ui.comparison import compare

__all__ = [
    "Device",
    "DeviceError",
    "MoELayer",
    "MoESpec",
    "Quantized",
    "Unsupported",
    "compare",
    "explain",
    "load_results",
    "load_spec",
    "measure",
    "mul_mat_id",
    "open_device",
    "preset",
    "quantize",
    "read_bench",
    "rerun",
    "save_results",
    "sweep",
    "topk_moe",
    "tune",
    "variants",
]
