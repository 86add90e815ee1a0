import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from dataclasses import replace

import numpy as np
import pytest

import vklab
from vklab.gpu import shader as compiler
from vklab.gpu.binding import explained, live_objects, vk
from vklab.gpu.guards import GuardedDevice
from vklab.gpu.program import Program
from vklab.gpu.reflection import reflect
from vklab.gpu.shader import CompileError, Shader, compile_shader
from vklab.gpu.steps import Copy, Dispatch, Fill, Timestamp

SCALE = """#version 460
#include "include/common.glsl"
layout(constant_id = 40) const float FACTOR = 1;
layout(push_constant) uniform Arguments { uint first_workgroup; int offset; };
layout(binding = 0) readonly buffer Source { float source[]; };
layout(binding = 3) writeonly buffer Target { float target[]; };
void main() { target[invocation_index] = FACTOR * source[invocation_index] + offset; }
"""


@pytest.fixture
def shader(tmp_path):
    (tmp_path / "scale.comp").write_text(SCALE)
    return Shader(str(tmp_path / "scale.comp"))


def scale(shader, source, target):
    return Dispatch(
        "scale", shader, source.size // 256, {"FACTOR": 2, "offset": -1, "Source": source, "Target": target}
    )


def python(code, **environment):
    return subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)


def test_the_interface_comes_from_the_shader(shader):
    interface = reflect(compile_shader(shader))
    assert interface.constants["FACTOR"] == (40, "f")
    assert interface.pushed == {"first_workgroup": (0, "I"), "offset": (4, "i")}
    assert interface.buffers == {"Source": (0, False, {"f"}), "Target": (3, True, {"f"})}


def test_barriers_stand_only_between_steps_that_conflict(device, shader):
    a, b, c = (device.upload(np.arange(128, dtype=np.float32)) for _ in range(3))
    assert Program(device, [scale(shader, a, b), scale(shader, a, c)]).barriers == 0
    program = Program(
        device, [Timestamp(), scale(shader, a, b), scale(shader, b, c), Copy(c, a), Fill(b, 0), Timestamp()]
    )
    program.run()
    assert program.barriers == 2 and program.intervals_us()[0] > 0
    assert device.read(a, np.float32).tolist() == [4 * value - 3 for value in range(128)]
    assert not device.read(b, np.uint32).any()


def test_validation_catches_a_missing_barrier_every_time(device, shader, monkeypatch):
    a, b, c = (device.allocate(256) for _ in range(3))
    monkeypatch.setattr(Program, "_add_barrier", lambda *_, **__: None)
    for _ in range(12):  # the layer's own default is to fall silent after ten
        with pytest.raises(vklab.DeviceError, match="READ_AFTER_WRITE"):
            Program(device, [scale(shader, a, b), scale(shader, b, c)])


def test_a_transfer_larger_than_the_staging_buffer(device):
    values = np.arange(9_000_001, dtype=np.uint32)
    assert np.array_equal(device.read(device.upload(values), np.uint32), values)


def test_a_missing_value_is_named(device, shader):
    with pytest.raises(ValueError, match="Target, offset"):
        Program(device, [Dispatch("scale", shader, 1, {"Source": device.allocate(256)})])


def test_a_compile_error_has_its_line(tmp_path):
    (tmp_path / "bad.comp").write_text("#version 460\nvoid main() {\n  nonsense = 1;\n}\n")
    with pytest.raises(CompileError, match=r"bad\.comp:3: error: 'nonsense'"):
        compile_shader(Shader(str(tmp_path / "bad.comp")))


