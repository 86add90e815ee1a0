"""Stand-ins: GGUF files with a model's shape and random weights. llama.cpp runs them, though they write no text."""

import math
import os
import shutil
import subprocess
import sys
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

import filelock
import gguf
import numpy as np

from vklab.errors import Unsupported
from vklab.moe.formats import GGML_FORMATS
from vklab.moe.quantized import random_quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import random_router
from vklab.paths import cache_folder


class Body(NamedTuple):
    """What surrounds the MoE layers."""

    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int


# The other presets have kinds of attention that are not written here. A substitute would distort the share of the time
# that the MoE layers take.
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

# The linear attention that qwen35moe has in three of every four layers.
_KEY_HEADS = 16
_VALUE_HEADS = 32
_STATE_SIZE = 128
_CONVOLUTION_SIZE = 4

_DISTINCT_ROWS = 8191  # a larger matrix repeats them; a prime, so that no two experts come out alike
_OUTPUT_GAIN = 1 / 16  # what is added to the residual stays small, so that each token keeps a routing of its own

# Waits until its stdin closes, which also happens when the parent is killed, and then removes a folder.
_REMOVER = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


@contextmanager
def open_stand_in(spec: MoESpec) -> Iterator[Path]:
    """A stand-in that is removed afterwards. It lies in vklab's cache, since /tmp may be in memory."""
    with _temporary_folder() as folder:
        path = folder / "model.gguf"
        write_stand_in(spec, path)
        yield path


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    """A stand-in takes up to 63 GB, so its folder is removed however this process ends.

    A process in a session of its own removes it after a hang-up or a kill. If that dies too, as in a power cut, the
    next stand-in finds the folder unlocked and removes it.
    """
    cache_folder().mkdir(parents=True, exist_ok=True)
    _remove_abandoned_folders()
    folder = cache_folder() / f"stand-in-{uuid.uuid4().hex}"
    command = [sys.executable, "-I", "-S", "-c", _REMOVER, str(folder)]
    with _locked(folder), subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as remover:
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            remover.kill()


def _remove_abandoned_folders() -> None:
    for folder in {path.with_suffix("") for path in cache_folder().glob("stand-in-*")}:
        with suppress(filelock.Timeout), _locked(folder):
            shutil.rmtree(folder, ignore_errors=True)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Raises filelock.Timeout at once if the folder is in use."""
    lock_file = folder.with_suffix(".lock")
    lock = filelock.FileLock(lock_file)
    lock.acquire(blocking=False)
    try:
        yield
    finally:
        lock.release()
        lock_file.unlink(missing_ok=True)


def body_of(spec: MoESpec) -> Body:
    """A spec of the user's own gets a small body."""
    heads = spec.d_model // 32
    return BODIES.get(spec.name, Body(layers=2, heads=heads, kv_heads=heads, head_size=32, vocabulary=256))


def write_stand_in(spec: MoESpec, path: Path, layers: int | None = None) -> None:
    """By default it has as many layers as the model."""
    layout = _Layout(spec, layers)
    tensors = layout.tensors()
    needed_bytes = sum(tensor.nbytes for tensor in tensors.values())
    free_bytes = shutil.disk_usage(path.parent).free
    if needed_bytes > free_bytes:
        raise Unsupported(
            f"A stand-in for {spec.name} needs {needed_bytes / 2**30:.1f} GiB, "
            f"but {path.parent} has {free_bytes / 2**30:.1f} GiB free."
        )

    writer = gguf.GGUFWriter(path, layout.architecture)
    layout.add_settings(writer)
    for name, tensor in tensors.items():
        if isinstance(tensor, _RandomMatrix):
            ggml_type = GGML_FORMATS[tensor.format].ggml_type
            writer.add_tensor_info(name, tensor.shape, np.dtype(np.float32), tensor.nbytes, raw_dtype=ggml_type)
        else:
            writer.add_tensor_info(name, tensor.shape, tensor.dtype, tensor.nbytes)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
    finally:
        writer.close()

    with path.open("r+b") as file:
        file.seek(0, os.SEEK_END)
        writer.write_padding(file, file.tell())
        for tensor in tensors.values():
            pattern = tensor.distinct_rows if isinstance(tensor, _RandomMatrix) else tensor
            _write_repeated(file, pattern, tensor.nbytes)
            writer.write_padding(file, tensor.nbytes)


