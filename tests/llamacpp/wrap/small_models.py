"""Small GGUF models of every family, whose experts matter to every logit. llama.cpp itself lists their tensors."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

from vklab.llamacpp.stand_in import add_ascii_tokenizer
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import random_quantized

PROGRAMS = Path(os.environ.get("VKLAB_LLAMA_BIN") or Path(sys.prefix, "bin"))
EXPERTS = 8
VOCABULARY = 160
HEAD_SIZE = 32
TWO_BLOCKS = (("f32",) * 3,) * 2

_SHARED = {"expert_shared_count": 1, "expert_shared_feed_forward_length": 64}
_SIGMOID = {"expert_gating_func": 2, "expert_weights_norm": True, "expert_weights_scale": 2.5}
_GROUPS = {"expert_group_count": 4, "expert_group_used_count": 2}
_CLAMPED = {"swiglu_clamp_exp": 1.0}  # low enough to change many values
_WINDOW = {"attention.sliding_window": 128}
_ROPE_SECTIONS = {"rope.dimension_sections": [4, 4, 8, 0]}
_STATE_SPACE = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": 128,
    "ssm.state_size": 32,
    "ssm.time_step_rank": 4,
    "ssm.group_count": 1,
}
_DELTA_NET = _STATE_SPACE | _SHARED | {"full_attention_interval": 2}
_LATENT_ATTENTION = _SHARED | {
    "attention.head_count_kv": 1,
    "attention.q_lora_rank": 32,
    "attention.kv_lora_rank": 32,
    "attention.key_length": 48,
    "attention.key_length_mla": 32,
    "attention.value_length_mla": 32,
    "rope.dimension_count": 16,
}
_KIMI_ATTENTION = _LATENT_ATTENTION | {"attention.head_count_kv": [0, 1], "ssm.conv_kernel": 4, "kda.head_dim": 32}
_INDEXER = {"attention.indexer.head_count": 2, "attention.indexer.key_length": 64, "attention.indexer.top_k": 64}
_HYPER_CONNECTIONS = {
    "hyper_connection.count": 4,
    "hyper_connection.sinkhorn_iterations": 2,
    "hyper_connection.epsilon": 1e-6,
}

# The settings of each architecture beyond the common ones.
ARCHITECTURES = {
    "deepseek2": _LATENT_ATTENTION | {"expert_gating_func": 1, "expert_weights_scale": 2.0},
    "deepseek32": _LATENT_ATTENTION | _INDEXER | _SIGMOID | _GROUPS | {"rope.scaling.yarn_log_multiplier": 0.1},
    "deepseek4": _SHARED
    | _INDEXER
    | _HYPER_CONNECTIONS
    | _WINDOW
    | _SIGMOID
    | _CLAMPED
    | {
        "expert_gating_func": 4,
        "hash_layer_count": 0,
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": 32,
        "attention.output_group_count": 2,
        "attention.output_lora_rank": 32,
        "attention.compress_ratios": [4, 128],
        "attention.compress_rope_freq_base": 1e4,
        "rope.dimension_count": 16,
    },
    "ernie4_5-moe": _SHARED | {"interleave_moe_layer_step": 1},
    "exaone-moe": _SHARED | _SIGMOID | _WINDOW | {"attention.sliding_window_pattern": 2},
    "gemma4": _WINDOW
    | {
        "attention.sliding_window_pattern": [True, False],
        "attention.key_length_swa": HEAD_SIZE,
        "attention.value_length_swa": HEAD_SIZE,
        "embedding_length_per_layer_input": 0,
    },
    "glm-dsa": _LATENT_ATTENTION | _INDEXER | _SIGMOID,
    "glm4moe": _SHARED | _SIGMOID | _GROUPS,
    "glm5-next": _KIMI_ATTENTION
    | _INDEXER
    | _HYPER_CONNECTIONS
    | _SIGMOID
    | _CLAMPED
    | {"attention.indexer.kpool": 4, "attention.key_length": 32, "rope.dimension_count": 0},
    "gpt-oss": _WINDOW,
    "granitehybrid": _STATE_SPACE | _SHARED | {"attention.head_count_kv": [0, 2]},
    "granitemoe": {"logit_scale": 1.0},
    "grok": {},  # no family of vklab's, which `wrap` does not need to know
    "hunyuan-moe": _SHARED,
    "kimi-linear": _KIMI_ATTENTION | _SIGMOID,
    "lfm2moe": _SIGMOID | {"shortconv.l_cache": 3, "attention.head_count_kv": [0, 2]},
    "llama": {},
    "llama4": {"interleave_moe_layer_step": 1, "expert_used_count": 1},
    "mimo2": _WINDOW | {"attention.sliding_window_pattern": [True, False]},
    "minimax-m2": _SIGMOID,
    "mistral4": _LATENT_ATTENTION | {"expert_weights_norm": True},
    "nemotron_h_moe": _STATE_SPACE  # each of its blocks has only experts, only Mamba, or only attention
    | _SHARED
    | _SIGMOID
    | {"block_count": 4, "feed_forward_length": [64, 64, 0, 0], "attention.head_count_kv": [0, 0, 0, 2]},
    "olmoe": {},
    "qwen2moe": _SHARED,
    "qwen35moe": _DELTA_NET | _ROPE_SECTIONS,
    "qwen3moe": {},
    "qwen3next": _DELTA_NET,
    "qwen3vlmoe": _ROPE_SECTIONS,
    "qwen4exp": _DELTA_NET | _ROPE_SECTIONS | _INDEXER | _HYPER_CONNECTIONS | {"hyper_connection.low_rank": 32},
}

# llama.cpp also lists the tensors that a file may have. Most files lack these.
_UNUSUAL_TENSORS = re.compile(r"scale$|rope_factors")
_USUAL_FOR = {"gemma4": re.compile(r"(gate_inp|down_exps)\.scale$")}
_FACTORS = re.compile(r"norm(_\d)?\.weight$|\.scale$|rope_freqs|ssm_d$")


def write_model(
    path, architecture="llama", formats=TWO_BLOCKS, d_model=64, d_ff=64, seed=0, settings=None, **writer_options
):
    """It has a MoE block for each of `formats`, which are those of gate, up and down. Returns its first file."""
    all_settings = _common_settings(len(formats), d_model, d_ff) | ARCHITECTURES[architecture] | (settings or {})
    settings_file = _finish(_new_writer(path.with_suffix(".settings"), architecture, all_settings))
    writer = _new_writer(path, architecture, all_settings, **writer_options)
    rng = np.random.default_rng(seed)
    for name, shape in _tensors_for(settings_file, architecture).items():
        experts = re.fullmatch(r"blk\.(\d+)\.ffn_(gate|up|down)(_up)?_exps\.weight", name)
        if experts:
            block, matrix, _ = experts.groups()
            _add_matrix(writer, rng, name, shape, formats[int(block)][["gate", "up", "down"].index(matrix)])
        else:
            writer.add_tensor(name, _values(rng, name, shape))
    return _finish(writer)


def write_lora(path, tensor, rows, cols, experts=()):
    """An adapter for one matrix of a default model."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 32.0)
    rng = np.random.default_rng(1)
    _add_matrix(writer, rng, f"{tensor}.lora_a", (*experts, 32, cols), "f32")
    _add_matrix(writer, rng, f"{tensor}.lora_b", (*experts, rows, 32), "f32")
    return _finish(writer)


