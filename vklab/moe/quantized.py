"""A stack of expert matrices in one of ggml's block layouts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike

from vklab.arguments import check_array, check_choice, check_int, is_bfloat16
from vklab.moe.formats import FORMATS, GGML_FORMATS, MAX_MXFP4_SCALE_BYTE, Format
from vklab.moe.spec import MAX_EXPERTS, MAX_WIDTH
from vklab.parallel import parallel_map

BAND = 64  # rows
_MIN_POOLED_WEIGHTS = 1 << 24
# No block with an f16 scale holds more. Far above it, ggml's search for a scale overflows, and gives zeros.
_MOST_UNDER_AN_F16_SCALE = 2.0**28
_SPREAD_RANGE = (0.5, 1.43)  # of random blocks, relative to the whole. Its mean square is 1.


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Expert matrices as a GGUF file stores them. Make one with `quantize` or `Quantized.from_ggml`.

    Attributes:
        raw: The blocks, as uint8 [experts, rows, bytes per row].
        format: Their format, such as "q8_0".
        shape: (experts, rows, cols), counted in weights.
    """

    raw: np.ndarray
    format: str
    shape: tuple[int, int, int]

    @classmethod
    def from_ggml(cls, raw: Any, format: str, shape: Sequence[int]) -> "Quantized":
        """Wrap blocks in ggml's layout. They are not copied.

        Args:
            raw: The blocks, row after row, as bytes or a uint8 array of any shape.
            format: Their format, such as "q4_k" or "iq2_s".
            shape: (experts, rows, cols), counted in weights. `cols` must be whole blocks.
        """
        experts, rows, cols = check_shape("shape", shape, format)
        data = np.frombuffer(raw, np.uint8) if isinstance(raw, bytes | bytearray | memoryview) else np.asarray(raw)
        if data.dtype != np.uint8:
            raise TypeError(f"raw must be bytes or a uint8 array, not {data.dtype}")
        expected_bytes = GGML_FORMATS[format].bytes_for(experts * rows * cols)
        if data.size != expected_bytes:
            raise ValueError(f"raw has {data.size} bytes, but {format} of shape {tuple(shape)} takes {expected_bytes}")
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
    picks: np.ndarray  # [experts, rows / BAND]: which band of the pool stands at each place
    decoded_pool: np.ndarray  # float64


