import struct
from dataclasses import fields, replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as GGMLType

from vklab import MoELayer, MoESpec, Quantized, load_spec, preset
from vklab.models import load_layer
from vklab.moe.formats import FORMATS, GGML_FORMATS
from vklab.moe.weights import random_weights

SPEC = MoESpec(4, 2, 64, 32, "q8_0", name="model")
BIASES = {"router_bias": "ffn_gate_inp", "selection_bias": "exp_probs_b"}
BIASES |= {f"{part}_bias": f"ffn_{part}_exps" for part in ("gate", "up", "down")}
SIGMOID = dict(expert_gating_func=2, expert_weights_norm=True, expert_shared_count=1)
GROUPS = dict(expert_group_count=8, expert_group_used_count=4)
V4 = SIGMOID | dict(expert_gating_func=4, expert_weights_scale=1.5, swiglu_clamp_exp=[3.0, 10.0, 5.0])


def block(weights):
    tensors = {f"ffn_{part}_exps.weight": getattr(weights, part) for part in weights.spec.matrix_formats}
    tensors |= {f"{name}.bias": bias for part, name in BIASES.items() if (bias := getattr(weights, part)) is not None}
    return tensors | {"ffn_gate_inp.weight": weights.router}


def write(folder, tensors, spec=SPEC, architecture="qwen3moe", split=0, alignment=None, strings=None, **settings):
    """A model of three layers, written by the gguf package: a dense one, `tensors`, and another MoE layer."""
    writer = gguf.GGUFWriter(folder / "model.gguf", architecture, split_max_tensors=split, small_first_shard=split > 0)
    if alignment:
        writer.add_custom_alignment(alignment)
    shape = dict(block_count=3, expert_count=spec.experts, expert_used_count=spec.top_k, embedding_length=spec.d_model)
    for key, value in (shape | {"feed_forward_length": spec.d_ff} | settings).items():
        if value is not None:
            writer.add_key_value(f"{architecture}.{key}", value, gguf.GGUFValueType.get_type(value))
    for key, value in (strings or {}).items():
        writer.add_string(key, value)
    writer.add_token_list(["a", b"\xff", "größe"])
    dense = {"ffn_up.weight": np.ones((3, 5), np.float32)}
    for layer, parts in enumerate([dense, tensors, block(random_weights(spec, 1)) if tensors else {}]):
        for name, tensor in parts.items():
            if isinstance(tensor, Quantized):
                tensor = tensor.raw, GGML_FORMATS[tensor.format].ggml_type
            data, type = tensor if isinstance(tensor, tuple) else (tensor, None)
            writer.add_tensor(f"blk.{layer}.{name}", data, raw_dtype=type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return min(folder.glob("*.gguf"))


def assert_same(layer, weights):
    for field in fields(weights):
        values = (getattr(side, field.name) for side in (layer.weights, weights))
        np.testing.assert_array_equal(*(getattr(value, "raw", value) for value in values), field.name, strict=True)


@pytest.fixture
def weights():
    return random_weights(SPEC)


@pytest.mark.parametrize(
    ("name", "architecture", "settings"),
    [
        ("granite-3b", "granitemoe", {}),
        ("mixtral-8x7b", "llama", {}),
        ("olmoe-1b-7b", "olmoe", dict(expert_weights_scale=0.0, expert_group_count=0)),
        ("qwen3-30b", "qwen3moe", dict(feed_forward_length=6144, expert_feed_forward_length=32)),
        ("qwen3-next-80b", "qwen3next", {}),
        ("qwen3.6-35b", "qwen35moe", dict(feed_forward_length=None, expert_feed_forward_length=32)),
        ("gpt-oss-20b", "gpt-oss", {}),
        ("deepseek-v3", "deepseek2", SIGMOID | GROUPS | dict(expert_weights_scale=2.5)),
        ("deepseek-v4-flash", "deepseek4", V4),
        ("glm-4.5-air", "glm4moe", SIGMOID),
        ("llama-4-scout", "llama4", {}),
    ],
)
def test_architectures_route_as_their_presets(tmp_path, name, architecture, settings):
    weights = random_weights(replace(preset(name, d_model=64, d_ff=32, weights="q8_0"), name="model"))
    shared = {"ffn_gate_inp_shexp.weight": np.ones(64, np.float32), "ffn_up_shexp.weight": weights.router}
    path = write(tmp_path, block(weights) | shared, weights.spec, architecture, **settings)
    assert_same(MoELayer.load(str(path), 1), weights)
    assert load_spec(path) == weights.spec


BIASED = dict(gating="sigmoid", selection_bias=True)


@pytest.mark.parametrize(
    ("architecture", "settings", "fields"),
    [
        ("granitehybrid", dict(feed_forward_length=[8, 32, 32]), dict(shared_experts=1)),
        ("qwen2moe", {}, dict(renormalize=False, shared_experts=1)),
        ("qwen2moe", dict(feed_forward_length=64), dict(renormalize=False, shared_experts=1)),  # d_ff times top_k
        ("qwen3vlmoe", {}, {}),
        ("qwen4exp", {}, dict(shared_experts=1)),
        ("mistral4", dict(expert_weights_norm=True, expert_group_count=2), dict(groups=2)),
        ("exaone-moe", SIGMOID, BIASED | dict(shared_experts=1)),
        (
            "glm5-next",
            dict(expert_weights_norm=True, swiglu_clamp_exp=9.0),
            BIASED | dict(activation="swiglu_clamped", glu_limit=9.0),
        ),
        ("deepseek2", dict(expert_shared_count=2), dict(renormalize=False, shared_experts=2)),
        (
            "deepseek2",
            dict(expert_weights_norm=True, expert_weights_scale=1.75),
            BIASED | dict(scale=1.75),
        ),  # GLM-4.7-Flash
        ("deepseek32", SIGMOID, BIASED | dict(shared_experts=1)),
        ("glm-dsa", dict(expert_weights_norm=True), BIASED),
        ("kimi-linear", dict(expert_weights_scale=2.5), BIASED | dict(scale=2.5)),
        ("mimo2", {}, BIASED),
        ("minimax-m2", dict(expert_gating_func=2), BIASED),
        ("lfm2moe", dict(expert_gating_func=2), BIASED),
        ("ernie4_5-moe", {}, dict(selection_bias=True)),
        ("hunyuan-moe", {}, dict(shared_experts=1)),
        ("deepseek2", dict(expert_group_count=2), dict(renormalize=False, groups=2, group_top_k=1)),
        ("nemotron_h_moe", dict(expert_weights_norm=True), BIASED | dict(activation="relu2")),
    ],
)
def test_architectures_without_a_preset(tmp_path, architecture, settings, fields):
    weights = random_weights(replace(SPEC, **fields))
    assert_same(MoELayer.load(write(tmp_path, block(weights), weights.spec, architecture, **settings), 1), weights)


def test_gemma_4_routes_from_the_experts_input(tmp_path):
    weights = random_weights(replace(SPEC, activation="geglu", expert_scale=True, shared_experts=1))
    gains = {"ffn_gate_inp.scale": np.full(64, 4, np.float32), "pre_ffw_norm_2.weight": np.full(64, -2, np.float32)}
    tensors = block(weights) | gains | {"ffn_down_exps.scale": weights.expert_scale}
    expected = replace(weights, router=weights.router * (4 / -2 / 64**0.5))
    assert_same(MoELayer.load(write(tmp_path, tensors, architecture="gemma4"), 1), expected)
    tensors["pre_ffw_norm_2.weight"][7] = 0
    with pytest.raises(ValueError, match="gain of zero"):
        MoELayer.load(write(tmp_path, tensors, architecture="gemma4"), 1)


def test_a_format_without_kernels_has_a_spec_and_names_a_layer_that_loads(tmp_path):
    spec = MoESpec(2, 1, 256, 256, "q4_0", name="model")
    first = random_weights(replace(spec, down_weights="iq1_m"))
    path = write(tmp_path, block(first), spec)
    assert load_spec(path) == first.spec
    with pytest.raises(ValueError, match=r"layer 1 .*iq1_m.*layer=2"):
        MoELayer.load(path, 1)
    assert MoELayer.load(path, 2).spec == spec


@pytest.mark.parametrize("first", range(0, len(FORMATS), 3))
def test_another_format_for_each_tensor(tmp_path, first):
    gate, up, down = (2 * list(FORMATS))[first : first + 3]
    weights = random_weights(MoESpec(2, 1, 256, 512, gate, up_weights=up, down_weights=down, name="model"))
    assert_same(MoELayer.load(write(tmp_path, block(weights), weights.spec, alignment=256), 1), weights)


def test_merged_gate_and_up(tmp_path, weights):
    tensors = block(weights)
    halves = [tensors.pop(f"ffn_{part}_exps.weight").raw for part in ("gate", "up")]
    tensors["ffn_gate_up_exps.weight"] = np.concatenate(halves, axis=1), GGMLType.Q8_0
    assert_same(MoELayer.load(write(tmp_path, tensors), 1), weights)


def test_early_mixtral_has_a_tensor_for_each_expert_and_an_f16_router(tmp_path, weights):
    tensors = {"ffn_gate_inp.weight": weights.router.astype(np.float16)}
    for part in ("gate", "up", "down"):
        tensors |= {f"ffn_{part}.{i}.weight": (raw, GGMLType.Q8_0) for i, raw in enumerate(getattr(weights, part).raw)}
    expected = replace(weights, router=tensors["ffn_gate_inp.weight"].astype(np.float32))
    assert_same(MoELayer.load(write(tmp_path, tensors, architecture="llama"), 1), expected)


def test_split_file(tmp_path, weights):
    write(tmp_path, block(weights), split=2)
    parts = sorted(tmp_path.iterdir())
    assert len(parts) == 6
    for part in parts:
        assert_same(MoELayer.load(part, 1), weights)

    with pytest.raises(ValueError, match=r"renamed.gguf .*6 parts.*-00001-of-00006"):
        MoELayer.load(parts[2].rename(tmp_path / "renamed.gguf"), 1)
    with pytest.raises(ValueError, match=f"missing {parts[2].name}"):
        MoELayer.load(parts[0], 1)
    parts[2].write_bytes(parts[3].read_bytes())
    with pytest.raises(ValueError, match="is not part 3 of 6"):
        MoELayer.load(parts[0], 1)


def test_a_file_is_known_by_its_contents(tmp_path, weights):
    path = write(tmp_path, block(weights))
    with pytest.raises(ValueError, match=r"file itself.*model\.gguf"):
        MoELayer.load(tmp_path)
    assert_same(MoELayer.load(path.rename(tmp_path / "model"), 1), weights)


def test_truncated_anywhere(tmp_path, weights):
    path = write(tmp_path, block(weights))
    data = path.read_bytes()
    for size in [*range(0, 1000, 7), len(data) // 2, len(data) - 1]:
        path.write_bytes(data[:size])
        with pytest.raises(ValueError, match=r"model\.gguf is truncated"):
            MoELayer.load(path, 1)


def test_damage_to_the_header_never_escapes_as_another_error(tmp_path, weights):
    path = write(tmp_path, block(weights))
    data, refused = path.read_bytes(), 0
    for offset in range(0, 900, 3):
        path.write_bytes(data[:offset] + b"\xfe" + data[offset + 1 :])
        try:
            load_layer(path, 1)  # MoELayer.load would also upload each layer that survives
        except ValueError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"PK\3\4 an archive", "unknown format"),
        (b"GGUF" + struct.pack("<I", 9), "unknown format.*version 9"),
        (b"GGUF" + struct.pack(">I", 3), "unknown format.*big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "damaged"),
    ],
)
def test_foreign_file(tmp_path, data, message):
    (path := tmp_path / "model.gguf").write_bytes(data)
    with pytest.raises(ValueError, match=message):
        MoELayer.load(path)


