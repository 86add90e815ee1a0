import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from vklab import MoELayer, MoESpec, load_spec, preset
from vklab.cli import main
from vklab.models import find_spec
from vklab.models.families import BY_ARCHITECTURE, BY_MODEL_TYPE


def config(model_type, layers, top_k, d_model, **more):
    return dict(model_type=model_type, num_hidden_layers=layers, num_experts_per_tok=top_k, hidden_size=d_model, **more)


def plain(model_type, layers, experts, top_k, d_model, d_ff, **more):
    return config(model_type, layers, top_k, d_model, num_local_experts=experts, intermediate_size=d_ff, **more)


def qwen(model_type, layers, experts, top_k, d_ff, **more):
    return config(model_type, layers, top_k, 2048, num_experts=experts, moe_intermediate_size=d_ff, **more)


def routed(model_type, layers, experts, top_k, d_model, d_ff, scale, **more):
    more |= dict(n_routed_experts=experts, moe_intermediate_size=d_ff, routed_scaling_factor=scale, n_shared_experts=1)
    return config(model_type, layers, top_k, d_model, intermediate_size=18432, **more)


CONFIGS = {
    "granite-3b": plain("granitemoe", 32, 40, 8, 1536, 512),
    "gpt-oss-20b": plain("gpt_oss", 24, 32, 4, 2880, 2880, swiglu_limit=7.0),
    "mixtral-8x7b": plain("mixtral", 32, 8, 2, 4096, 14336),
    "olmoe-1b-7b": plain("olmoe", 16, 64, 8, 2048, 1024),
    "llama-4-scout": dict(model_type="llama4", text_config=plain("llama4_text", 48, 16, 1, 5120, 8192)),
    "qwen3-30b": qwen("qwen3_moe", 48, 128, 8, 768, norm_topk_prob=True, intermediate_size=6144),
    "qwen3-next-80b": qwen("qwen3_next", 48, 512, 10, 512),
    "qwen3.6-35b": dict(model_type="qwen3_5_moe", text_config=qwen("qwen3_5_moe_text", 40, 256, 8, 512)),
    "deepseek-v3": routed("deepseek_v3", 61, 256, 8, 7168, 2048, 2.5, n_group=8, topk_group=4, first_k_dense_replace=3),
    "deepseek-v4-flash": routed(
        "deepseek_v4", 43, 256, 6, 4096, 2048, 1.5, swiglu_limit=10.0, num_hash_layers=3, scoring_func="sqrtsoftplus"
    ),
    "glm-4.5-air": routed("glm4_moe", 46, 128, 8, 4096, 1408, 1.0, n_group=1, topk_group=1, first_k_dense_replace=1),
}


@pytest.fixture
def write(tmp_path):
    def write(settings, **changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps((CONFIGS[settings] if isinstance(settings, str) else settings) | changes, indent=1))
        return path

    return write


@pytest.mark.parametrize("name", CONFIGS)
def test_a_models_config_gives_its_preset(write, name):
    path = write(name, torch_dtype="bfloat16")
    assert (
        load_spec(path) == load_spec(str(path.parent)) == replace(preset(name, weights="bf16"), name=path.parent.name)
    )


@pytest.mark.parametrize(
    ("changes", "format"),
    [({}, "f16"), ({"dtype": "float32"}, "f32"), ({"quantization_config": {"quant_method": "mxfp4"}}, "mxfp4")],
)
def test_declared_format(write, changes, format):
    assert load_spec(write("gpt-oss-20b", **changes)).weights == format


def group(format, *targets):
    return {"targets": list(targets), "format": format, "weights": {"num_bits": 4}}


def compressed(*groups):
    groups = {f"group_{index}": each for index, each in enumerate(groups)}
    return {"quant_method": "compressed-tensors", "format": "mixed-precision", "config_groups": groups}


