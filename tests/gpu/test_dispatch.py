"""Device arrays and `device.dispatch`, as a user meets them."""

import numpy as np
import pytest

import vklab

SCALE = """#version 460
layout(local_size_x_id = 0) in;
layout(constant_id = 0) const uint WORKGROUP = 64;
layout(constant_id = 1) const float FACTOR = 2;
layout(push_constant) uniform Arguments { uint n; };
layout(binding = 0) readonly buffer Input { float x[]; };
layout(binding = 1) writeonly buffer Output { float y[]; };
void main() {
    uint i = gl_GlobalInvocationID.x;
    if (i < n) y[i] = FACTOR * x[i];
}
"""


def test_a_shader_runs_with_its_defaults_or_with_the_values_given(device):
    values = np.arange(1000.0)
    x, y = device.array(values), device.empty((1000,), np.float32)
    assert (x.shape, x.dtype, len(x)) == ((1000,), np.float32, 1000)
    device.dispatch(SCALE, 16, Input=x, Output=y, n=990)
    assert np.array_equal(np.asarray(y)[:990], 2 * values[:990]) and np.isnan(np.asarray(y)[990:]).all()
    device.dispatch(SCALE, (32,), Input=values, Output=y, n=1000, FACTOR=-0.5, WORKGROUP=32)
    assert np.array_equal(y, -0.5 * values)


def test_three_axes_vectors_and_narrow_types_from_a_file_with_includes(device, tmp_path, monkeypatch):
    (tmp_path / "kernels").mkdir()
    (tmp_path / "index.glsl").write_text("#define INDEX ((id.z * size.y + id.y) * size.x + id.x)\n")
    (tmp_path / "kernels/sum.comp").write_text("""#version 460
#extension GL_EXT_shader_explicit_arithmetic_types : require
#include "../index.glsl"
layout(local_size_x = 1) in;
layout(push_constant) uniform Arguments { uvec3 size; int offset; };
layout(binding = 0) readonly buffer Bytes { int8_t bytes[]; };
layout(binding = 5) buffer Sums { int sums[]; };
void main() { uvec3 id = gl_WorkGroupID; sums[INDEX] += bytes[INDEX] + offset; }
""")
    monkeypatch.setenv("HOME", str(tmp_path))
    values = np.arange(-15, 15, dtype=np.int8).reshape(5, 3, 2)
    sums = device.array(np.ones((5, 3, 2), int))
    device.dispatch("~/kernels/sum.comp", (2, 3, 5), Bytes=device.array(values), Sums=sums, size=(2, 3, 5), offset=-7)
    assert sums.dtype == np.int32 and np.array_equal(sums, values - 6)
    (tmp_path / "index.glsl").write_text("\n#define INDEX nonsense\n#error edited\n")
    with pytest.raises(ValueError, match=r"index\.glsl:3: error.*edited"):
        device.dispatch(tmp_path / "kernels/sum.comp", 1)


@pytest.mark.parametrize(
    "values",
    [np.zeros((0, 3)), np.float16([1, 2, 3]), np.arange(6).reshape(2, 3).T, [True, False], 2.5, np.array([1.5], ">f4")],
)
def test_arrays_come_back_as_they_went(device, values):
    array = device.array(values)
    assert array.shape == np.shape(values) and np.array_equal(array, values)


@pytest.mark.parametrize(
    ("change", "kind", "words"),
    [
        ({"FACTRO": 3}, ValueError, "does not declare FACTRO; it declares FACTOR, Input"),
        ({"n": -1}, ValueError, "declares n as uint32"),
        ({"n": 1.5}, ValueError, "declares n as uint32"),
        ({"n": None}, ValueError, "declares n, for which there is no value"),
        ({"Output": np.zeros(4)}, TypeError, "Output is not readonly"),
        ({"WORKGROUP": 1 << 20}, vklab.Unsupported, "invocations"),
        ({"grid": (1, 1, 1, 1)}, ValueError, "one to three"),
        ({"grid": 1000 / 64}, TypeError, "grid"),
        ({"grid": (1, 1 << 31)}, vklab.Unsupported, "the limits are"),
        ({"subgroup_size": 3}, ValueError, "subgroup_size"),
        ({"glsl": SCALE.replace("x[i];", "z[i];")}, ValueError, r"cell:10: error: 'z'.*\n +10 \| if \(i < n\)"),
        (
            {"glsl": SCALE.replace("readonly buffer Input { float x[]", "uniform Input { float x[4]")},
            ValueError,
            "buffer",
        ),
        ({"glsl": "no such file.comp"}, OSError, "no such file"),
    ],
    ids=range(13),
)
def test_mistakes_are_named(device, change, kind, words):
    given = {"glsl": SCALE, "grid": 1, "Input": device.empty(4), "Output": device.empty(4), "n": 4} | change
    with pytest.raises(kind, match=words):
        device.dispatch(given.pop("glsl"), given.pop("grid"), **{k: v for k, v in given.items() if v is not None})


def test_what_an_array_cannot_hold_is_refused(device):
    with pytest.raises(ValueError, match="do not fit int32"):
        device.array([1 << 40])
    assert np.asarray(device.array([1 << 40], np.int64))[0] == 1 << 40
    with pytest.raises(TypeError, match="integers or floats"):
        device.array(["a"])
    with pytest.raises(vklab.Unsupported, match="would take"):
        device.empty((1 << 30, 1 << 30))
    with pytest.raises(ValueError, match="Output is on"):
        device.dispatch(SCALE, 1, Input=[1.0], Output=vklab.open_device(device.index).empty(1), n=1)
