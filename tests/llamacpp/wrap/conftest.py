"""Small models whose experts matter to every logit, and llama.cpp's programs with and without `vklab wrap`."""

import os
import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import pytest

import vklab
from vklab.llamacpp.stand_in import add_ascii_tokenizer
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import random_quantized

EXPERTS = 8
VOCABULARY = 160
HEAD_SIZE = 32
TEXT = Path(__file__).parents[3] / "notebooks" / "data" / "routing-text.txt"
# Lavapipe takes a minute to compile ggml's dense products. This also leaves the experts as the only difference.
DENSE_ON_CPU = [
    "-ot",
    r"(attn_[qkv]|ssm_in|ssm_out|output|shexp|ffn_gate|ffn_up|ffn_down)\.weight=CPU",
    "-nkvo",
    "--no-op-offload",
]

# One architecture for each way in which llama.cpp builds a block: its further settings, and its further parts.
_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
ARCHITECTURES = {
    "llama": ({}, "ffn_norm"),
    "granitemoe": ({"logit_scale": 1.0}, "ffn_norm"),
    "qwen3moe": ({}, "ffn_norm head_norms"),
    "qwen2moe": ({"expert_shared_feed_forward_length": 64}, "ffn_norm shared shared_gate"),
    "gpt-oss": ({"attention.sliding_window": 128}, "post_attention_norm biases"),
    "glm4moe": (
        _SIGMOID | {"expert_shared_count": 1, "expert_group_count": 4, "expert_group_used_count": 2},
        "post_attention_norm selection_bias shared",
    ),
    "llama4": ({"interleave_moe_layer_step": 1, "expert_used_count": 1}, "ffn_norm shared"),
    "gemma4": (
        {
            "attention.sliding_window": 128,
            "attention.sliding_window_pattern": [True, False],
            "attention.key_length_swa": HEAD_SIZE,
            "attention.value_length_swa": HEAD_SIZE,
            "embedding_length_per_layer_input": 0,
        },
        "ffn_norm post_attention_norm post_ffw_norm pre_ffw_norm_2 post_ffw_norm_1 post_ffw_norm_2 head_norms gemma",
    ),
    "nemotron_h_moe": (
        _SIGMOID
        | {"ssm.conv_kernel": 4, "ssm.inner_size": 64, "ssm.state_size": 16, "ssm.time_step_rank": 2}
        | {"ssm.group_count": 1, "block_count": 4}
        | {"feed_forward_length": [64, 64, 0, 0], "attention.head_count_kv": [0, 0, 0, 2]}
        | {"expert_shared_feed_forward_length": 64, "attention.layer_norm_epsilon": 1e-5},
        "selection_bias shared no_gate hybrid",
    ),
    "grok": ({}, "ffn_norm attn_output_norm layer_output_norm"),
}


