"""Each family's checkpoint, read by vklab and computed by its reference, against transformers' own MoE block."""

import json

import numpy as np
import pytest

from vklab.models import load_layer, load_spec
from vklab.models.families import BY_MODEL_TYPE
from vklab.moe import reference
from vklab.moe.accuracy import TOLERANCES, judge

transformers = pytest.importorskip("transformers", minversion="5.27", reason="optional: see docs/models.md")
torch = pytest.importorskip("torch", reason="optional: see docs/models.md")
pytestmark = pytest.mark.slow

SMALL = dict(hidden_size=64, num_hidden_layers=3, num_attention_heads=4, num_key_value_heads=4, num_experts_per_tok=3)
SMALL |= dict(vocab_size=32, pad_token_id=0, bos_token_id=1, eos_token_id=2)
PLAIN = dict(num_local_experts=8, intermediate_size=96)
QWEN = dict(num_experts=8, moe_intermediate_size=96, intermediate_size=32)
ROUTED = dict(n_routed_experts=16, moe_intermediate_size=96, routed_scaling_factor=2.25)
GROUPED = ROUTED | dict(n_group=4, topk_group=2, first_k_dense_replace=1, intermediate_size=32)
LINEAR_ATTENTION = dict(linear_num_key_heads=2, linear_num_value_heads=2, head_dim=16)
LATENT_ATTENTION = dict(q_lora_rank=16, kv_lora_rank=16)
V4_ATTENTION = dict(q_lora_rank=16, o_lora_rank=16, o_groups=2, head_dim=128, index_n_heads=2, num_key_value_heads=1)
LLAMA_4 = PLAIN | dict(interleave_moe_layer_step=2, intermediate_size_mlp=32, head_dim=16)
LFM2 = QWEN | dict(num_dense_layers=1, layer_types=["conv", "full_attention", "conv"])
GEMMA_4 = QWEN | dict(
    enable_moe_block=True, top_k_experts=3, head_dim=16, global_head_dim=16, hidden_size_per_layer_input=0
)
NEMOTRON = GROUPED | dict(hybrid_override_pattern="*E-", moe_shared_expert_intermediate_size=32, head_dim=16)
QWEN_4 = QWEN | LINEAR_ATTENTION | dict(shared_expert_intermediate_size=32)
GLM_5_NEXT = GROUPED | LATENT_ATTENTION | dict(swiglu_limit=1.5, mlp_layer_types=["dense", "sparse", "sparse"])
QWEN_VISION = dict(depth=1, hidden_size=32, num_heads=2, out_hidden_size=64)
TOWERS = [
    ("qwen3_vl_moe", QWEN | dict(head_dim=16), QWEN_VISION),
    ("qwen3_vl_moe", QWEN | dict(head_dim=16, moe_intermediate_size=32), QWEN_VISION),  # gate and up make a square
    ("qwen3_5_moe", QWEN | LINEAR_ATTENTION, QWEN_VISION),
    ("qwen4_exp", QWEN_4, QWEN_VISION),
    ("qwen4_moe", QWEN_4 | dict(norm_topk_prob=False), QWEN_VISION),
    ("glm4v_moe", GROUPED | dict(head_dim=16), QWEN_VISION),
    ("glm5_next", GLM_5_NEXT, QWEN_VISION),
    ("llama4", LLAMA_4, dict(num_hidden_layers=2, hidden_size=32, projector_input_dim=32, projector_output_dim=32)),
]
CASES = [
    ("granitemoe", PLAIN),
    ("mixtral", PLAIN),
    ("olmoe", dict(num_experts=8, intermediate_size=96)),
    ("olmoe", dict(num_experts=8, intermediate_size=96, norm_topk_prob=True)),
    ("qwen3_moe", QWEN),
    ("qwen3_moe", QWEN | dict(norm_topk_prob=True, decoder_sparse_step=2)),
    ("qwen3_next", QWEN | LINEAR_ATTENTION | dict(mlp_only_layers=[2])),
    ("qwen3_5_moe_text", QWEN | LINEAR_ATTENTION),
    ("gpt_oss", PLAIN | dict(swiglu_limit=1.5, swiglu_alpha=1.3)),
    ("gpt_oss", PLAIN | dict(intermediate_size=64)),  # square, as in the real model: a missed transpose still fits
    ("deepseek_v3", GROUPED | LATENT_ATTENTION),
    ("deepseek_v3", GROUPED | LATENT_ATTENTION | dict(norm_topk_prob=False, n_group=1, topk_group=1)),
    ("deepseek_v4", ROUTED | V4_ATTENTION | dict(swiglu_limit=1.5, num_hash_layers=1)),
    ("glm4_moe", GROUPED),
    ("solar_open", ROUTED | dict(n_group=4, topk_group=2)),
    ("exaone_moe", QWEN | dict(n_group=2, topk_group=1)),
    ("mistral4", GROUPED | LATENT_ATTENTION),
    ("mistral4", GROUPED | LATENT_ATTENTION | dict(norm_topk_prob=False, n_group=1, topk_group=1)),
    ("glm4_moe_lite", GROUPED | LATENT_ATTENTION),
    ("glm_moe_dsa", GROUPED | LATENT_ATTENTION),
    ("deepseek_v32", GROUPED | LATENT_ATTENTION),
    ("deepseek_v2", GROUPED | LATENT_ATTENTION),
    ("deepseek_v2", GROUPED | LATENT_ATTENTION | dict(topk_method="group_limited_greedy")),
    ("gemma4_text", GEMMA_4),
    ("nemotron_h", NEMOTRON),
    ("kimi_linear", GROUPED | LATENT_ATTENTION | dict(num_local_experts=16, linear_head_dim=16, linear_num_heads=2)),
    ("mimo_v2_flash", GROUPED | dict(num_key_value_heads=2)),
    ("minimax_m2", PLAIN),
    ("qwen2_moe", QWEN | dict(shared_expert_intermediate_size=32, mlp_only_layers=[0])),
    ("granitemoehybrid", PLAIN | dict(shared_intermediate_size=32, layer_types=["attention"] * 3, mamba_n_heads=4)),
    ("lfm2_moe", LFM2 | dict(routed_scaling_factor=1.5)),
    ("lfm2_moe", LFM2 | dict(use_expert_bias=False, norm_topk_prob=False)),
    ("ernie4_5_moe", dict(moe_num_experts=8, moe_intermediate_size=96, intermediate_size=32, moe_layer_end_index=1)),
    ("hunyuan_v1_moe", dict(num_experts=8, intermediate_size=96, head_dim=16)),
    ("llama4_text", LLAMA_4),
    ("llama4_text", LLAMA_4 | dict(num_experts_per_tok=1)),
]


