"""Each family's checkpoint, read by vklab and computed by its reference, against transformers' own MoE block."""

import json

import numpy as np
import pytest
import torch
from small_models import CASES, PLAIN, TOWERS, beside_a_tower, language_model, qwen3_omni

from vklab.models import load_layer, load_spec
from vklab.models.families import BY_MODEL_TYPE
from vklab.moe import reference
from vklab.moe.accuracy import TOLERANCES, judge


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
    model = language_model(model_type, settings)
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
    model = beside_a_tower(model_type, text, vision)
    layer = next(layer for name, layer in model.named_modules() if "language" in name and name.endswith("layers.1"))
    randomize(moe_block(layer))
    model.save_pretrained(tmp_path)
    assert_same_output(moe_block(layer), load_layer(tmp_path, 1))


def test_the_thinker_of_qwen3_omni(tmp_path):
    model = qwen3_omni()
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
