"""Device arrays and `device.dispatch`, as a user meets them."""

import copy
import pickle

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
        ({"FACTRO": 3}, ValueError, "FACTRO.*FACTOR, Input"),
        ({"n": -1}, ValueError, " n .*uint32"),
        ({"n": 1.5}, ValueError, " n .*uint32"),
        ({"n": None}, ValueError, " n,.*no value"),
        ({"Output": np.zeros(4)}, TypeError, "Output.*readonly"),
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
    with pytest.raises(ValueError, match=r"int32.*1099511627776"):
        device.array([1 << 40])
    assert np.asarray(device.array([1 << 40], np.int64))[0] == 1 << 40
    with pytest.raises(TypeError, match="integers or floats"):
        device.array(["a"])
    with pytest.raises(vklab.Unsupported, match="would take"):
        device.empty((1 << 30, 1 << 30))
    with pytest.raises(ValueError, match="Output is on"):
        device.dispatch(SCALE, 1, Input=[1.0], Output=vklab.open_device(device.index).empty(1), n=1)


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([300.0], "u1"),
        ([-1.0], "u1"),
        ([-1], "u8"),
        ([1.5], "i4"),
        ([np.nan], "i4"),
        ([2.0**63], "i8"),
        (np.float32([2**31]), "i4"),
        ([1e5], "f2"),
        ([70_000], "f2"),
        (1e39, None),
    ],
)
def test_a_value_that_the_dtype_cannot_hold_is_refused(device, values, dtype):
    with pytest.raises(ValueError, match=f"do not fit {np.dtype(dtype or 'f4')}"):
        device.array(values, dtype)


def test_values_that_the_dtype_holds_are_converted(device):
    assert np.asarray(device.array([255.0, 0.0], "u1")).tolist() == [255, 0]
    assert np.asarray(device.array([np.inf, 0.1], "f2")).tolist() == [np.inf, np.float16(0.1)]
    with pytest.raises(TypeError, match="complex"):
        device.array([1j], "f4")


def as_floats(device, members, values, element="x[i]"):
    """Four elements of a block with these members, as a shader sees them."""
    glsl = f"""#version 460
    #extension GL_EXT_shader_explicit_arithmetic_types : require
    layout(local_size_x = 4) in;
    layout(binding = 0) readonly buffer Input {{ {members}; }};
    layout(binding = 1) writeonly buffer Output {{ float y[]; }};
    void main() {{ uint i = gl_LocalInvocationID.x; y[i] = float({element}); }}"""
    y = device.empty(4)
    device.dispatch(glsl, 1, Input=values, Output=y)
    return np.asarray(y).tolist()


@pytest.mark.parametrize("kind", ["float", "double", "float16_t", "int", "int8_t", "int64_t", "uint8_t", "uint"])
def test_numbers_arrive_as_the_same_numbers_in_a_block_of_any_type(device, kind):
    assert as_floats(device, f"{kind} x[]", np.arange(1, 5)) == [1, 2, 3, 4]
    if not kind.startswith("uint"):
        assert as_floats(device, f"{kind} x[]", np.arange(1.0, 5.0)) == [1, 2, 3, 4]


def test_the_type_is_found_inside_vectors_and_matrices(device):
    assert as_floats(device, "vec4 x[]", [1, 2, 3, 4], "x[0][i]") == [1, 2, 3, 4]
    assert as_floats(device, "mat2 x", [1, 2, 3, 4], "x[i / 2][i % 2]") == [1, 2, 3, 4]


def test_packed_data_goes_as_it_is_into_uint_and_into_a_block_of_several_types(device):
    halves = np.float16([1, 2, 3, 4])
    for values in (halves, device.array(halves), halves.view(np.uint8)):
        assert as_floats(device, "uint x[]", values, "unpackHalf2x16(x[i / 2])[i % 2]") == [1, 2, 3, 4]
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([2, 4, 6, 8]), np.uint8)
    assert as_floats(device, "float16_t scale; int8_t x[]", block, "scale * float16_t(x[i])") == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("members", "values", "on_device", "words"),
    [
        ("float x[]", np.arange(4), True, "Input holds float32.*int32"),
        ("double x[]", np.arange(4.0), True, "Input holds float64.*float32"),
        ("int x[]", [0.5] * 4, False, "Input .*int32.*0.5"),
        ("int8_t x[]", [200] * 4, False, "Input .*int8.*200"),
        ("float x[]", np.zeros(16, np.uint8), False, "Input .*numbers or packed bits"),
        ("uint16_t x[]", np.float16([1, 2, 3, 4]), False, "Input .*numbers or packed bits"),
        ("uint n; float x[]", np.arange(5), False, r"Input .*float32 and uint32.*int64"),
    ],
)
def test_an_array_that_a_block_would_misread_is_refused(device, members, values, on_device, words):
    with pytest.raises((TypeError, ValueError), match=words):
        as_floats(device, members, device.array(values) if on_device else values)


def test_two_blocks_on_one_binding_take_only_one_array(device):
    glsl = SCALE.replace("binding = 1", "binding = 0")
    x = device.array([1.0, 2.0])
    with pytest.raises(ValueError, match=r"(Input.*Output|Output.*Input).*binding"):
        device.dispatch(glsl, 1, Input=x, Output=device.empty(2), n=2)
    device.dispatch(glsl, 1, Input=x, Output=x, n=2)
    assert np.asarray(x).tolist() == [2, 4]


def test_pickling_a_device_array_is_refused_with_the_way_out(device):
    with pytest.raises(TypeError, match=r"device array.*np\.asarray"):
        pickle.dumps(device.array([1.0]))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_a_layers_result_outlives_the_next_calls(device, duplicate):
    layer = vklab.MoELayer.random(vklab.MoESpec(4, 2, 96, 96, "q8_0"), device=device)
    x = np.ones((2, 96))
    kept = duplicate(layer(device.array(x)))
    for _ in range(3):
        layer(device.array(-x))
    assert np.array_equal(kept, layer(x))
