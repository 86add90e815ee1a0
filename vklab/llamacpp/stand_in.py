"""A GGUF file with a model's shape and random weights, which llama-bench runs though it could never write text."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from vklab.errors import Unsupported
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import Quantized, random_quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_router, random_weights


class Body(NamedTuple):
    """What surrounds the MoE layers."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


# The other presets' kinds of attention are not written here. A substitute would distort the MoE layers' share of time.
BODIES = {
    "granite-1b": Body(24, 16, 8, 64, 49_155),
    "granite-3b": Body(32, 24, 8, 64, 49_155),
    "gpt-oss-20b": Body(24, 64, 8, 64, 201_088),
    "gpt-oss-120b": Body(36, 64, 8, 64, 201_088),
    "qwen3-30b": Body(48, 32, 4, 128, 151_936),
    "qwen3.5-35b": Body(40, 16, 2, 256, 248_320),
    "qwen3.6-35b": Body(40, 16, 2, 256, 248_320),
    "mixtral-8x7b": Body(32, 32, 8, 128, 32_000),
    "olmoe-1b-7b": Body(16, 16, 16, 128, 50_304),
}
_KEY_HEADS, _VALUE_HEADS, _STATE = 16, 32, 128  # of the linear attention in three of every four layers of qwen35moe
_GPT_OSS = {"gating": "topk_softmax", "router_bias": True, "expert_bias": True, "activation": "swiglu_oai"}