class GemmaBlock(torch.nn.Module):
    """Gemma 4 has no block: its decoder layer calls these three."""

    def __init__(self, layer):
        super().__init__()
        self.router, self.norm, self.experts = layer.router, layer.pre_feedforward_layernorm_2, layer.experts

    def forward(self, x):
        _, weights, ids = self.router(x[0])
        return self.experts(self.norm(x[0]), ids, weights)


def moe_block(layer):
    if hasattr(layer, "router"):
        return GemmaBlock(layer)
    names = ("block_sparse_moe", "feed_forward", "mlp", "mixer")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


@torch.no_grad()
def randomize(block):
    """Outputs of about 1, which reach the clamps; biases that change the choice; no shared experts."""
    torch.manual_seed(0)
    for name, tensor in block.state_dict().items():
        tensor.normal_(0, 0 if "shared" in name else 0.15 if not name.endswith(("scale", "norm.weight")) else 1)


@torch.no_grad()
def assert_same_output(block, weights):
    x = torch.randn(1, 50, weights.spec.d_model)
    output = block.float().eval()(x)
    expected = (output[0] if isinstance(output, tuple) else output).reshape(x.shape[1:]).numpy()
    assert np.linalg.norm(expected) > 1
    x = block.norm(x) if isinstance(block, GemmaBlock) else x
    assert judge(reference.layer(weights, x[0].numpy()), expected, TOLERANCES["f32"]).fault == ""