def test_a_type_newer_than_the_gguf_package_spoils_only_its_own_layer(tmp_path, weights):
    path = write(tmp_path, block(weights))
    entry = b"blk.2.ffn_up_exps.weight" + struct.pack("<I3Q", 3, 64, 32, 4)
    path.write_bytes(path.read_bytes().replace(entry + bytes([GGMLType.Q8_0]), entry + bytes([200])))
    assert_same(MoELayer.load(path, 1), weights)
    with pytest.raises(ValueError, match=r"unknown format.*type 200.*layer=1"):
        MoELayer.load(path, 2)


def test_tensors_that_share_a_name_or_bytes(tmp_path, weights):
    path = write(tmp_path, block(weights))
    data, entry = path.read_bytes(), b"blk.2.ffn_up_exps.weight" + struct.pack("<I3Q", 3, 64, 32, 4)
    path.write_bytes(data.replace(b"blk.2.ffn_up", b"blk.1.ffn_up"))
    with pytest.raises(ValueError, match=r"two tensors.*blk\.1\.ffn_up"):
        MoELayer.load(path, 1)
    path.write_bytes(data.replace(entry + bytes([GGMLType.Q8_0]), entry + bytes([GGMLType.F16])))
    with pytest.raises(ValueError, match=r"blk\.2\.ffn_up_exps\.weight and .* overlap"):
        MoELayer.load(path, 1)


