"""Models of transformers on vklab's kernels, against the same models on their own forward."""

import copy
import gc
import weakref

import numpy as np
import pytest
import torch
from small_models import CASES, PLAIN, TOWERS, beside_a_tower, language_model, qwen3_omni
from transformers import AutoModelForCausalLM
from transformers.activations import ACT2FN
from transformers.integrations.moe import use_experts_implementation

import vklab
from vklab.moe.accuracy import TOLERANCES, judge
from vklab.pytorch import experts as wing

TOKENS = torch.tensor([[5, 9, 3, 17, 28, 4], [11, 6, 30, 8, 21, 13]])
LAYOUTS = {"granitemoe": PLAIN, "gpt_oss": PLAIN | dict(swiglu_limit=1.5), "nemotron_h": dict(CASES)["nemotron_h"]}


def experts_of(model):
    return [module for module in model.modules() if hasattr(module, "is_concatenated")]


@torch.no_grad()
def prepared(model):
    """With experts whose outputs are about 1, so that they reach the clamps and decide the logits."""
    torch.manual_seed(0)
    for module in experts_of(model):
        for tensor in module.parameters():
            tensor.normal_(0, 0.15)
    model.set_experts_implementation("eager")
    return model.eval()


def small(model_type="granitemoe"):
    torch.manual_seed(0)
    return prepared(language_model(model_type, LAYOUTS[model_type]))


@torch.no_grad()
def logits(model, implementation):
    model.set_experts_implementation(implementation)
    return model(TOKENS, use_cache=False).logits


def assert_close(ours, theirs, tolerance=TOLERANCES["f32"]):
    assert judge(ours.detach().float().numpy(), theirs.detach().float().numpy(), tolerance).fault == ""


def assert_same_logits(model):
    expected = logits(model, "eager")
    assert_close(logits(model, vklab.experts_implementation(variant="matvec")), expected)
    assert experts_of(model) and all(module in wing._packed for module in experts_of(model))


def inputs(tokens=5, top_k=3):
    torch.manual_seed(1)
    return torch.randn(tokens, 64), torch.rand(tokens, 8).argsort()[:, :top_k], torch.rand(tokens, top_k)


def run(module, implementation, *arguments):
    module.config._experts_implementation = implementation
    with torch.no_grad():
        return module(*arguments)


@pytest.mark.parametrize(("model_type", "settings"), [case for case in CASES if case[0] != "llama4_text"])
def test_each_family_gives_its_own_logits(model_type, settings):
    torch.manual_seed(0)
    assert_same_logits(prepared(language_model(model_type, settings)))


@pytest.mark.parametrize(("model_type", "text", "vision"), [case for case in TOWERS if case[0] != "llama4"])
def test_each_family_with_a_vision_tower_gives_its_own_logits(model_type, text, vision):
    torch.manual_seed(0)
    assert_same_logits(prepared(beside_a_tower(model_type, text, vision)))


def test_the_thinker_of_qwen3_omni_gives_its_own_logits():
    torch.manual_seed(0)
    assert_same_logits(prepared(qwen3_omni().thinker))


def test_llama_4_lacks_the_interface():
    assert experts_of(language_model("llama4_text", dict(CASES)["llama4_text"])) == []


@pytest.mark.parametrize("model_type", LAYOUTS)
@pytest.mark.parametrize(("dtype", "format"), [(torch.float16, "f16"), (torch.bfloat16, "bf16")])
def test_narrow_floats_go_in_and_come_out(model_type, dtype, format):
    module = experts_of(small(model_type))[0].to(dtype)
    x, ids, shares = inputs()
    y = run(module, vklab.experts_implementation(variant="matvec"), x.to(dtype), ids, shares.to(dtype))
    assert (y.dtype, wing._packed[module].layer(3).spec.weights) == (dtype, format)
    exact = run(module.float(), "eager", x.to(dtype).float(), ids, shares.to(dtype).float())
    assert_close(y, exact, torch.finfo(dtype).eps / 2)  # only the result is rounded


@pytest.mark.parametrize("model_type", LAYOUTS)
@pytest.mark.parametrize(("weights", "encoder"), [("q4_0", None), ("iq4_nl", vklab.Ggml())])
def test_a_format_gives_the_logits_of_its_dequantized_weights(model_type, weights, encoder):
    model = small(model_type)
    ours = logits(model, vklab.experts_implementation(weights=weights, encoder=encoder, variant="matvec"))
    assert (ours - logits(model, "eager")).norm() > 0.01 * ours.norm()
    for module in experts_of(model):
        for tensor in module.parameters():
            if tensor.ndim == 3:
                rows = tensor.data.mT if module.is_transposed else tensor.data
                rows.copy_(torch.tensor(vklab.quantize(rows, weights, encoder=encoder).dequantize()))
    assert_close(ours, logits(model, "eager"))


