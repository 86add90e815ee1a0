"""A stack of expert matrices in one of ggml's block layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_choice, check_int
from vklab.moe.formats import FORMATS, GGML_FORMATS, MAX_MXFP4_SCALE_BYTE, Format
from vklab.moe.spec import MAX_EXPERTS, MAX_WIDTH
from vklab.parallel import parallel_map

BAND = 64  # rows
_POOLED_FROM = 1 << 24  # weights


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Expert matrices as a GGUF file stores them. Make one with `quantize` or `Quantized.from_ggml`.

    Attributes:
        raw: uint8 [experts, rows, bytes per row].
        format: Such as "q8_0".
        shape: (experts, rows, cols), counted in weights.
    """

    raw: np.ndarray
    format: str
    shape: tuple[int, int, int]

    @classmethod
    def from_ggml(cls, raw: Any, format: str, shape: Sequence[int]) -> "Quantized":
        """Wrap ggml blocks, given as bytes or a uint8 array. `shape` is (experts, rows, cols) in weights."""
        experts, rows, cols = check_shape("shape", shape, format)
        data = np.frombuffer(raw, np.uint8) if isinstance(raw, bytes | bytearray | memoryview) else np.asarray(raw)
        if data.dtype != np.uint8:
            raise TypeError(f"raw must be bytes or a uint8 array, not {data.dtype}")
        if data.size != (expected := GGML_FORMATS[format].bytes_for(experts * rows * cols)):
            raise ValueError(f"raw has {data.size} bytes, but {format} of shape {tuple(shape)} takes {expected}")
        return cls(data.reshape(experts, rows, -1), format, (experts, rows, cols))

    def dequantize(self) -> np.ndarray:
        """The weights as float32 [experts, rows, cols]."""
        return np.stack([decode_expert(self, expert) for expert in range(self.shape[0])])

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={self.shape}, {self.raw.size:,} bytes)"


@dataclass(frozen=True, eq=False, repr=False)
class Pooled(Quantized):
    """Matrices whose bands of rows are copies from a small pool, so only the pool has to be decoded or repacked."""

    pool: Quantized  # [bands, BAND, cols]
    picks: np.ndarray  # [experts, rows / BAND]

    @cached_property
    def decoded_pool(self) -> np.ndarray:
        return self.pool.dequantize().astype(np.float64)