ONES = np.ones(4, np.float32)


@pytest.mark.parametrize(
    ("tensors", "settings", "layer", "message"),
    [
        ({}, {}, 0, "layer 0 is dense.*layer=1"),
        ({}, {}, 3, r"layer .* 0 to 2\b.* 3.*out of range"),
        ({}, dict(architecture="grok"), 1, "unknown architecture 'grok'"),
        ({}, dict(expert_used_count=None), 1, "expert_used_count is missing"),
        ({}, dict(expert_gating_func=9), 1, r"expert_gating_func .*one of.* 9"),
        ({}, dict(embedding_length=32), 1, r"ffn_gate_inp.weight .* shape \(4, 64\).*\(4, 32\)"),
        ({}, dict(architecture="nemotron_h_moe", moe_latent_size=32), 1, "latent space"),
        ({"ffn_gate_tid2eid.weight": np.ones((9, 2), np.int32)}, {}, 1, "layer 1 is hash-routed.*layer=2"),
        ({"ffn_down_exps.scale": ONES}, {}, 1, "cannot apply blk.1.ffn_down_exps.scale"),
        ({"exp_probs_b.bias": ONES * np.nan}, {}, 1, r"exp_probs_b.bias .*NaN"),
        ({"ffn_up_exps.weight": None}, {}, 1, "incomplete.*no up tensor"),
        ({"ffn_up_exps.weight": (np.ones((4, 32, 80), np.uint8), GGMLType.Q8_1)}, {}, 1, "unknown format q8_1"),
    ],
)
def test_refusals(tmp_path, weights, tensors, settings, layer, message):
    tensors = {name: tensor for name, tensor in (block(weights) | tensors).items() if tensor is not None}
    with pytest.raises(ValueError, match=message):
        MoELayer.load(write(tmp_path, tensors, **settings), layer)


def test_weights_that_need_a_transform_are_refused(tmp_path, weights):
    path = write(tmp_path, block(weights), strings={"prism.hadamard.axis": "input-last-dimension"})
    with pytest.raises(ValueError, match=r"model\.gguf.*prism\.hadamard\.axis"):
        MoELayer.load(path, 1)
    assert load_spec(path) == SPEC


@pytest.mark.parametrize(("format", "named"), [("mxfp4", "scale byte 255"), ("q8_0", "NaN or infinity")])
def test_a_scale_that_is_out_of_range(tmp_path, format, named):
    weights = random_weights(replace(SPEC, weights=format))
    weights.down.raw[2, 5, :2] = 0xFF
    with pytest.raises(ValueError, match=f"down holds .*{named}.*expert 2"):
        MoELayer.load(write(tmp_path, block(weights)), 1)


def test_dense_model(tmp_path):
    with pytest.raises(ValueError, match=r"dense model \(llama\)"):
        MoELayer.load(write(tmp_path, {}, architecture="llama", expert_count=None))