def add_ascii_tokenizer(writer: gguf.GGUFWriter, vocabulary: int) -> None:
    """A token for each ASCII character, and numbered ones for the rest. llama-server and llama-perplexity need one."""
    tokens = {"<unk>": gguf.TokenType.UNKNOWN, "<s>": gguf.TokenType.CONTROL, "</s>": gguf.TokenType.CONTROL}
    tokens |= {f"<0x{code:02X}>": gguf.TokenType.BYTE for code in range(128)}
    tokens["▁"] = gguf.TokenType.NORMAL  # a space
    tokens |= {f"[{number}]": gguf.TokenType.NORMAL for number in range(len(tokens), vocabulary)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def _write_repeated(file: BinaryIO, pattern: np.ndarray, size_bytes: int) -> None:
    data = pattern.reshape(-1).view(np.uint8)
    for start in range(0, size_bytes, data.size):
        file.write(data[: size_bytes - start].data)


@dataclass
class _RandomMatrix:
    """One matrix, or one for each expert. Only its distinct rows are ever in memory."""

    shape: tuple[int, ...]
    format: str
    gain: float  # about the size of its outputs, for inputs of size 1
    seed: int

    @property
    def nbytes(self) -> int:
        return GGML_FORMATS[self.format].bytes_for(math.prod(self.shape))

    @cached_property
    def distinct_rows(self) -> np.ndarray:
        rows = min(math.prod(self.shape[:-1]), _DISTINCT_ROWS)
        cols = self.shape[-1]
        rng = np.random.default_rng(self.seed)
        return random_quantized(rng, (1, rows, cols), self.format, self.gain / math.sqrt(cols)).raw


_Tensors = dict[str, _RandomMatrix | np.ndarray]


class _Layout:
    """The settings and tensors that llama.cpp expects of a model with this MoE layer."""

    def __init__(self, spec: MoESpec, layers: int | None) -> None:
        self.spec = spec
        body = body_of(spec)
        self.body = body._replace(layers=layers or body.layers)
        self.architecture = _architecture(spec)

    def add_settings(self, writer: gguf.GGUFWriter) -> None:
        spec, body = self.spec, self.body
        writer.add_name(f"{spec.name} stand-in")
        add_ascii_tokenizer(writer, body.vocabulary)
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
        if self.architecture == "gpt-oss":
            writer.add_sliding_window(128)
        if self.architecture == "qwen35moe":
            writer.add_rope_dimension_count(64)
            writer.add_rope_dimension_sections([11, 11, 10, 0])
            writer.add_ssm_state_size(_STATE_SIZE)
            writer.add_ssm_group_count(_KEY_HEADS)
            writer.add_ssm_time_step_rank(_VALUE_HEADS)
            writer.add_ssm_conv_kernel(_CONVOLUTION_SIZE)
            writer.add_ssm_inner_size(_STATE_SIZE * _VALUE_HEADS)

    def tensors(self) -> _Tensors:
        """By their names in the file. All layers have the same numbers, except in their routers."""
        d_model = self.spec.d_model
        tensors: _Tensors = {"output_norm.weight": _ones(d_model)}
        tensors |= self._dense("token_embd", self.body.vocabulary, d_model, gain=math.sqrt(d_model))
        tensors |= self._dense("output", self.body.vocabulary, d_model)

        experts = self._experts()
        attention = self._attention()
        linear_attention = self._linear_attention()
        rng = np.random.default_rng(0)
        for index in range(self.body.layers):
            is_linear = self.architecture == "qwen35moe" and index % 4 != 3
            block = (linear_attention if is_linear else attention) | experts
            block["attn_norm.weight"] = _ones(d_model)
            block["ffn_gate_inp.weight"] = random_router(rng, self.spec)
            tensors |= {f"blk.{index}.{name}": tensor for name, tensor in block.items()}
        return tensors

    def _experts(self) -> _Tensors:
        """A MoE block without its router's matrix."""
        experts, d_model, d_ff = self.spec.experts, self.spec.d_model, self.spec.d_ff
        gate_format, up_format, down_format = self.spec.formats
        norm = "post_attention_norm" if self.architecture in ("gpt-oss", "qwen35moe") else "ffn_norm"
        tensors: _Tensors = {f"{norm}.weight": _ones(d_model)}
        tensors |= _matrix("ffn_gate_exps", (experts, d_ff, d_model), gate_format)
        tensors |= _matrix("ffn_up_exps", (experts, d_ff, d_model), up_format)
        tensors |= _matrix("ffn_down_exps", (experts, d_model, d_ff), down_format, _OUTPUT_GAIN)
        if self.architecture == "gpt-oss":
            tensors["ffn_gate_inp.bias"] = _zeros(experts)
            tensors["ffn_gate_exps.bias"] = _zeros(experts, d_ff)
            tensors["ffn_up_exps.bias"] = _zeros(experts, d_ff)
            tensors["ffn_down_exps.bias"] = _zeros(experts, d_model)
        if self.architecture == "qwen35moe":
            tensors |= self._dense("ffn_gate_shexp", d_ff, d_model)
            tensors |= self._dense("ffn_up_shexp", d_ff, d_model)
            tensors |= self._dense("ffn_down_shexp", d_model, d_ff, _OUTPUT_GAIN)
            tensors["ffn_gate_inp_shexp.weight"] = _zeros(d_model)
        return tensors

    def _attention(self) -> _Tensors:
        d_model, body = self.spec.d_model, self.body
        query_size = body.heads * body.head_size
        key_size = body.kv_heads * body.head_size
        query_rows = 2 * query_size if self.architecture == "qwen35moe" else query_size  # that one also holds a gate
        tensors = self._dense("attn_q", query_rows, d_model)
        tensors |= self._dense("attn_k", key_size, d_model)
        tensors |= self._dense("attn_v", key_size, d_model)
        tensors |= self._dense("attn_output", d_model, query_size, _OUTPUT_GAIN)
        if self.architecture in ("qwen3moe", "qwen35moe", "olmoe"):
            norm_size = d_model if self.architecture == "olmoe" else body.head_size
            tensors["attn_q_norm.weight"] = _ones(norm_size)
            tensors["attn_k_norm.weight"] = _ones(norm_size)
        if self.architecture == "gpt-oss":
            tensors["attn_q.bias"] = _zeros(query_size)
            tensors["attn_k.bias"] = _zeros(key_size)
            tensors["attn_v.bias"] = _zeros(key_size)
            tensors["attn_output.bias"] = _zeros(d_model)
            tensors["attn_sinks.weight"] = _ones(body.heads)
        return tensors

    def _linear_attention(self) -> _Tensors:
        d_model = self.spec.d_model
        value_size = _STATE_SIZE * _VALUE_HEADS
        qkv_size = 2 * _STATE_SIZE * _KEY_HEADS + value_size
        tensors = self._dense("attn_qkv", qkv_size, d_model)
        tensors |= self._dense("attn_gate", value_size, d_model)
        tensors |= self._dense("ssm_alpha", _VALUE_HEADS, d_model)
        tensors |= self._dense("ssm_beta", _VALUE_HEADS, d_model)
        tensors |= self._dense("ssm_out", d_model, value_size, _OUTPUT_GAIN)
        tensors["ssm_conv1d.weight"] = _ones(qkv_size, _CONVOLUTION_SIZE) / _CONVOLUTION_SIZE
        tensors["ssm_norm.weight"] = _ones(_STATE_SIZE)
        tensors["ssm_a"] = -_ones(_VALUE_HEADS)
        tensors["ssm_dt.bias"] = _ones(_VALUE_HEADS)
        return tensors

    def _dense(self, name: str, rows: int, cols: int, gain: float = 1.0) -> _Tensors:
        """In the experts' format. Q8_0 stands beside MXFP4, as in gpt-oss's own files, and where no block fits."""
        format = self.spec.weights
        if format == "mxfp4" or cols % GGML_FORMATS[format].block:
            format = "q8_0"
        return _matrix(name, (rows, cols), format, gain)


def _architecture(spec: MoESpec) -> str:
    """The architecture of llama.cpp that computes this very layer."""
    plain = "qwen3moe" if spec.name == "qwen3-30b" else "llama"
    arithmetic: dict[str, dict[str, Any]] = {
        plain: {},
        "olmoe": {"renormalize": False},
        "gpt-oss": {"gating": "topk_softmax", "router_bias": True, "expert_bias": True, "activation": "swiglu_oai"},
    }
    if spec.name in BODIES:
        arithmetic["qwen35moe"] = {"shared_experts": 1}

    free_fields = ("experts", "top_k", "d_model", "d_ff", "weights", "up_weights", "down_weights", "name")
    shape = {name: getattr(spec, name) for name in free_fields}
    for architecture, fields in arithmetic.items():
        if spec == MoESpec(**shape, **fields) and spec.d_model % 32 == 0:
            return architecture
    raise Unsupported(
        f"There is no stand-in for {spec.name}: give a GGUF file. There is one for {', '.join(BODIES)}, "
        "and for any spec that routes as they do and whose d_model is a multiple of 32."
    )


def _matrix(name: str, shape: tuple[int, ...], format: str, gain: float = 1.0) -> _Tensors:
    return {f"{name}.weight": _RandomMatrix(shape, format, gain, seed=zlib.crc32(name.encode()))}


def _ones(*shape: int) -> np.ndarray:
    return np.ones(shape, np.float32)


def _zeros(*shape: int) -> np.ndarray:
    return np.zeros(shape, np.float32)