@pytest.mark.parametrize("model_type", LAYOUTS)
def test_an_id_past_the_last_expert_means_none(model_type):
    module = experts_of(small(model_type))[0]
    x, ids, shares = inputs()
    is_empty = torch.arange(15).view(5, 3) < 4
    none = len(module.down_proj)
    ours = vklab.experts_implementation(variant="matvec")
    y = run(module, ours, x, ids.masked_fill(is_empty, none), shares)
    assert_close(y, run(module, "eager", x, ids, shares.masked_fill(is_empty, 0)))
    assert not y[0].any()
    with pytest.raises(ValueError, match=f"ids.* is {none + 1}"):
        run(module, ours, x, ids.masked_fill(is_empty, none + 1), shares)


def test_arguments_by_name_and_no_tokens():
    module = experts_of(small("gpt_oss"))[0]
    x, ids, shares = inputs()
    ours = vklab.experts_implementation(variant="matvec")
    assert run(module, ours, x[:0], ids[:0], shares[:0]).shape == (0, 64)
    assert_close(module(x, routing_weights=shares, router_indices=ids), run(module, "eager", x, ids, shares))


def test_generate_under_the_validation_layer(device):
    model = small()
    options = dict(max_new_tokens=4, do_sample=False, output_logits=True, return_dict_in_generate=True)
    expected = model.generate(TOKENS, **options)
    model.set_experts_implementation(vklab.experts_implementation(device=device))
    ours = model.generate(TOKENS, **options)
    assert torch.equal(ours.sequences, expected.sequences)
    assert_close(torch.stack(ours.logits), torch.stack(expected.logits), TOLERANCES["f16"])  # a GPU's plan may use f16
    assert wing._packed[experts_of(model)[0]].layer(3).device is device


def test_from_pretrained_takes_the_name_and_a_saved_model_forgets_it(tmp_path):
    model = small()
    ours = vklab.experts_implementation(variant="matvec")
    expected = logits(model, ours)
    model.save_pretrained(tmp_path)
    assert "vklab" not in (tmp_path / "config.json").read_text()
    with torch.inference_mode():
        loaded = AutoModelForCausalLM.from_pretrained(tmp_path, experts_implementation=ours)
        assert torch.equal(loaded(TOKENS).logits, expected)
    assert experts_of(loaded)[0] in wing._packed


def test_a_plain_call_works_and_gradients_are_refused():
    model = small()
    model.set_experts_implementation(vklab.experts_implementation(variant="matvec"))
    with pytest.raises(vklab.Unsupported, match="no gradients"):
        model(TOKENS, labels=TOKENS).loss.backward()
    with pytest.raises(vklab.Unsupported, match="no gradients"):
        experts_of(model)[0](*inputs()).sum().backward()  # only the weights ask for them