def decode_expert(weights: Quantized, expert: int) -> np.ndarray:
    """One expert's matrix as float32 [rows, cols]."""
    _, rows, cols = weights.shape
    if isinstance(weights, Pooled):
        return weights.decoded_pool[weights.picks[expert]].reshape(rows, cols).astype(np.float32)
    # The decoder works on 16 rows at a time, so joining rows gives it fewer and larger calls.
    joined = weights.raw[expert].reshape(rows // math.gcd(rows, 16), -1)
    return GGML_FORMATS[weights.format].decode(joined).reshape(rows, cols)


def multiply_expert(weights: Quantized, expert: int, x: np.ndarray) -> np.ndarray:
    """x [tokens, cols] times one expert's matrix, as float64 [tokens, rows]."""
    x = x.astype(np.float64)
    if isinstance(weights, Pooled):
        bands = weights.picks[expert]
        # np.dot releases the GIL. `@` would hold it for a result as small as a band's.
        products = {band: np.dot(x, weights.decoded_pool[band].T) for band in set(bands)}
        return np.hstack([products[band] for band in bands])
    return x @ decode_expert(weights, expert).astype(np.float64).T


def check_shape(name: str, shape: Sequence[int], format: str) -> tuple[int, int, int]:
    check_choice("format", format, GGML_FORMATS)
    if np.shape(shape) != (3,):
        raise ValueError(f"{name} must be (experts, rows, cols), not {shape!r}")
    experts = check_int(f"the experts of {name}", shape[0], 1, MAX_EXPERTS)
    rows = check_int(f"the rows of {name}", shape[1], 1, MAX_WIDTH)
    cols = check_int(f"the cols of {name}", shape[2], 1, MAX_WIDTH)
    block = GGML_FORMATS[format].block
    if cols % block:
        raise ValueError(f"the cols of {name} must be a multiple of {block} for {format}, not {cols}")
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


@runtime_checkable
class Encoder(Protocol):
    """Another library's encoders, in place of vklab's own."""

    def encode_rows(self, rows: np.ndarray, format: str) -> np.ndarray:
        """Finite float32 [rows, cols] → uint8 [rows, bytes]. Several threads may call it at once."""


def own_format(array: Any) -> str:
    """The format that a user's array keeps if none is asked for."""
    if is_bfloat16(array):
        return "bf16"
    if str(getattr(array, "dtype", "")).endswith("float16"):
        return "f16"
    return "f32"


def quantize(array: ArrayLike, format: str, *, encoder: Encoder | None = None) -> Quantized:
    """Encode weights in one of ggml's formats.

    Args:
        array: Finite numbers [experts, rows, cols]. `cols` must be whole blocks of the format.
        format: Such as "f16", "q8_0", "mxfp4" or "q4_k"; docs/formats.md has them all.
        encoder: A `Ggml`, to use llama.cpp's encoder. Q2_K, Q3_K and the IQ formats need it, and the other K formats
            lose less with it.
    """
    return encode_array("array", check_array("array", array, ("experts", "rows", "cols")), format, encoder)


def check_encoder(format: str, encoder: Encoder | None) -> None:
    """Raise unless `encoder` is one, or is None and vklab can encode the format itself."""
    if encoder is None and not GGML_FORMATS[format].can_encode:
        encodable = ", ".join(other for other in FORMATS if FORMATS[other].can_encode)
        raise ValueError(
            f"vklab has no encoder for {format}. Use llama.cpp's, with quantize(…, encoder=vklab.Ggml()), "
            f"load a layer from a GGUF file, or quantize to one of {encodable}."
        )
    if encoder is not None and (isinstance(encoder, type) or not isinstance(encoder, Encoder)):
        raise TypeError(f"encoder must be a build of llama.cpp, such as vklab.Ggml(), not {encoder!r}")


def encode_array(name: str, values: np.ndarray, format: str, encoder: Encoder | None = None) -> Quantized:
    """`quantize` for an array that its errors call `name`."""
    shape = check_shape(name, values.shape, format)
    check_encoder(format, encoder)
    encoding = GGML_FORMATS[format]
    limit = _MOST_UNDER_AN_F16_SCALE if encoding.units else np.inf

    def encode(expert: int) -> np.ndarray:
        if not np.isfinite(values[expert]).all():
            raise ValueError(f"{name} holds NaN or infinity in expert {expert}")
        with np.errstate(all="ignore"):
            floats = np.array(values[expert], np.float32, order="C")
            if np.abs(floats).max() < limit:
                raw = encoder.encode_rows(floats, format) if encoder else encoding.encode(floats)
                if not _range_fault(raw, format):
                    return raw
        raise ValueError(f"{name} holds values too large for {format} in expert {expert}")

    return Quantized(np.stack(parallel_map(encode, range(shape[0]))), format, shape)


def random_quantized(rng: np.random.Generator, shape: tuple[int, int, int], format: str, spread: float) -> Quantized:
    """Weights with mean zero and standard deviation `spread`. They are roughly normal if the format has an encoder.

    Runs of weights are drawn from a small stock, which takes a second where encoding a full-size layer would take
    minutes. Their scales differ, so that a kernel that reads the wrong one fails.
    """
    encoding = GGML_FORMATS[format]
    run_length = max(encoding.block, math.gcd(shape[2], 32))  # a block, or up to 32 floats
    run_count = math.prod(shape) // run_length
    stock_size = min(4 * run_count, (1 << 17) // run_length)
    if encoding.can_encode:
        stock = _encoded_runs(rng, encoding, stock_size, run_length, spread)
    elif encoding.units:
        stock = arbitrary_blocks(rng, encoding, rng.uniform(*_SPREAD_RANGE, (stock_size // 2, 1)) * spread)
    else:
        stock = _nearest_blocks(rng, encoding, stock_size, spread)
    return Quantized.from_ggml(stock.take(rng.integers(stock_size, size=run_count), axis=0), format, shape)


def _encoded_runs(rng: np.random.Generator, format: Format, count: int, length: int, spread: float) -> np.ndarray:
    """`count` runs of `length` normal weights, each with a spread of its own."""
    runs = rng.standard_normal((count, length)) * rng.uniform(*_SPREAD_RANGE, (count, 1)) * spread
    if runs.size > 1024:
        runs -= runs.mean()  # the stock's mean would add up along every row
    return format.encode(runs.astype(np.float32).reshape(1, -1)).reshape(count, -1)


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
    mean_squares = np.square(format.decode(with_units(units))).mean(axis=1, keepdims=True)
    units *= spreads / np.sqrt(mean_squares)
    return np.vstack([with_units(units), with_units(-units)])


def _nearest_blocks(rng: np.random.Generator, format: Format, count: int, spread: float) -> np.ndarray:
    """For a format whose layout vklab does not know: of many random blocks, those that decode to about `spread`."""
    blocks = rng.integers(256, size=(max(32 * count, 1024), format.block_bytes), dtype=np.uint8)
    blocks[:, :4] = blocks[:, :1] & 0x7F  # NVFP4's four unsigned scales would seldom all fit by chance
    with np.errstate(all="ignore"):
        mean_squares = np.square(format.decode(blocks)).mean(axis=1)
        misfit = np.abs(np.log(mean_squares / spread**2))
    return blocks[np.argsort(misfit)[:count]]


def random_pooled(rng: np.random.Generator, shape: tuple[int, int, int], format: str, spread: float) -> Quantized:
    """Like `random_quantized`, but a large stack is `Pooled`. Any two experts still differ in almost every band."""
    experts, rows, cols = shape
    if rows % BAND or math.prod(shape) < _MIN_POOLED_WEIGHTS:
        return random_quantized(rng, shape, format, spread)
    bands = min(61, max(13, (1 << 16) // cols))  # about four million weights
    pool = random_quantized(rng, (bands, BAND, cols), format, spread)
    picks = rng.integers(bands, size=(experts, rows // BAND))
    raw = pool.raw[picks].reshape(experts, rows, -1)
    return Pooled(raw, format, shape, pool, picks, pool.dequantize().astype(np.float64))
