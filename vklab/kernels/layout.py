"""Repack ggml's blocks, without loss, into the layout that shaders/include/weights.glsl reads.

Blocks of 17, 18 or 34 bytes allow only narrow loads. Here codes and scales get planes of their own, and the codes
are cut into cells of 2 rows × 16 columns, so that every load is 16 bytes and a subgroup's loads are contiguous.

    one step of a strip:       columns 0–15  16–31  32–47  48–63
        rows 0 and 8           cell 0        1      2      3
        rows 1 and 9           cell 4        5      6      7
        …
        rows 7 and 15          cell 28       29     30     31

    a strip:  codes by step | high bits by step | fine scales by step | coarse scales by 4 steps | gain | padding
"""

from functools import cache

import numpy as np

from vklab.moe.formats import FORMATS, Format
from vklab.moe.quantized import Quantized
from vklab.parallel import parallel_map

STEP = 64  # columns; rows are padded to a multiple of this too, as they are the next product's columns
STRIP = 16  # rows
_WEIGHTS_PER_TASK = 1 << 20


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def padded(width: int) -> int:
    return ceil_div(width, STEP) * STEP


def pad_last(array: np.ndarray) -> np.ndarray:
    """As float32, with zeros after the last axis."""
    result = np.zeros((*array.shape[:-1], padded(array.shape[-1])), np.float32)
    result[..., : array.shape[-1]] = array
    return result


def _gain_word(format: Format, cols: int) -> int:
    return padded(cols) // STEP * (32 * format.code_bits + 4 * format.fine_bytes + format.coarse_bytes)


def _strip_words(format: Format, cols: int) -> int:
    return (_gain_word(format, cols) // 32 + 1) * 32


def device_bytes(format: str, experts: int, rows: int, cols: int) -> int:
    return 4 * experts * padded(rows) // STRIP * _strip_words(FORMATS[format], cols)


@cache
def _mxfp4_spread() -> np.ndarray:
    """Four nibbles → the bit order of shaders/formats/mxfp4.glsl."""
    nibbles = np.arange(1 << 16)[:, None] >> np.array([0, 4, 8, 12]) & 15
    return ((nibbles >> 3) << np.array([15, 12, 14, 13]) | (nibbles & 7) << np.array([9, 6, 3, 0])).sum(1).astype("u2")


def _interleave(plane: np.ndarray, per_step: int) -> np.ndarray:
    """[rows, steps · per_step] → [strips, steps, 8, per_step, 2], where the last axis is a row and the one 8 below."""
    halves = plane.reshape(len(plane) // STRIP, 2, 8, -1, per_step).transpose(1, 0, 3, 2, 4)
    return np.stack(tuple(halves), axis=-1)


def _pack_pairs(pairs: np.ndarray, bits: int) -> np.ndarray:
    """Words that hold a code in each half → words that hold 16 ÷ bits codes in each half."""
    runs = pairs.reshape(-1, 16 // bits)
    words = runs[:, 0].copy()
    for index in range(1, runs.shape[1]):
        words |= runs[:, index] << bits * index
    return words


def _code_planes(codes: np.ndarray, name: str) -> list[np.ndarray]:
    bits = FORMATS[name].code_bits
    words = _interleave(codes.view(f"u{2 * codes.itemsize}"), STEP // 2)  # [strips, steps, 32 cells × 16 pairs]
    high = []
    if bits <= 8:
        pairs: np.ndarray = words.view(np.uint8).astype(np.uint16).view(np.uint32)
        if bits % 4:
            high, pairs = [_pack_pairs(pairs >> 4 & 0x00030003, bits % 4)], pairs & 0x000F000F
        words = _pack_pairs(pairs, bits // 4 * 4)
    if name == "mxfp4":
        words = _mxfp4_spread()[words.view(np.uint16)]
    # A cell of several vectors is spread out, so that each of a subgroup's loads is contiguous.
    return [words.reshape(-1).view("V16").reshape(-1, 32, bits // 4).transpose(0, 2, 1), *high]


def _repack_experts(raw: np.ndarray, name: str, cols: int, strips: np.ndarray) -> None:
    format, (experts, rows, _) = FORMATS[name], raw.shape
    planes = format.split(np.ascontiguousarray(raw).reshape(-1, format.block_bytes))

    def by_row(plane: np.ndarray, width: int) -> np.ndarray:
        plane = plane.reshape(experts, rows, -1)
        return np.pad(plane, [(0, 0), (0, padded(rows) - rows), (0, width - plane.shape[2])]).reshape(-1, width)

    parts = _code_planes(by_row(planes.codes, padded(cols)), name)
    if planes.fine is not None:
        fine = by_row(planes.fine, padded(cols) // STEP * format.fine_bytes)
        parts.append(_interleave(np.ascontiguousarray(fine).view(np.uint16), format.fine_bytes // 2))
    if planes.coarse is not None:
        parts.append(_interleave(np.ascontiguousarray(by_row(planes.coarse, cols // 64)).view(np.uint32), 1))
    words = [np.ascontiguousarray(part).reshape(len(strips), -1).view(np.uint32) for part in parts]
    gain_word = _gain_word(format, cols)
    np.concatenate(words, axis=1, out=strips[:, :gain_word])
    if format.half_peak:
        peaks = by_row(planes.peaks.reshape(experts, rows, -1).max(axis=2), 1).reshape(-1, STRIP).max(axis=1)
        strips[:, gain_word] = gain_for(peaks, format.half_peak).view(np.uint32)


def gain_for(peaks: np.ndarray, target: float) -> np.ndarray:
    """The power of two that brings each peak to just below `target`."""
    return np.ldexp(np.float32(1), np.clip(int(np.log2(target)) - np.frexp(peaks)[1], -110, 110))


def repack(weights: Quantized, applied_gain: float = 1) -> np.ndarray:
    """uint32 [strips, words]. `applied_gain` tells the f16 kernels that f16 weights were multiplied by it."""
    experts, rows, cols = weights.shape
    format = FORMATS[weights.format]
    strips = np.zeros((experts, padded(rows) // STRIP, _strip_words(format, cols)), np.uint32)
    strips[..., _gain_word(format, cols)] = np.float32(applied_gain).view(np.uint32)
    batch = ceil_div(_WEIGHTS_PER_TASK, rows * cols)

    def repack_batch(first: int) -> None:
        target = strips[first : first + batch].reshape(-1, strips.shape[2])
        _repack_experts(weights.raw[first : first + batch], weights.format, cols, target)

    parallel_map(repack_batch, range(0, experts, batch))
    return strips.reshape(-1, strips.shape[2])
