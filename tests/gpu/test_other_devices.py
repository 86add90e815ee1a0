"""Limits and habits of drivers that the tests' own device may not have."""

import json
import math
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import vklab
from vklab.bench import limits
from vklab.bench.measure import Bench
from vklab.bench.sizes import Method, method_for
from vklab.gpu import watchdog
from vklab.gpu.adapters import adapters
from vklab.gpu.binding import vk
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.logical import LogicalDevice
from vklab.gpu.program import Program
from vklab.gpu.shader import glslc
from vklab.gpu.steps import Dispatch, Timestamp
from vklab.kernels.layer_steps import dry_steps
from vklab.kernels.resident import expert_sizes

GIB = 2**30
SMALL = vklab.MoESpec(8, 2, 256, 256, "q8_0")


def test_a_workgroup_has_no_more_subgroups_than_the_device_allows(device):
    iris_xe = Capabilities("Iris Xe", min_subgroup_size=8, max_subgroups=64)
    assert [iris_xe.largest_workgroup(size) for size in (8, 16, 32, None)] == [512, 1024, 1024, 1024]
    size = device.capabilities.subgroup_size
    view = device.claiming(max_subgroups=2, size_control=True, max_subgroup_size=2 * size)
    view.cache = {}
    with pytest.raises(vklab.Unsupported, match=f"from 1 to {2 * size} invocations"):
        view.dispatch(f"#version 460\nlayout(local_size_x = {4 * size}) in; void main() {{}}", 1, subgroup_size=size)


def test_a_device_with_one_subgroup_size_still_runs_its_largest_workgroup(lavapipe):
    device, glsl = vklab.open_device(lavapipe, validate=True), "#version 460\nlayout(local_size_x = 1024) in;"
    glsl += "layout(binding = 0) buffer Count { uint count; }; void main() { atomicAdd(count, 1); }"
    device.dispatch(glsl, 1, subgroup_size=device.capabilities.subgroup_size, Count=(count := device.array([0])))
    assert np.asarray(count) == 1024


def test_a_clock_of_36_bits_may_start_again_during_a_run(device, monkeypatch):
    def results(handle, pool, first, count, size, ticks, *_):
        ticks[0:3] = [2**36 - 1000, 2000, 7000]

    program = Program(device.claiming(timestamp_bits=36, timestamp_ns=52.0), [Timestamp()] * 3)
    monkeypatch.setattr(vk, "vkGetQueryPoolResults", results)
    assert program.intervals_us() == [156, 260]


def test_without_timestamps_the_wall_clock_takes_over(device):
    plain = device.claiming(timestamp_ns=0, matrix_shapes=())
    row = vklab.sweep(SMALL, 1, device=plain, progress=False).iloc[0]
    assert (row.status, row.method[:14]) == ("ok", "best wall time")
    assert row.floor_us > 0
    assert method_for(plain.capabilities, "compare", clock="device").clock == "wall"
    with pytest.raises(vklab.Unsupported, match="no timestamps"):
        vklab.measure(SMALL, clock="device", device=plain)


def test_a_driver_that_is_built_on_another_api_is_found(tmp_path):
    """The loader hides lavapipe as it would MoltenVK, once its manifest says that it is such a driver."""
    manifests = [
        path for prefix in (sys.prefix, "/usr") for path in Path(prefix).glob("share/vulkan/icd.d/lvp_icd*.json")
    ]
    if not manifests:
        pytest.skip("lavapipe is not installed")
    manifest = json.loads(manifests[0].read_text()) | {"file_format_version": "1.0.1"}
    if "/" in (library := manifest["ICD"]["library_path"]):
        library = str(manifests[0].parent / library)
    manifest["ICD"] |= {"library_path": library, "is_portability_driver": True}
    (tmp_path / "icd.json").write_text(json.dumps(manifest))
    code = "import vklab; print(vklab.open_device().name)"
    environment = os.environ | {"VK_DRIVER_FILES": str(tmp_path / "icd.json")}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).startswith(b"llvmpipe")


def test_the_portability_subset_is_named_where_it_exists(device, monkeypatch):
    def create(handle, description, allocator):
        names = description.ppEnabledExtensionNames[0 : description.enabledExtensionCount]
        raise LookupError(*map(vk.ffi.string, names))

    monkeypatch.setattr(vk, "vkCreateDevice", create)
    adapter = adapters()[device.index]
    with pytest.raises(LookupError, match="VK_KHR_portability_subset"):
        LogicalDevice(replace(adapter, extensions=adapter.extensions | {"VK_KHR_portability_subset"}), False)


@pytest.mark.parametrize(
    ("free_gib", "model", "copies"),
    [(78, "granite-3b", 32), (72, "qwen3.6-35b", 32), (3.5, "granite-3b", 4), (0.5, "granite-3b", 1)],
)
def test_copies_of_the_weights_follow_the_free_memory(device, monkeypatch, free_gib, model, copies):
    card = device.claiming(memory_bytes=80 * GIB)
    monkeypatch.setattr(card, "free_bytes", lambda: int(free_gib * GIB), raising=False)
    size = sum(expert_sizes(vklab.preset(model)).values())
    assert Bench(card, Method()).method.copies(size, card.capabilities) == copies


def test_the_free_memory_is_the_budget_less_what_is_taken(device, monkeypatch):
    def properties(handle, memory):
        ask(handle, memory)
        budget = vk.ffi.cast("VkPhysicalDeviceMemoryBudgetPropertiesEXT*", memory.pNext)
        budget.heapBudget, budget.heapUsage = [100 << 20] * 16, [36 << 20] * 16

    if "VK_EXT_memory_budget" not in adapters()[device.index].extensions:
        pytest.skip("the driver has no budget")
    ask = vk.vkGetPhysicalDeviceMemoryProperties2
    monkeypatch.setattr(vk, "vkGetPhysicalDeviceMemoryProperties2", properties)
    assert device.free_bytes() == 64 << 20
    assert max(limits.device_limits(device.claiming(matrix_shapes=())).read_us) == 8  # MiB