def decode_expert(weights: Quantized, expert: int) -> np.ndarray:
    """One expert's matrix as float32 [rows, cols]."""
    if isinstance(weights, Pooled):
        return weights.decoded_pool[weights.picks[expert]].reshape(weights.shape[1:]).astype(np.float32)
    format = GGML_FORMATS[weights.format]
    # The decoder works on 16 rows at a time: longer rows mean fewer, larger calls.
    rows = weights.shape[1]
    return format.decode(weights.raw[expert].reshape(rows // math.gcd(rows, 16), -1)).reshape(weights.shape[1:])


def multiply_expert(weights: Quantized, expert: int, x: np.ndarray) -> np.ndarray:
    """x [tokens, cols] times one expert's matrix, as float64 [tokens, rows]."""
    x = x.astype(np.float64)
    if isinstance(weights, Pooled):  # `@` would hold the GIL for a result as small as a band's
        products = {band: np.dot(x, weights.decoded_pool[band].T) for band in set(weights.picks[expert])}
        return np.hstack([products[band] for band in weights.picks[expert]])
    return x @ decode_expert(weights, expert).astype(np.float64).T


def check_shape(name: str, shape: Sequence[int], format: str) -> tuple[int, int, int]:
    check_choice("format", format, GGML_FORMATS)
    if np.shape(shape) != (3,):
        raise ValueError(f"{name} must be (experts, rows, cols), not {shape!r}")
    experts = check_int(f"the experts of {name}", shape[0], 1, MAX_EXPERTS)
    rows = check_int(f"the rows of {name}", shape[1], 1, MAX_WIDTH)
    cols = check_int(f"the cols of {name}", shape[2], 1, MAX_WIDTH)
    if cols % GGML_FORMATS[format].block:
        raise ValueError(
            f"the cols of {name} must be a multiple of {GGML_FORMATS[format].block} for {format}, not {cols}"
        )
    return experts, rows, cols


def check_weights(name: str, weights: Quantized) -> None:
    """Raise ValueError unless every weight is finite and within the kernels' range."""
    for expert, raw in enumerate(weights.raw):
        fault = _range_fault(raw, weights.format)
        if fault:
            raise ValueError(f"{name} holds {fault} in expert {expert}")


def _range_fault(raw: np.ndarray, format: str) -> str:
    """Empty if the kernels can compute with these blocks. Where a block has scales, only those are read."""
    encoding = GGML_FORMATS[format]
    blocks = np.ascontiguousarray(raw).reshape(-1, encoding.block_bytes)
    if format == "mxfp4":
        largest = blocks[:, 0].max()
        if largest > MAX_MXFP4_SCALE_BYTE:
            return f"the MXFP4 scale byte {largest} (vklab takes up to {MAX_MXFP4_SCALE_BYTE}, a scale of 1e34)"
        return ""
    if encoding.units:
        numbers = blocks.view(np.float16)[:, np.array(encoding.units) // 2]
    else:
        with np.errstate(all="ignore"):
            numbers = encoding.decode(blocks.reshape(1, -1))
    return "" if np.isfinite(numbers).all() else "NaN or infinity"


def quantize(array: ArrayLike, format: str) -> Quantized:
    """Encode finite weights [experts, rows, cols] in a format such as "f16", "q8_0", "mxfp4" or "q4_k".

    Q2_K, Q3_K and the IQ formats have no encoder here. Wrap their blocks with `Quantized.from_ggml`.
    """
    return encode_array("array", check_array("array", array, ("experts", "rows", "cols")), format)


def encode_array(name: str, values: np.ndarray, format: str) -> Quantized:
    shape = check_shape(name, values.shape, format)
    encoding = GGML_FORMATS[format]
    if not encoding.can_encode:
        encodable = ", ".join(name for name, other in FORMATS.items() if other.can_encode)
        raise ValueError(
            f"vklab has no encoder for {format}. Load a layer from a GGUF file, wrap its blocks with "
            f"Quantized.from_ggml, or quantize to one of {encodable}."
        )

    def encode(expert: int) -> np.ndarray:
        if not np.isfinite(values[expert]).all():
            raise ValueError(f"{name} holds NaN or infinity in expert {expert}")
        with np.errstate(all="ignore"):
            floats = np.array(values[expert], np.float32, order="C")
            raw = encoding.encode(floats)
        if not np.isfinite(floats).all() or _range_fault(raw, format):
            raise ValueError(f"{name} holds values too large for {format} in expert {expert}")
        return raw

    return Quantized(np.stack(parallel_map(encode, range(shape[0]))), format, shape)


def arbitrary_blocks(rng: np.random.Generator, format: Format, spreads: np.ndarray) -> np.ndarray:
    """Two valid blocks of random bytes for each of `spreads` [n, 1], with units that give that root mean square.

    One of the two is the other negated, so the mean of all weights is zero.
    """
    blocks = rng.integers(256, size=(len(spreads), format.block_bytes), dtype=np.uint8)

    def with_units(units: np.ndarray) -> np.ndarray:
        result = blocks.copy()
        result.view(np.float16)[:, np.array(format.units) // 2] = units
        return result

    units = rng.uniform(0.5, 1.5, (len(blocks), len(format.units)))
    units *= spreads / np.sqrt(np.square(format.decode(with_units(units))).mean(axis=1, keepdims=True))
    return np.vstack([with_units(units), with_units(-units)])


def _nearest_blocks(rng: np.random.Generator, format: Format, count: int, spread: float) -> np.ndarray:
    """For a format whose layout vklab does not know: of many random blocks, those that decode to about `spread`."""
    blocks = rng.integers(256, size=(max(32 * count, 1024), format.block_bytes), dtype=np.uint8)
    blocks[:, :4] = blocks[:, :1] & 0x7F  # NVFP4's four unsigned scales would seldom all fit by chance
    with np.errstate(all="ignore"):
        misfit = np.abs(np.log(np.square(format.decode(blocks)).mean(axis=1) / spread**2))
    return blocks[np.argsort(misfit)[:count]]


def random_pooled(rng: np.random.Generator, shape: tuple[int, int, int], format: str, spread: float) -> Quantized:
    """Like `random_quantized`, but a large stack is `Pooled`. Any two experts still differ in almost every band."""
    experts, rows, cols = shape
    if rows % BAND or math.prod(shape) < _POOLED_FROM:
        return random_quantized(rng, shape, format, spread)
    pool = random_quantized(rng, (min(61, max(13, (1 << 16) // cols)), BAND, cols), format, spread)
    picks = rng.integers(pool.shape[0], size=(experts, rows // BAND))
    pooled = Pooled(pool.raw[picks].reshape(experts, rows, -1), format, shape, pool, picks)
    _ = pooled.decoded_pool  # now, and not in each of the reference's threads
    return pooled


def random_quantized(rng: np.random.Generator, shape: tuple[int, int, int], format: str, spread: float) -> Quantized:
    """Weights with mean zero and standard deviation `spread`. They are roughly normal if the format has an encoder.

    Blocks are drawn from a small pool, which takes a second where encoding a full-size layer would take minutes.
    Their scales differ, so that a kernel that reads the wrong one fails.
    """
    encoding = GGML_FORMATS[format]
    run = max(encoding.block, math.gcd(shape[2], 32))
    count = math.prod(shape) // run
    pool_size = min(4 * count, (1 << 17) // run)
    if encoding.can_encode:
        pool = rng.standard_normal((pool_size, run)) * rng.uniform(0.5, 1.43, (pool_size, 1)) * spread
        pool -= pool.mean() if pool.size > 1024 else 0  # a pool's mean would add up along every row
        blocks = encoding.encode(pool.astype(np.float32).reshape(1, -1)).reshape(pool_size, -1)
    elif not encoding.units:
        blocks = _nearest_blocks(rng, encoding, pool_size, spread)
    else:
        blocks = arbitrary_blocks(rng, encoding, rng.uniform(0.5, 1.43, (pool_size // 2, 1)) * spread)
    return Quantized.from_ggml(blocks.take(rng.integers(pool_size, size=count), axis=0), format, shape)