MLX_AFFINE = {"group_size": 64, "bits": 4, "mode": "affine"}
MLX_MXFP4 = {"group_size": 32, "bits": 4, "mode": "mxfp4"}
FP4 = {"dtype": "fp4", "group_size": 32}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("key", ["quantization_config", "quantization"])
@pytest.mark.parametrize(
    "section",
    [
        MLX_MXFP4,
        MLX_MXFP4 | {"model.layers.0.self_attn.q_proj": MLX_AFFINE, "model.layers.0.mlp.shared_experts": MLX_AFFINE},
        MLX_AFFINE | {"model.layers.0.mlp.switch_mlp.up_proj": MLX_MXFP4},
        {"quant_method": "compressed-tensors", "format": "mxfp4-pack-quantized"},
        compressed(group("mxfp4-pack-quantized", "Linear")),
        compressed(group("float-quantized", "Linear"), group("mxfp4-pack-quantized", "re:.*experts.*")),
        {"quant_method": "fp8", "expert_dtype": "fp4"},
        {"quant_method": "modelopt", "quant_algo": "W4A8_MXFP4_FP8"},
        {"quant_method": "quark", "global_quant_config": {"weight": FP4}},
    ],
)
def test_mxfp4_wherever_it_is_declared(write, key, section):
    assert load_spec(write("qwen3-30b", dtype="bfloat16", **{key: section})).weights == "mxfp4"
    assert load_spec(write({"text_config": CONFIGS["qwen3-30b"], key: section})).weights == "mxfp4"


@pytest.mark.parametrize(
    ("section", "named"),
    [
        ({"quant_method": "fp8"}, "fp8"),
        ({"quant_method": "mxfp4", "expert_dtype": "fp8"}, "fp8"),
        ({"group_size": 64, "bits": 4}, "4-bit integer"),
        (MLX_AFFINE | {"model.layers.0.self_attn.q_proj": MLX_MXFP4, "lm_head": MLX_MXFP4}, "affine"),
        (MLX_MXFP4 | {"model.layers.0.mlp.experts.up_proj": MLX_AFFINE}, "affine"),
        ({"quant_method": "compressed-tensors", "format": "nvfp4-pack-quantized"}, "nvfp4"),
        ({"quant_method": "quark", "global_quant_config": {"input_tensors": FP4}}, "quark"),
        ({"load_in_4bit": True}, "quantized"),
    ],
)
def test_a_format_that_vklab_lacks_is_announced(write, section, named):
    with pytest.warns(UserWarning, match=f"config.json.*{named}.*bf16") as caught:
        spec = load_spec(write("deepseek-v3", dtype="bfloat16", quantization_config=section))
    assert spec.weights == "bf16"
    assert caught[0].filename == __file__


@pytest.mark.parametrize("keys", [["text_config"], ["language_config"], ["thinker_config", "text_config"]])
def test_the_language_model_inside_another(write, keys):
    settings = CONFIGS["qwen3-30b"]
    for key in reversed(keys):
        settings = {"model_type": "wrapper", "talker_config": {"text_config": CONFIGS["granite-3b"]}, key: settings}
    path = write(settings)
    assert load_spec(path) == replace(preset("qwen3-30b", weights="f16"), name=path.parent.name)


SIGMOID = dict(gating="sigmoid", selection_bias=True)
SHAPE = dict(n_routed_experts=12, num_experts_per_tok=3, moe_intermediate_size=96)
NO_GROUPS = dict(n_group=1, topk_group=1)
LIKE_GLM = SHAPE | NO_GROUPS | dict(routed_scaling_factor=2.5, n_shared_experts=1)
SCALED = dict(scale=2.5, shared_experts=1)