def test_the_cache_is_used_and_survives_damage(shader, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    calls, real = [], compiler.run_glslc
    monkeypatch.setattr(compiler, "run_glslc", lambda each: calls.append(each) or real(each))

    def compile_in_a_new_process():
        compiler._compile_cached.cache_clear()
        return compile_shader(shader)

    spirv = compile_in_a_new_process()
    assert compile_in_a_new_process() == spirv and len(calls) == 1
    (entry,) = (tmp_path / "vklab" / "spirv").iterdir()
    entry.write_bytes(entry.read_bytes()[:-8])
    assert compile_in_a_new_process() == spirv and len(calls) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", shader.path)  # a file: nothing can be written below it
    assert compile_in_a_new_process() == spirv


def test_devices_are_found_by_index_or_name(device):
    assert vklab.open_device(device.name[2:9].upper(), validate=True) is device
    assert vklab.open_device(0) is vklab.open_device("0")
    for wrong in (99, -1, "no such device"):
        with pytest.raises(ValueError, match="matches none of: 0: "):
            vklab.open_device(wrong)
    with pytest.raises(TypeError, match="device"):
        vklab.open_device(1.5)


def test_no_driver():
    result = python("import vklab; vklab.open_device()", VK_DRIVER_FILES="/nowhere.json", VK_ICD_FILENAMES="")
    assert "Unsupported: No Vulkan driver" in result.stderr and "./run" in result.stderr


def test_no_glslc(monkeypatch):
    monkeypatch.setattr(compiler, "find_program", lambda name: None)
    with pytest.raises(vklab.Unsupported, match=r"glslc .*not found.*apt-get"):
        compiler.glslc.__wrapped__()


@pytest.mark.parametrize(
    ("fault", "kind", "advice"),
    [("DeviceLost", vklab.DeviceError, "Restart Python"), ("OutOfDeviceMemory", vklab.Unsupported, "fewer tokens")],
)
def test_the_drivers_errors_say_what_to_do(fault, kind, advice):
    def call():
        raise getattr(vk, f"VkError{fault}")

    with pytest.raises(kind, match=advice):
        explained(call)()


def test_too_much_is_refused_before_anything_is_made(device):
    gc.collect()
    before = live_objects.copy()
    huge = replace(vklab.preset("deepseek-v3"), weights="f32")
    with pytest.raises(vklab.Unsupported, match=r"gate weights .*[\d,]+ bytes"):
        vklab.MoELayer.random(huge, device=device)
    with pytest.raises(vklab.Unsupported, match=r"device memory.* 1,048,576"):
        vklab.measure(vklab.preset("granite-3b"), device=device.claiming(memory_bytes=1 << 20))
    assert live_objects == before


def test_importing_opens_nothing():
    code = "import sys, vklab, vklab.cli; print([m for m in ('vulkan', 'altair', 'ipywidgets') if m in sys.modules])"
    assert python(code).stdout == "[]\n"


def test_nothing_leaks(device):
    def use():
        vklab.MoELayer.random(vklab.MoESpec(4, 2, 96, 96, "q8_0"), device=device)(np.ones((2, 96)))
        gc.collect()
        return live_objects.copy(), threading.active_count()

    first = use()
    assert [use() for _ in range(5)] == [first] * 5


def test_two_threads_share_a_device_and_a_layer(device):
    layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, 96, 96, "q8_0"), device=device)
    batches = [np.random.default_rng(tokens).standard_normal((tokens, 96)) for tokens in (2, 3)]
    expected, agreed = [layer(x) for x in batches], []

    def work(x, y):
        agreed.extend(np.array_equal(layer(x), y) for _ in range(10))

    threads = [threading.Thread(target=work, args=pair) for pair in zip(batches, expected, strict=True)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agreed == [True] * 20


def test_an_interrupt_returns_while_the_device_works_on(device, request):
    """The program's buffers must outlive the caller, and the next call must work."""
    if device.capabilities.kind != "cpu":
        pytest.skip("a GPU would be done too soon")
    values = {"WORKGROUP": 256, "rounds": 4096, "factor": 0.5, "Sink": device.allocate(4)}
    program = Program(device, [Dispatch("probe", Shader("probes/float_rate.comp"), 256, values)])
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    threading.Timer(0.05, signal.pthread_kill, [threading.get_ident(), signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        program.run()
    assert device.queue.unfinished[1] is program
    del program, values
    gc.collect()
    assert vklab.topk_moe([[0.0, 1.0]], 1, device=device)[0].tolist() == [[1]]


def test_what_editors_leave_among_the_shaders_does_not_count(tmp_path, monkeypatch):
    before = compiler.shader_hash()
    monkeypatch.setattr(compiler, "SHADERS", shutil.copytree(compiler.SHADERS, tmp_path / "shaders"))
    for name in (".ipynb_checkpoints/a.comp", "matvec/.ipynb_checkpoints/a.comp", "matvec/a.comp~", "matvec/b.comp/c"):
        (path := compiler.SHADERS / name).parent.mkdir(exist_ok=True)
        path.write_bytes(b"\xff")
    assert compiler.shader_hash() == before


def test_a_forked_worker_says_to_use_spawn():
    code = """if True:
        import multiprocessing, vklab
        layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, 64, 64))
        def old(_): return layer([[1.0] * 64])
        def new(_): return vklab.topk_moe([[0.0, 1.0]], 1)
        old(0)
        with multiprocessing.get_context("fork").Pool(1) as pool:
            for work in (old, new):
                try:
                    pool.map_async(work, [0]).get(60)
                except vklab.Unsupported as error:
                    print("spawn" in str(error))
        print(old(0).shape)"""
    assert python(code).stdout.split("\n") == ["True", "True", "(1, 64)", ""]


def test_a_ctrl_c_in_a_finalizer_is_not_lost():
    code = """if True:
        import signal, time, weakref, vklab
        signal.signal(signal.SIGINT, signal.default_int_handler)
        array = vklab.open_device().empty(1)
        weakref.finalize(array, signal.raise_signal, signal.SIGINT)
        try:
            del array
            for _ in range(3000): time.sleep(0.01)
        except KeyboardInterrupt:
            print("interrupted")"""
    assert python(code).stdout == "interrupted\n"


def test_importing_loads_neither_the_workbench_nor_the_commands():
    loaded = python("import sys, vklab; print(*sys.modules)").stdout.split()
    assert "vklab.gpu" in loaded and not {"vklab.workbench", "vklab.cli", "torch", "IPython"} & set(loaded)


def test_a_nan_from_past_one_buffer_that_is_written_past_another_is_found(device, shader):
    guarded = GuardedDevice(device)
    source, target = guarded.allocate(256), guarded.allocate(256)
    step = scale(shader, source, target)
    Program(guarded, [step]).run()
    assert guarded.stray_write() == ""
    Program(guarded, [replace(step, grid=2)]).run()
    assert "past a buffer" in guarded.stray_write()