CHANGES = {
    "in place": lambda module: module.down_proj.mul_(2),
    "through data": lambda module: module.gate_up_proj.data.neg_(),
    "one value, through numpy": lambda module: module.down_proj.data.numpy()[3, 7, 1:2].fill(9),
    "rows swapped": lambda module: module.down_proj.data.copy_(module.down_proj.flip(1)),
    "columns swapped": lambda module: module.down_proj.data.copy_(module.down_proj.roll(2, 2)),
    "a new parameter": lambda module: setattr(module, "down_proj", torch.nn.Parameter(-module.down_proj)),
    "a bias": lambda module: module.down_proj_bias.data.add_(1),
    "the clamp": lambda module: setattr(module, "limit", 0.5),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_later_change_is_followed(change):
    module = experts_of(small("gpt_oss"))[0]
    ours = vklab.experts_implementation(variant="matvec")
    before = run(module, ours, *inputs(top_k=8))
    with torch.no_grad():
        change(module)
    after = run(module, ours, *inputs(top_k=8))
    assert not torch.equal(before, after)
    assert_close(after, run(module, "eager", *inputs(top_k=8)))


def test_widths_that_fill_no_whole_word():
    model = prepared(language_model("granitemoe", PLAIN | dict(intermediate_size=37)))
    assert_same_logits(model)
    experts_of(model)[0].down_proj.data[:, :, -1] = 1
    assert_same_logits(model)


def test_weights_are_packed_once_for_any_k_and_freed_with_their_module(capsys):
    module = copy.deepcopy(experts_of(small())[0])
    for top_k in (3, 2, 8, 3):
        y = run(module, vklab.experts_implementation(variant="matvec"), *inputs(top_k=top_k))
        assert_close(y, run(module, "eager", *inputs(top_k=top_k)))
    shown = capsys.readouterr().err
    assert "Packing GraniteMoeExperts" in shown and shown.count(" 0/4") == 1

    def buffer():
        return weakref.ref(wing._packed[module].layer(3)._experts_by_layout["planes"].up)

    first = buffer()
    run(module, vklab.experts_implementation(weights="q8_0", variant="matvec"), *inputs())
    second = buffer()
    gc.collect()
    assert first() is None and second() is not None
    module = None
    gc.collect()
    assert second() is None


@pytest.mark.parametrize(
    ("model_type", "activation", "name"),
    [("granitemoe", "gelu", "GELUActivation"), ("granitemoe", "relu", "ReLU"), ("nemotron_h", "silu", "SiLU")],
)
def test_an_activation_that_vklab_lacks_is_refused_by_name(model_type, activation, name):
    module = experts_of(small(model_type))[0]
    module.act_fn = ACT2FN[activation]
    with pytest.raises(vklab.Unsupported, match=f"activation of {type(module).__name__}: {name}"):
        run(module, vklab.experts_implementation(), *inputs())


def test_a_forward_that_does_more_than_it_declares_is_refused():
    plain = experts_of(small())[0]

    @use_experts_implementation
    class Doubling(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.gate_up_proj, self.down_proj, self.act_fn = plain.gate_up_proj, plain.down_proj, plain.act_fn
            self.num_experts = 8

        def forward(self, x, ids, shares):
            return 2 * type(plain).forward.__wrapped__(self, x, ids, shares)

    module = Doubling(plain.config)
    for _ in range(2):
        with pytest.raises(vklab.Unsupported, match="forward of Doubling"):
            run(module, vklab.experts_implementation(), *inputs())


def test_kernels_that_are_wrong_are_refused(monkeypatch):
    right = vklab.MoELayer.__call__
    monkeypatch.setattr(vklab.MoELayer, "__call__", lambda *arguments, **named: 1.01 * right(*arguments, **named))
    monkeypatch.setattr(wing, "_registered", [])
    with pytest.raises(vklab.DeviceError, match="wrong result for GraniteMoeExperts"):
        run(experts_of(small())[0], vklab.experts_implementation(variant="matvec"), *inputs())


@pytest.mark.parametrize(
    ("spoil", "weights", "kind", "words"),
    [
        (lambda module: setattr(module, "has_post_expert_norm", True), None, vklab.Unsupported, "a norm after"),
        (lambda module: module.double(), None, vklab.Unsupported, "gate_up_proj is torch.float64"),
        (lambda module: module.to("meta"), None, vklab.Unsupported, "meta device"),
        (lambda module: module.down_proj.data[2].fill_(np.nan), None, ValueError, "down holds NaN.*expert 2"),
        (lambda module: None, "q4_k", ValueError, "multiple of 256 for q4_k, not 64"),
    ],
)
def test_weights_that_cannot_run_are_refused_with_the_reason(spoil, weights, kind, words):
    module = experts_of(small())[0]
    spoil(module)
    with pytest.raises(kind, match=words):
        run(module, vklab.experts_implementation(weights=weights), *inputs())


def test_parameters_and_bf16_tensors_are_arrays():
    torch.manual_seed(0)
    shapes = [(8, 64), (8, 96, 64), (8, 96, 64), (8, 64, 96)]
    parameters = [torch.nn.Parameter(torch.randn(shape).bfloat16() / 8) for shape in shapes]
    floats = [parameter.detach().float().numpy() for parameter in parameters]
    layer = vklab.MoELayer.from_arrays(*parameters, top_k=3)
    assert layer.spec.formats == ("bf16",) * 3
    np.testing.assert_array_equal(layer.weights.down.dequantize(), floats[3])
    np.testing.assert_array_equal(vklab.quantize(parameters[1], "q8_0").raw, vklab.quantize(floats[1], "q8_0").raw)
    x = parameters[0]
    np.testing.assert_array_equal(layer(x, variant="matvec"), layer(floats[0], variant="matvec"))
    y = vklab.mul_mat_id(parameters[1], x, torch.zeros(8, 1, dtype=torch.int64), variant="matvec")
    assert judge(y[:, 0], floats[0] @ floats[1][0].T, TOLERANCES["f32"]).fault == ""