class ModelWriter:
    def __init__(self, path, architecture, d_model, d_ff, seed, **options):
        self.file = gguf.GGUFWriter(path, architecture, **options)
        self.rng = np.random.default_rng(seed)
        self.d_model = d_model
        self.d_ff = d_ff

    def matrix(self, name, *shape, format="f32"):
        stack = random_quantized(self.rng, (1, int(np.prod(shape[:-1])), shape[-1]), format, shape[-1] ** -0.5)
        raw = stack.raw.reshape(*shape[:-1], -1)
        self.file.add_tensor(name, raw, raw_dtype=GGML_FORMATS[format].ggml_type)

    def vector(self, name, *shape, mean=0.0, spread=0.2):
        self.file.add_tensor(name, self.rng.normal(mean, spread, shape).astype(np.float32))

    def attention(self, block, parts):
        for name in ("q", "k", "v", "output"):
            self.matrix(f"{block}.attn_{name}.weight", self.d_model, self.d_model)
            if "biases" in parts:
                self.vector(f"{block}.attn_{name}.bias", self.d_model)
        if "biases" in parts:
            self.vector(f"{block}.attn_sinks.weight", self.d_model // HEAD_SIZE)
        if "head_norms" in parts:
            self.vector(f"{block}.attn_q_norm.weight", HEAD_SIZE, mean=0.5, spread=0.1)
            self.vector(f"{block}.attn_k_norm.weight", HEAD_SIZE, mean=0.5, spread=0.1)

    def mamba(self, block):
        self.matrix(f"{block}.ssm_in.weight", 2 * 64 + 2 * 16 + 2, self.d_model)
        self.matrix(f"{block}.ssm_out.weight", self.d_model, 64)
        self.vector(f"{block}.ssm_conv1d.weight", 64 + 2 * 16, 4)
        self.vector(f"{block}.ssm_conv1d.bias", 64 + 2 * 16)
        self.vector(f"{block}.ssm_dt.bias", 2)
        self.vector(f"{block}.ssm_a", 2, 1, mean=-1)
        self.vector(f"{block}.ssm_d", 2, 1, mean=1)
        self.vector(f"{block}.ssm_norm.weight", 1, 64, mean=1)

    def experts(self, block, parts, formats):
        shapes = {"gate": (self.d_ff, self.d_model), "up": (self.d_ff, self.d_model), "down": (self.d_model, self.d_ff)}
        if "no_gate" in parts:
            del shapes["gate"]
        routed = shapes
        if "gemma" in parts:
            routed = {"gate_up": (2 * self.d_ff, self.d_model), "down": shapes["down"]}
            self.vector(f"{block}.ffn_gate_inp.scale", self.d_model, mean=self.d_model**0.5)
            self.vector(f"{block}.ffn_down_exps.scale", EXPERTS, mean=1)
        self.matrix(f"{block}.ffn_gate_inp.weight", EXPERTS, self.d_model)
        for (name, shape), format in zip(routed.items(), formats, strict=False):
            self.matrix(f"{block}.ffn_{name}_exps.weight", EXPERTS, *shape, format=format)
            if "biases" in parts:
                self.vector(f"{block}.ffn_{name}_exps.bias", EXPERTS, shape[0])
        for name, shape in shapes.items():
            if "shared" in parts:
                self.matrix(f"{block}.ffn_{name}_shexp.weight", *shape)
            if "gemma" in parts:
                self.matrix(f"{block}.ffn_{name}.weight", *shape)
        if "biases" in parts:
            self.vector(f"{block}.ffn_gate_inp.bias", EXPERTS)
        if "selection_bias" in parts:
            self.vector(f"{block}.exp_probs_b.bias", EXPERTS, spread=0.1)
        if "shared_gate" in parts:
            self.vector(f"{block}.ffn_gate_inp_shexp.weight", self.d_model)

    def finish(self):
        self.file.write_header_to_file()
        self.file.write_kv_data_to_file()
        self.file.write_tensors_to_file()
        self.file.close()
        return self.file.format_shard_names(self.file.path)[0]


def write_model(path, architecture="llama", formats=(("f16",) * 3,) * 2, d_model=64, d_ff=64, seed=0, **options):
    """It has a block for each of `formats`, which are those of gate, up and down. Returns its first file."""
    settings, parts = ARCHITECTURES[architecture]
    parts = parts.split()
    writer = ModelWriter(path, architecture, d_model, d_ff, seed, **options)
    common = {
        "block_count": len(formats),
        "context_length": 512,
        "embedding_length": d_model,
        "feed_forward_length": d_ff,
        "expert_feed_forward_length": d_ff,
        "expert_count": EXPERTS,
        "expert_used_count": 3,
        "attention.head_count": d_model // HEAD_SIZE,
        "attention.head_count_kv": d_model // HEAD_SIZE,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    adders = {int: writer.file.add_uint32, float: writer.file.add_float32, bool: writer.file.add_bool}
    for key, value in (common | settings).items():
        adders.get(type(value), writer.file.add_array)(f"{architecture}.{key}", value)
    add_ascii_tokenizer(writer.file, VOCABULARY)

    writer.vector("token_embd.weight", VOCABULARY, d_model, spread=0.5)
    writer.vector("output_norm.weight", d_model, mean=1)
    writer.matrix("output.weight", VOCABULARY, d_model)
    for index, block_formats in enumerate(formats):
        for norm in ("attn_norm", *(part for part in parts if re.search(r"_norm(_\d)?$", part))):
            writer.vector(f"blk.{index}.{norm}.weight", d_model, mean=1)
        if "hybrid" not in parts:
            writer.attention(f"blk.{index}", parts)
        writer.experts(f"blk.{index}", parts, block_formats)
    if "gemma" in parts:
        writer.vector("rope_freqs.weight", HEAD_SIZE // 2, mean=1)
    if "hybrid" in parts:  # each of its blocks has only experts, only Mamba, or only attention
        writer.mamba("blk.2")
        writer.attention("blk.3", parts)
        writer.vector("blk.2.attn_norm.weight", d_model, mean=1)
        writer.vector("blk.3.attn_norm.weight", d_model, mean=1)
    return writer.finish()


def write_lora(path, tensor, rows, cols, experts=()):
    """An adapter for one matrix of a default model."""
    writer = ModelWriter(path, "llama", d_model=64, d_ff=64, seed=1)
    writer.file.add_type("adapter")
    writer.file.add_string("adapter.type", "lora")
    writer.file.add_float32("adapter.lora.alpha", 32.0)
    writer.matrix(f"{tensor}.lora_a", *experts, 32, cols)
    writer.matrix(f"{tensor}.lora_b", *experts, rows, 32)
    return writer.finish()


@dataclass
class Quality:
    """Against llama.cpp's CPU backend."""

    perplexity_ratio: float
    divergence: float
    stderr: str


class Llama:
    """The programs in $VKLAB_LLAMA_BIN, by default those of this environment."""

    dense_on_cpu = DENSE_ON_CPU
    write_model = staticmethod(write_model)
    write_lora = staticmethod(write_lora)

    def __init__(self, scratch):
        self.folder = Path(os.environ.get("VKLAB_LLAMA_BIN") or Path(sys.prefix, "bin"))
        self.text = scratch / "text.txt"
        self.text.write_bytes(TEXT.read_text(encoding="utf-8").encode("ascii", "ignore"))
        self._logits = scratch / "logits"
        device = vklab.open_device()
        self.env = dict(os.environ, GGML_VK_VISIBLE_DEVICES=str(device.index))
        if device.capabilities.is_lavapipe:  # where ggml's matrix shaders are wrong, and slow to compile
            self.env |= {"GGML_VK_DISABLE_COOPMAT": "1", "GGML_VK_DISABLE_COOPMAT2": "1"}

    def command(self, program, *arguments, wrap=()):
        """`wrap` has the options of `vklab wrap`, or is None for llama.cpp alone."""
        prefix = [] if wrap is None else [sys.executable, "-m", "vklab", "wrap", *wrap, "--"]
        return [*map(str, prefix), str(self.folder / program), *map(str, arguments)]

    def run(self, program, *arguments, wrap=(), env=None):
        command = self.command(program, *arguments, wrap=wrap)
        result = subprocess.run(command, capture_output=True, text=True, errors="replace", env=self.env | (env or {}))
        assert result.returncode == 0, result.stderr[-3000:]
        return result

    def quality(self, model, *options, wrap=(), env=None):
        """Each chunk of 64 tokens runs as batches of 63 and 1, and so on a tiled kernel and on a mat-vec."""
        common = ["-m", model, "-f", self.text, "-c", 64, "-b", 64, "-ub", 63, "--chunks", 4, "-t", 1, "-fa", "off"]
        common += ["-fit", "off", "--kl-divergence-base", self._logits, *DENSE_ON_CPU, *options]
        self.run("llama-perplexity", *common, "-dev", "none", wrap=None)
        result = self.run("llama-perplexity", *common, "--kl-divergence", wrap=wrap, env=env)
        output = result.stdout + result.stderr
        ratio = re.search(r"Mean PPL\(Q\)/PPL\(base\) *: *(\S+)", output)[1]
        divergence = re.search(r"Mean +KLD: *(\S+)", output)[1]
        return Quality(float(ratio), float(divergence), output)


@pytest.fixture
def llama(tmp_path):
    return Llama(tmp_path)
