"""A GGUF file with a model's shape and random weights, which llama-bench runs though it could never write text."""

import shutil
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

from vklab.errors import Unsupported
from vklab.moe.formats import FORMATS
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


# The presets whose attention is the plain kind. A stand-in for the others would give the layer a false share.
BODIES = {
    "granite-1b": Body(24, 16, 8, 64, 49_155),
    "granite-3b": Body(32, 24, 8, 64, 49_155),
    "gpt-oss-20b": Body(24, 64, 8, 64, 201_088),
    "gpt-oss-120b": Body(36, 64, 8, 64, 201_088),
    "qwen3-30b": Body(48, 32, 4, 128, 151_936),
    "mixtral-8x7b": Body(32, 32, 8, 128, 32_000),
    "olmoe-1b-7b": Body(16, 16, 16, 128, 50_304),
}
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
        format = "q8_0" if cols % FORMATS[dense].block else dense
        return random_quantized(rng, (1, rows, cols), format, gain * cols**-0.5)

    def ones(size: int) -> np.ndarray:
        return np.ones(size, np.float32)

    weights = random_weights(spec)
    layer: dict[str, Quantized | np.ndarray] = {
        "attn_norm.weight": ones(d_model),
        "attn_q.weight": matrix(queries, d_model),
        "attn_k.weight": matrix(keys, d_model),
        "attn_v.weight": matrix(keys, d_model),
        "attn_output.weight": matrix(d_model, queries, 1 / 16),  # small, so that each token keeps its own routing
        "post_attention_norm.weight" if architecture == "gpt-oss" else "ffn_norm.weight": ones(d_model),
    }
    layer |= {f"ffn_{name}_exps.weight": getattr(weights, name) for name in ("gate", "up", "down")}
    if architecture in ("qwen3moe", "olmoe"):
        size = body.head_size if architecture == "qwen3moe" else d_model
        layer |= {"attn_q_norm.weight": ones(size), "attn_k_norm.weight": ones(size)}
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
        router = {"ffn_gate_inp.weight": random_router(rng, spec)}
        tensors |= {f"blk.{index}.{name}": tensor for name, tensor in (layer | router).items()}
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
    for name, tensor in _tensors(spec, architecture, body).items():
        if isinstance(tensor, Quantized):
            raw = tensor.raw if "_exps" in name else tensor.raw[0]
            writer.add_tensor(name, raw, raw_dtype=FORMATS[tensor.format].ggml_type)
        else:
            writer.add_tensor(name, tensor)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    finally:
        writer.close()