@pytest.fixture
def slow_gpu(monkeypatch):
    """Sets the seconds that a unit of work seems to take. Returns those of each submission that has such work."""
    taken, init, run = [], Program.__init__, Program.run

    def pretend(pace):
        wholes = {}

        def noting(self, device, steps):
            init(self, device, steps)
            long = [step for step in steps if isinstance(step, Dispatch) and step.work]
            shares = [math.prod(step.counts) / wholes.setdefault(step.stage, math.prod(step.counts)) for step in long]
            self.seconds = pace * sum(step.work * share for step, share in zip(long, shares, strict=True))

        def timed(self):
            run(self)
            taken.extend([self.seconds] * bool(self.seconds))
            return self.seconds or 1e-6

        monkeypatch.setattr(Program, "__init__", noting)
        monkeypatch.setattr(Program, "run", timed)
        monkeypatch.setattr(watchdog, "_SLOWEST_PACE", pace / 2)
        return taken

    monkeypatch.setattr(watchdog, "_paces", {})
    monkeypatch.setenv("VKLAB_SUBMISSION_S", "1.5")
    return pretend


@pytest.mark.parametrize("way", ["numpy", "device", "op", "plain", "measure"])
def test_what_would_reset_the_gpu_is_refused_before_it_runs(device, slow_gpu, way):
    layer, x = vklab.MoELayer.random(SMALL, device=device), np.ones((16, 256), np.float32)
    taken = slow_gpu(1e-5)
    calls = {
        "numpy": lambda: layer(x, variant="matvec"),
        "device": lambda: layer(device.array(x), variant="matvec"),
        "plain": lambda: layer(x, variant="plain"),
        "measure": lambda: vklab.measure(SMALL, 16, variant="matvec", device=device),
        "op": lambda: vklab.mul_mat_id(layer.weights.gate, x, np.tile([0, 1], (16, 1)), "matvec", device=device),
    }
    for _ in range(2):
        with pytest.raises(vklab.Unsupported, match=r"about (21|42) s.*VKLAB_SUBMISSION_S"):
            calls[way]()
    assert 0 < max(taken) < 1.5


def test_long_work_within_the_limit_is_tried_once_and_right(device, slow_gpu):
    layer, x = vklab.MoELayer.random(SMALL, device=device), np.random.default_rng(0).standard_normal((16, 256))
    taken = slow_gpu(2e-7)
    first, tries = layer(x, variant="matvec", residual=True), len(taken)
    assert np.allclose(first, layer.reference(x, residual=True), atol=1e-4)
    assert np.array_equal(layer(x, variant="matvec", residual=True), first)
    assert len(taken) == tries + 1 > 4


def test_scanning_for_rows_counts_as_work():
    def work(variant):
        plan = vklab.explain(vklab.preset("granite-3b"), 4096, variant=variant, device=Capabilities("any"))
        return sum(step.work for step in dry_steps(plan))

    assert work("tiled_sorted") == 4096 * 8 * 3 * 512 * 1536
    assert work("tiled_serial") > 5 * work("tiled_sorted")


@pytest.mark.parametrize("value", ["soon", "0", "nan"])
def test_a_limit_that_is_no_time_is_refused(device, monkeypatch, value):
    monkeypatch.setenv("VKLAB_SUBMISSION_S", value)
    with pytest.raises(ValueError, match=r"VKLAB_SUBMISSION_S .*positive"):
        vklab.MoELayer.random(SMALL, device=device)(np.ones(256))


def test_two_builds_of_ggml_fit_beside_vklab_with_both_layouts_of_gate_and_up(device):
    spec, free = vklab.preset("mixtral-8x7b"), 78 * GIB
    size = spec.experts * spec.expert_bytes
    copies = Method(free_bytes=free).copies(size, device.claiming(memory_bytes=80 * GIB).capabilities)
    assert 0.7 * free < copies * size * (1 + 2 * 5 / 3) < 0.9 * free


@pytest.mark.skipif(sys.platform == "win32", reason="the old compiler is played by a shell script")
def test_with_a_glslc_that_lacks_cooperative_matrices_the_device_runs_without_them(device, tmp_path):
    if not device.capabilities.matrix_shapes:
        pytest.skip("the device has no matrix units to lose")
    old_glslc = tmp_path / "glslc"
    old_glslc.write_text(f"""#!/bin/sh
        for last; do :; done
        [ "$last" = --version ] && echo "shaderc 2023.2" && exit
        if cat "$last" | grep -q -e GL_KHR_cooperative_matrix -e include/fragments.glsl; then
            echo "error: '#extension' : extension not supported: GL_KHR_cooperative_matrix" >&2; exit 1
        fi
        exec "{glslc()[0]}" "$@"
    """)
    old_glslc.chmod(0o755)
    code = f"""if True:
        import numpy as np, vklab
        from vklab.gpu import shader
        shader.find_program = lambda name: {str(old_glslc)!r}
        layer, x = vklab.MoELayer.random(vklab.MoESpec(4, 2, 64, 64, "q8_0")), np.ones((2, 64))
        assert np.allclose(layer(x), layer.reference(x), atol=1e-2)
        assert not [name for name in vklab.variants("mul_mat_id", int8=True) if "coopmat" in name]
        print(vklab.explain(layer, 512).rejected["coopmat"])"""
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(fact in done.stderr for fact in ("matrix units", "shaderc 2023.2", "GL_KHR_cooperative_matrix"))
    assert "shaderc 2023.2" in done.stdout