def body_of(spec: MoESpec) -> Body:
    """A spec of the user's own gets a small body."""
    return BODIES.get(spec.name, Body(2, spec.d_model // 32, spec.d_model // 32, 32, 256))


def _architecture(spec: MoESpec) -> str:
    """The architecture of llama.cpp that computes this very layer."""
    shape = {name: getattr(spec, name) for name in ("experts", "top_k", "d_model", "d_ff", "name")}
    shape |= {name: getattr(spec, name) for name in ("weights", "up_weights", "down_weights")}
    plain = "qwen3moe" if spec.name == "qwen3-30b" else "llama"
    routings: dict[str, dict[str, Any]] = {plain: {}, "olmoe": {"renormalize": False}, "gpt-oss": _GPT_OSS}
    routings |= {"qwen35moe": {"shared_experts": 1}} if spec.name in BODIES else {}
    for name, fields in routings.items():
        if spec == MoESpec(**shape, **fields) and spec.d_model % 32 == 0:
            return name
    raise Unsupported(
        f"There is no stand-in for {spec.name}: give a GGUF file. There is one for {', '.join(BODIES)}, "
        "and for any spec that routes as they do and whose d_model is a multiple of 32."
    )


def _tensors(spec: MoESpec, architecture: str, body: Body) -> dict[str, Quantized | np.ndarray]:
    """The layers share their arrays, except for the routers."""
    rng, d_model = np.random.default_rng(0), spec.d_model
    queries, keys = body.heads * body.head_size, body.kv_heads * body.head_size
    dense = "q8_0" if spec.weights == "mxfp4" else spec.weights  # as in gpt-oss's own files

    def matrix(rows: int, cols: int, gain: float = 1.0) -> Quantized:
        format = "q8_0" if cols % GGML_FORMATS[dense].block else dense
        return random_quantized(rng, (1, rows, cols), format, gain * cols**-0.5)

    def ones(size: int) -> np.ndarray:
        return np.ones(size, np.float32)

    weights = random_weights(spec)
    is_hybrid = architecture == "qwen35moe"
    attention: dict[str, Any] = {
        "attn_q.weight": matrix(queries * (1 + is_hybrid), d_model),  # there, with a gate
        "attn_k.weight": matrix(keys, d_model),
        "attn_v.weight": matrix(keys, d_model),
        "attn_output.weight": matrix(d_model, queries, 1 / 16),  # small, so that each token keeps its own routing
    }
    second_norm = "post_attention_norm" if architecture in ("gpt-oss", "qwen35moe") else "ffn_norm"
    layer: dict[str, Any] = {"attn_norm.weight": ones(d_model), f"{second_norm}.weight": ones(d_model)}
    linear: dict[str, Any] = {}
    layer |= {f"ffn_{name}_exps.weight": getattr(weights, name) for name in ("gate", "up", "down")}
    if architecture in ("qwen3moe", "qwen35moe", "olmoe"):
        size = d_model if architecture == "olmoe" else body.head_size
        attention |= {"attn_q_norm.weight": ones(size), "attn_k_norm.weight": ones(size)}
    if is_hybrid:
        values, mixed = _STATE * _VALUE_HEADS, _STATE * (2 * _KEY_HEADS + _VALUE_HEADS)
        rows = {"attn_qkv": mixed, "attn_gate": values, "ssm_alpha": _VALUE_HEADS, "ssm_beta": _VALUE_HEADS}
        linear = {f"{name}.weight": matrix(count, d_model) for name, count in rows.items()}
        linear |= {"ssm_conv1d.weight": ones(4 * mixed).reshape(mixed, 4) / 4, "ssm_norm.weight": ones(_STATE)}
        linear |= {"ssm_a": -ones(_VALUE_HEADS), "ssm_dt.bias": ones(_VALUE_HEADS)}
        linear["ssm_out.weight"] = matrix(d_model, values, 1 / 16)
        layer |= {f"ffn_{name}_shexp.weight": matrix(spec.d_ff, d_model) for name in ("gate", "up")}
        layer["ffn_down_shexp.weight"] = matrix(d_model, spec.d_ff, 1 / 16)
        layer["ffn_gate_inp_shexp.weight"] = 0 * ones(d_model)
    if architecture == "gpt-oss":
        sizes = {
            "attn_q": queries,
            "attn_k": keys,
            "attn_v": keys,
            "attn_output": d_model,
            "ffn_gate_inp": spec.experts,
        }
        layer |= {f"{name}.bias": 0 * ones(size) for name, size in sizes.items()}
        layer |= {f"ffn_{name}_exps.bias": getattr(weights, f"{name}_bias") for name in ("gate", "up", "down")}
        layer["attn_sinks.weight"] = ones(body.heads)
    tensors: dict[str, Quantized | np.ndarray] = {
        "token_embd.weight": matrix(body.vocabulary, d_model, d_model**0.5),
        "output_norm.weight": ones(d_model),
        "output.weight": matrix(body.vocabulary, d_model),
    }
    for index in range(body.layers):
        own = (linear if is_hybrid and index % 4 < 3 else attention) | {"ffn_gate_inp.weight": random_router(rng, spec)}
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in (layer | own).items()}
    return tensors


def write_stand_in(spec: MoESpec, path: Path) -> None:
    architecture, body = _architecture(spec), body_of(spec)
    needed, free = 1.3 * body.layers * spec.experts * spec.expert_bytes, shutil.disk_usage(path.parent).free
    if needed > free:
        raise Unsupported(
            f"A stand-in for {spec.name} needs about {needed / 2**30:.0f} GiB, but {path.parent} has "
            f"{free / 2**30:.0f} GiB free."
        )
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_name(f"{spec.name} stand-in")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(body.vocabulary)
    writer.add_context_length(32_768)
    writer.add_block_count(body.layers)
    writer.add_embedding_length(spec.d_model)
    writer.add_head_count(body.heads)
    writer.add_head_count_kv(body.kv_heads)
    writer.add_key_length(body.head_size)
    writer.add_value_length(body.head_size)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_expert_count(spec.experts)
    writer.add_expert_used_count(spec.top_k)
    writer.add_feed_forward_length(spec.d_ff)
    writer.add_expert_feed_forward_length(spec.d_ff)
    if architecture == "gpt-oss":
        writer.add_sliding_window(128)
    if architecture == "qwen35moe":
        writer.add_rope_dimension_count(64)
        writer.add_rope_dimension_sections([11, 11, 10, 0])
        sizes = {"state_size": _STATE, "group_count": _KEY_HEADS, "time_step_rank": _VALUE_HEADS, "conv_kernel": 4}
        for key, size in (sizes | {"inner_size": _STATE * _VALUE_HEADS}).items():
            writer.add_uint32(f"{architecture}.ssm.{key}", size)
    for name, tensor in _tensors(spec, architecture, body).items():
        if isinstance(tensor, Quantized):
            raw = tensor.raw if "_exps" in name else tensor.raw[0]
            writer.add_tensor(name, raw, raw_dtype=GGML_FORMATS[tensor.format].ggml_type)
        else:
            writer.add_tensor(name, tensor)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