@pytest.mark.parametrize(
    ("model_type", "keys", "fields"),
    [
        ("glm_moe_dsa", LIKE_GLM, SIGMOID | SCALED),
        ("glm4v_moe_text", LIKE_GLM, SIGMOID | SCALED),
        ("solar_open", LIKE_GLM, SIGMOID | SCALED),
        ("exaone_moe", LIKE_GLM, SIGMOID | SCALED),
        ("mistral4", LIKE_GLM, SCALED),
        (
            "glm5_next_text",
            LIKE_GLM | dict(swiglu_limit=9.0),
            SIGMOID | SCALED | dict(activation="swiglu_clamped", glu_limit=9.0),
        ),
        ("qwen4_exp_text", SHAPE, dict(shared_experts=1)),
        ("qwen4_moe_text", SHAPE | dict(norm_topk_prob=False), dict(shared_experts=1, renormalize=False)),
        ("qwen3_omni_moe_text", SHAPE, {}),
        (
            "mimo_v2_flash",
            SHAPE | dict(routed_scaling_factor=None, n_shared_experts=None, moe_layer_freq=[0, 1]),
            SIGMOID,
        ),
        (
            "minimax_m2",
            dict(num_local_experts=12, num_experts_per_tok=3, intermediate_size=96, use_routing_bias=True),
            SIGMOID,
        ),
        (
            "deepseek_v2",
            SHAPE | NO_GROUPS | dict(topk_method="greedy", n_shared_experts=2),
            dict(renormalize=False, shared_experts=2),
        ),
        (
            "ernie4_5_moe",
            dict(moe_num_experts=12, moe_k=3, moe_intermediate_size=96, moe_num_shared_experts=2),
            dict(selection_bias=True, shared_experts=2),
        ),
        (
            "hunyuan_v1_moe",
            dict(num_experts=12, moe_topk=[3, 3], intermediate_size=96, n_group=None),
            dict(shared_experts=1),
        ),
        (
            "deepseek_v2",
            SHAPE | dict(topk_method="group_limited_greedy", n_group=3, topk_group=2),
            dict(renormalize=False, groups=3, groups_kept=2, group_top_k=1),
        ),
        (
            "nemotron_h",
            SHAPE | dict(hybrid_override_pattern="ME", mlp_hidden_act="relu2"),
            SIGMOID | dict(activation="relu2"),
        ),
        (
            "gemma4_text",
            dict(num_experts=12, top_k_experts=3, moe_intermediate_size=96, enable_moe_block=True),
            dict(activation="geglu", expert_scale=True, shared_experts=1),
        ),
        (
            "kimi_linear",
            dict(num_experts=12, num_experts_per_token=3, moe_intermediate_size=96, moe_renormalize=False)
            | dict(num_expert_group=3, topk_group=2, num_shared_experts=1, routed_scaling_factor=2.0),
            SIGMOID | dict(renormalize=False, groups=3, groups_kept=2, shared_experts=1, scale=2.0),
        ),
    ],
)
def test_keys_as_the_makers_publish_them(write, model_type, keys, fields):
    path = write(keys, model_type=model_type, num_hidden_layers=2, hidden_size=64)
    assert load_spec(path) == MoESpec(12, 3, 64, 96, name=path.parent.name, **fields)


@pytest.mark.filterwarnings("error")
def test_experts_in_fp4_beside_a_model_in_fp8(write):
    path = write("deepseek-v4-flash", expert_dtype="fp4", quantization_config={"quant_method": "fp8"})
    assert load_spec(path) == replace(preset("deepseek-v4-flash"), name=path.parent.name)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(write, encoding):
    path = write("granite-3b")
    saved = path.with_name("mine.txt")
    saved.write_text(path.read_text(), encoding, newline="\r\n")
    assert load_spec(saved) == replace(preset("granite-3b", weights="f16"), name="mine")