def _common_settings(blocks, d_model, d_ff):
    return {
        "block_count": blocks,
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
        "attention.layer_norm_epsilon": 1e-5,
    }


def _new_writer(path, architecture, settings, **options):
    writer = gguf.GGUFWriter(path, architecture, **options)
    adders = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool, list: writer.add_array}
    for key, value in settings.items():
        adders[type(value)](f"{architecture}.{key}", value)
    add_ascii_tokenizer(writer, VOCABULARY)
    return writer


def _finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return writer.format_shard_names(writer.path)[0]


def _tensors_for(settings_file, architecture):
    folder = PROGRAMS if (PROGRAMS / "libllama.so").exists() else PROGRAMS.parent / "lib"
    command = [sys.executable, Path(__file__).with_name("list_tensors.py"), folder, settings_file]
    result = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"GGML_DISABLE_VULKAN": "1"})
    if "unknown model architecture" in result.stderr:
        pytest.skip(f"this build of llama.cpp is older than {architecture}")
    shapes = json.loads(result.stdout or "{}")
    assert shapes, result.stderr[-3000:]
    usual = _USUAL_FOR.get(architecture)
    return {
        name: shape
        for name, shape in shapes.items()
        if not _UNUSUAL_TENSORS.search(name) or (usual and usual.search(name))
    }


def _add_matrix(writer, rng, name, shape, format):
    *outer, cols = shape
    stack = random_quantized(rng, (1, int(np.prod(outer)), cols), format, cols**-0.5)
    writer.add_tensor(name, stack.raw.reshape(*outer, -1), raw_dtype=GGML_FORMATS[format].ggml_type)


def _values(rng, name, shape):
    """Of the sizes that keep every activation near 1."""
    if "tid2eid" in name:  # the experts of each token, for hash routing
        return np.array([rng.permutation(EXPERTS)[: shape[1]] for _ in range(shape[0])], np.int32)
    mean, spread = 0, shape[-1] ** -0.5
    if name == "token_embd.weight":
        spread = 0.5
    elif name.endswith("ffn_gate_inp.scale"):
        mean = shape[-1] ** 0.5
    elif name.endswith("ssm_a"):
        mean, spread = -1, 0.2
    elif _FACTORS.search(name):
        mean, spread = 1, 0.2
    return rng.normal(mean, spread, shape).astype(np.float32)
