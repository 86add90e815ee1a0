"""The capture layer and edited shaders, on a small checkout of our own. vklab's `dispatch` stands in for ggml."""

import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest

import vklab
from vklab.bench.child import Child
from vklab.gpu.shader import glslc
from vklab.llamacpp import spirv
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.checkout import Checkout, ShaderModule, find_shaders
from vklab.llamacpp.tools import find_tool
from vklab.llamacpp.vulkan_layer import build_layer

SCALE = """#version 450
#include "factor.glsl"
layout(local_size_x_id = 0, local_size_y = 2) in;
layout(binding = 0) buffer Values { TYPE values[]; };
layout(push_constant) uniform Sizes { uint count; };
void main() {
    if (gl_GlobalInvocationID.x < count && gl_GlobalInvocationID.y == 0) values[gl_GlobalInvocationID.x] *= FACTOR;
}
"""
GENERATOR = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
int main(int, char **arguments) {  // --glslc PROGRAM --source FILE
    const char *variants[][3] = {
        {"scale.comp", "scale_f32", "float"}, {"scale.comp", "scale_f32_wide", "vec2"}, {"other.comp", "other", "int"}};
    for (auto &each : variants) {
        char command[9000];
        snprintf(command, sizeof command, "'%s' -fshader-stage=compute %s -o %s.spv -O -DTYPE=%s",
                 arguments[2], each[0], each[1], each[2]);
        if (!strcmp(arguments[4], each[0]) && system(command)) return 1;
    }
}
"""
FILES = {
    "scale.comp": SCALE,
    "other.comp": "#version 450\nvoid main() {}\n",
    "factor.glsl": "#define FACTOR 2\n",
    "vulkan-shaders-gen.cpp": GENERATOR,
    "../ggml-vulkan.cpp": "// the host\n",
}


def git(folder, *arguments):
    command = [find_tool("git"), "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    return subprocess.check_output([*command, *arguments], text=True).strip()


def write_sources(root):
    (folder := root / "ggml/src/ggml-vulkan/vulkan-shaders").mkdir(parents=True)
    for name, text in FILES.items():
        (folder / name).write_text(text)
    return folder


@pytest.fixture
def shaders(tmp_path):
    folder = write_sources(root := tmp_path / "a checkout")
    for command in ("init -q", "add -A", "commit -qm unedited"):
        git(root, *command.split())
    return folder


@pytest.fixture
def capture(tmp_path):
    (tmp_path / "capture").mkdir()
    return Capture(tmp_path / "capture")


def built(folder, type="float"):
    return subprocess.check_output([glslc()[0], "-O", f"-DTYPE={type}", "-o", "-", folder / "scale.comp"])


def edit(path, old, new):
    path.write_text(path.read_text().replace(old, new))


def swapped(shaders, capture, module, unedited=False, commit="unknown"):
    checkout = Checkout(shaders, commit, time.time() - 100, capture, unedited)
    checkout.swap({"hash": ShaderModule("scale_f32_small", module)})
    return checkout.review({"hash": "scale_f32_small"}), (capture.folder / "hash.swap").read_bytes()


def test_the_layer_compiles_without_a_warning_and_again_if_it_is_damaged():
    strict = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
    build_layer("capture", *strict).write_bytes(b"damaged")
    assert build_layer("capture", *strict).read_bytes().startswith(b"\x7fELF")


@pytest.mark.parametrize(
    ("valid_bits", "ticks"),
    [(64, [1000, 1500]), (36, [2**36 - 100, 400]), (36, [5 << 36 | 1000, 2 << 36 | 1500])],
    ids=["plain", "the counter wraps", "the invalid bits differ"],
)
def test_a_time_counts_only_the_valid_bits_of_its_timestamps(capture, valid_bits, ticks):
    (capture.folder / "log").write_text(f"begin\nend\nticks 2000000 {valid_bits} {ticks[0]} {ticks[1]}\n")
    assert capture.read().times_us == [1.0]  # 500 ticks of 2 ns


class Host:
    def __init__(self, folder):
        self.capture = Capture(folder)
        os.environ |= self.capture.environment(os.environ)
        self.device = vklab.open_device(validate=True)

    def scale(self, glsl, size):
        values = self.device.array(np.arange(4.0))
        recording = self.capture.record(lambda: self.device.dispatch(glsl, (3, 1), Values=values, count=4, SIZE=size))
        return np.asarray(values).tolist(), recording


def test_the_layer_sees_a_dispatch_and_swaps_its_module(tmp_path):
    glsl = SCALE.replace('#include "factor.glsl"', "layout(constant_id = 0) const uint SIZE = 1;").replace(
        "TYPE", "float"
    )
    with Child(Host, tmp_path) as host:
        tripled, recording = host.call("scale", glsl.replace("FACTOR", "3"), 2)
        replacement = recording.dispatches[0].pipeline.code.read_bytes()
        doubled, recording = host.call("scale", glsl.replace("FACTOR", "2"), 2)
        ((pipeline, grid, barrier),) = recording.dispatches
        assert (doubled, tripled, grid, barrier) == ([0, 2, 4, 6], [0, 3, 6, 9], (3, 1, 1), True)
        assert pipeline.constants == {0: 2} and len(recording.times_us) == 1 and recording.times_us[0] >= 0
        logged_bits = re.search(r"^ticks \d+ (\d+)", (tmp_path / "log").read_text(), re.MULTILINE)[1]
        assert int(logged_bits) == vklab.open_device().capabilities.timestamp_bits
        assert spirv.workgroup(pipeline.code.read_bytes(), pipeline.constants) == (2, 2, 1)
        Capture(tmp_path).swap(pipeline.code.stem, replacement)
        values, recording = host.call("scale", glsl.replace("FACTOR", "2"), 4)  # another size makes a new pipeline
        assert values == tripled and recording.dispatches[0].pipeline.code.read_bytes() == replacement


@pytest.mark.parametrize("type", ["float", "vec2"])
def test_an_edited_include_is_compiled_as_the_variant_that_the_build_ran(shaders, capture, type):
    module = built(shaders, type)
    edit(shaders / "factor.glsl", "2", "3")
    remark, code = swapped(shaders, capture, module)
    assert not remark and code == built(shaders, type) != module


def test_the_other_side_gets_the_unedited_source_of_the_builds_commit(shaders, capture):
    module, commit = built(shaders), git(shaders, "rev-parse", "--short", "HEAD")
    edit(shaders / "factor.glsl", "2", "3")
    git(shaders, "commit", "-qam", "edited")
    assert swapped(shaders, capture, module, unedited=True, commit=f"{commit}-dirty") == ("", module)


def test_the_float_controls_that_ggml_adds_are_kept(shaders, capture):
    def with_rounding():
        text = subprocess.check_output([shutil.which("spirv-dis"), "--raw-id"], input=built(shaders)).decode()
        text = text.replace(
            "OpCapability Shader",
            'OpCapability Shader\nOpCapability RoundingModeRTE\nOpExtension "SPV_KHR_float_controls"',
        )
        text = text.replace("OpExecutionMode %4", "OpExecutionMode %4 RoundingModeRTE 16\nOpExecutionMode %4", 1)
        return subprocess.check_output(["spirv-as", "--preserve-numeric-ids", "-o", "-", "-"], input=text.encode())

    module = with_rounding()
    edit(shaders / "factor.glsl", "2", "3")
    assert swapped(shaders, capture, module)[1][20:] == with_rounding()[20:] != built(shaders)[20:]


@pytest.mark.parametrize(
    ("file", "old", "new", "error", "message"),
    [
        ("scale.comp", "*= FACTOR", "*= nothing", vklab.DeviceError, r"vulkan-shaders/scale\.comp:7: error: 'nothing'"),
        ("factor.glsl", "2\n", "2\nfloat;;(\n", vklab.DeviceError, r"vulkan-shaders/factor\.glsl:2: error"),
        ("scale.comp", "void main", "// a comment\nvoid main", vklab.Unsupported, "scale.comp never ran"),
        ("other.comp", "{}", "{ barrier(); }", vklab.Unsupported, "other.comp never ran.*scale_f32_small"),
        ("scale.comp", "uint count;", "uint more; uint count;", vklab.Unsupported, "host code.*count at byte 4"),
        ("scale.comp", "binding = 0", "binding = 1", vklab.Unsupported, "host code.*binding 1"),
        ("scale.comp", "x_id = 0", "x_id = 5", vklab.Unsupported, "host code.*specialization constant 5"),
        ("../ggml-vulkan.cpp", "host", "new host", vklab.Unsupported, r"host code.*ggml-vulkan\.cpp"),
        ("scale.comp", "", "", vklab.Unsupported, r"HEAD.*no edit"),
    ],
)
@pytest.mark.slow
def test_an_edit_that_cannot_be_timed_says_why(shaders, capture, file, old, new, error, message):
    module = built(shaders)
    edit(shaders / file, old, new)
    with pytest.raises(error, match=message):
        swapped(shaders, capture, module)


def test_of_two_edits_the_one_that_did_not_run_is_named(shaders, capture):
    module = built(shaders)
    edit(shaders / "factor.glsl", "2", "3")
    edit(shaders / "other.comp", "{}", "{ barrier(); }")
    note = swapped(shaders, capture, module)[0]
    assert "other.comp never ran" in note and "factor.glsl" not in note


def test_sources_that_are_not_the_builds_or_not_in_git_are_refused(shaders, capture, tmp_path):
    edit(shaders / "factor.glsl", "2", "3")
    with pytest.raises(vklab.Unsupported, match=r"scale_f32_small .*no shader.*HEAD"):
        swapped(shaders, capture, built(shaders, "vec4"))
    with pytest.raises(vklab.Unsupported, match="git init"):
        swapped(write_sources(tmp_path / "unpacked"), capture, b"")


def test_the_shaders_are_found_from_any_level_of_a_checkout(shaders, tmp_path):
    assert {find_shaders(folder) for folder in [shaders, *shaders.parents[:4]]} == {shaders}
    with pytest.raises(ValueError, match=r"^shaders .*checkout.*llama\.cpp"):
        vklab.Ggml(shaders=tmp_path)


@pytest.mark.slow
def test_a_real_build_does_not_time_an_edit_that_is_none_of_its_shaders(shaders):
    (shaders / "unused.glsl").write_text("")
    outcome = vklab.compare("ggml", vklab.Ggml(shaders=shaders), vklab.MoESpec(4, 2, 64, 64, "q8_0"), 1, rounds=3)
    (row,) = outcome.table.itertuples()
    assert row.verdict == "unsupported" and np.isnan(row.after_us)
    assert "unused.glsl never ran" in row.reason and "topk_moe_f32" in row.reason
    assert "unused.glsl as in HEAD, compiled by" in row.before_build and "device timestamps" in row.before_method