@pytest.mark.parametrize(
    ("name", "changes", "layer", "message"),
    [
        ("deepseek-v3", {}, 2, "layer 2 is dense.*layer=3"),
        ("deepseek-v3", {"moe_layer_freq": 2}, 5, "layer 5 is dense"),
        ("deepseek-v3", {"first_k_dense_replace": 61}, None, r"no layer.*dense"),
        ("qwen3-30b", {"mlp_only_layers": [7]}, 7, "layer 7 is dense"),
        ("qwen3-30b", {"decoder_sparse_step": 2}, 0, "layer 0 is dense.*layer=1"),
        ("llama-4-scout", {"interleave_moe_layer_step": 2}, 2, "layer 2 is dense"),
        ("deepseek-v4-flash", {}, 0, "layer 0 is hash-routed.*layer=3"),
        ("qwen3-30b", {"mlp_layer_types": ["sparse", "dense"] * 24}, 1, "layer 1 is dense.*layer=0"),
        ("qwen3-30b", {"moe_layer_freq": [0, 0, 1]}, 0, "layer 0 is dense.*layer=2"),
        ("qwen3-30b", {"moe_layer_end_index": 40}, 45, "layer 45 is dense.*layer=40"),
        ("granite-3b", {"model_type": "granitemoehybrid", "num_local_experts": 0}, 0, "dense model"),
        ("qwen3-30b", {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E-"}, 0, "layer 0 is dense.*layer=2"),
        ("qwen3-30b", {"model_type": "nemotron_h", "hybrid_override_pattern": "M*M-"}, 0, "dense model"),
        ("qwen3-30b", {"model_type": "nemotron_h", "moe_latent_size": 512}, 0, "latent space"),
        ("qwen3-30b", {"model_type": "gemma4_text", "enable_moe_block": False}, 0, "dense model"),
        ("granite-3b", {}, 32, r"layer .* 0 to 31\b.* 32.*out of range"),
        ("granite-3b", {}, -1, "out of range"),
        ("granite-3b", {"model_type": "jetmoe"}, 0, "unknown architecture 'jetmoe'"),
        ("granite-3b", {"model_type": None}, 0, r"config.json: model_type .*missing"),
        ("granite-3b", {"num_local_experts": 0, "num_experts_per_tok": 0}, 0, "dense model"),
        ("granite-3b", {"num_experts": 41}, 0, r"num_local_experts .*num_experts .*disagree"),
        ("granite-3b", {"num_local_experts": 10**12}, 0, "from 1 to 1024.*set by num_local_experts"),
        ("granite-3b", {"hidden_size": "1536"}, 0, r"integer.*'1536'.*hidden_size"),
        ("granite-3b", {"num_hidden_layers": 10**12}, 0, r"num_hidden_layers .*from 1\b.*1000000000000"),
        ("granite-3b", {"hidden_act": "gelu"}, 0, "hidden_act must be"),
        ("deepseek-v3", {"topk_method": "greedy"}, 3, "topk_method must be"),
        ("deepseek-v4-flash", {"routed_scaling_factor": None}, 3, "routed_scaling_factor is missing"),
        ("qwen3-30b", {"mlp_only_layers": 7}, 0, r"mlp_only_layers .*a list"),
        ("qwen3-30b", {"mlp_only_layers": ["7"]}, 7, r"mlp_only_layers .*list of int"),
    ],
)
def test_refusals(write, name, changes, layer, message):
    with pytest.raises(ValueError, match=message):
        load_spec(write(name, **changes), layer)


def test_the_manual_lists_every_family():
    manual = (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
    names = [name.removesuffix("_text") for name in [*BY_MODEL_TYPE, *BY_ARCHITECTURE]]
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_dense_model_is_told_from_an_unknown_one(write):
    with pytest.raises(ValueError, match=r"dense model \(gpt2\)"):
        MoELayer.load(write({"model_type": "gpt2", "n_layer": 12}).parent)
    with pytest.raises(ValueError, match="unknown architecture 'dbrx'"):
        MoELayer.load(write({"model_type": "dbrx", "ffn_config": {"moe_num_experts": 16}}).parent)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", r"config.json .*truncated.*JSON"),
        ('{\n"hidden_size": 10', r"config.json .*truncated.*JSON.*line 2"),
        ("<!doctype html>", "not valid JSON"),
        ("[1]", r"config.json .*JSON object"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_not_a_config(tmp_path, text, message):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_spec(tmp_path)


@pytest.mark.parametrize("source", ["", "granite", "models/absent.gguf", "./models/absent", "a/b/c", "a\0b"])
def test_source_that_names_nothing(source):
    with pytest.raises(ValueError, match=r"^source '.*' .*existing file"):
        MoELayer.load(source)


@pytest.mark.parametrize("layer", ["3", 3.0, True, None])
def test_wrong_types(write, layer):
    with pytest.raises(TypeError, match=r"^layer .*integer"):
        MoELayer.load(write("granite-3b"), layer)
    with pytest.raises(TypeError, match="source must be"):
        MoELayer.load(3)


def test_a_file_stands_wherever_a_presets_name_does(write):
    path = write("granite-3b")
    assert find_spec(path) == find_spec(str(path.parent)) == load_spec(path)
    assert find_spec(f"{path}:q4_0") == replace(load_spec(path), weights="q4_0")
    assert find_spec("qwen3.6-35b:f16") == preset("qwen3.6-35b", weights="f16")
    for model, message in (
        ("qwen3.7", "one of granite-1b.*a hub id"),
        ("absent.gguf", r"'absent.gguf' .*existing file"),
    ):
        with pytest.raises(ValueError, match=message):
            find_spec(model)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["bench"], ["compare", "naive", "matvec"], ["doctor", "--variant", "naive"]])
def test_commands_take_a_file_as_their_preset(write, capsys, command):
    path = write(plain("mixtral", 2, 4, 2, 64, 64))
    path = path.rename(path.with_name("my-model.json"))
    assert main([*command, "--preset", str(path), "--tokens", "1"]) == 0
    assert command[0] == "doctor" or "my-model" in capsys.readouterr().out


def test_importing_vklab_leaves_the_hubs_variables_unread():
    """A notebook may set HF_HOME or HF_HUB_OFFLINE after its imports."""
    script = "import sys, vklab.models; print('huggingface_hub.constants' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