def small_model(model_type, settings):
    config = transformers.AutoConfig.for_model(model_type, **SMALL | settings)
    if model_type == "mistral4":  # AutoModelForCausalLM does not list it
        model = transformers.Mistral4ForCausalLM(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    randomize(moe_block(model.model.layers[1]))
    return model


def test_every_family_has_a_case():
    checked = {case[0].removesuffix("_text") for case in CASES + TOWERS} | {"qwen3_omni_moe"}
    assert {name.removesuffix("_text") for name in BY_MODEL_TYPE} - checked == {"kimi_k2"}  # it runs as deepseek_v3


@pytest.mark.parametrize(("model_type", "settings"), CASES)
@pytest.mark.parametrize(
    ("dtype", "format", "saving"),
    [
        (torch.float32, "f32", {}),
        (torch.bfloat16, "bf16", {"max_shard_size": "100KB"}),
        (torch.float16, "f16", {"save_original_format": False}),
    ],
    ids=["as published", "sharded", "fused"],
)
def test_family(tmp_path, model_type, settings, dtype, format, saving):
    model = small_model(model_type, settings).to(dtype)
    model.save_pretrained(tmp_path, **saving)
    weights = load_layer(tmp_path, 1)
    assert weights.spec.formats == (format,) * 3
    assert weights.spec == load_spec(tmp_path / "config.json")
    assert_same_output(moe_block(model.model.layers[1]), weights)

    for index, layer in enumerate(model.model.layers):
        names = " ".join(moe_block(layer).state_dict())
        if "tid2eid" in names or "experts" not in names:
            with pytest.raises(ValueError, match="hash-routed" if "tid2eid" in names else "dense"):
                load_layer(tmp_path, index)
        else:
            assert load_layer(tmp_path, index).spec == weights.spec


@pytest.mark.parametrize(("model_type", "text", "vision"), TOWERS)
def test_language_model_beside_a_vision_tower(tmp_path, model_type, text, vision):
    vision = vision | dict(intermediate_size=32)
    config = transformers.AutoConfig.for_model(model_type, text_config=SMALL | text, vision_config=vision)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    layer = next(layer for name, layer in model.named_modules() if "language" in name and name.endswith("layers.1"))
    randomize(moe_block(layer))
    model.save_pretrained(tmp_path)
    assert_same_output(moe_block(layer), load_layer(tmp_path, 1))


def test_the_thinker_of_qwen3_omni(tmp_path):
    audio = dict(encoder_layers=1, d_model=32, encoder_attention_heads=2, encoder_ffn_dim=32, downsample_hidden_size=8)
    vision = QWEN_VISION | dict(intermediate_size=32)
    thinker = dict(text_config=SMALL | QWEN | dict(head_dim=16), vision_config=vision, audio_config=audio)
    config = transformers.Qwen3OmniMoeConfig(thinker_config=thinker, enable_audio_output=False)
    model = transformers.Qwen3OmniMoeForConditionalGeneration(config)
    block = moe_block(model.thinker.get_decoder().layers[1])
    randomize(block)
    model.save_pretrained(tmp_path)
    assert_same_output(block, load_layer(tmp_path, 1))


def test_gpt_oss_mxfp4(tmp_path):
    from safetensors.torch import save_file
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model = small_model("gpt_oss", PLAIN)
    block = moe_block(model.model.layers[1])
    tensors = dict(block.state_dict())
    for name in ("experts.gate_up_proj", "experts.down_proj"):
        experts, cols, rows = (matrices := tensors.pop(name)).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (experts, rows, cols // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(121, 126, blocks.shape[:-1], dtype=torch.uint8)
        matrices.copy_(convert_moe_packed_tensors(blocks, scales, dtype=torch.float32))
    save_file({f"model.layers.1.mlp.{name}": value for name, value in tensors.items()}, tmp_path / "model.safetensors")
    config = model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    weights = load_layer(tmp_path, 1)
    assert weights.spec.formats == ("mxfp4",) * 3
    assert weights.spec == load_spec(tmp_path)
    assert_same_output(block, weights)
