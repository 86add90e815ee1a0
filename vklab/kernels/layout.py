"""Repack ggml's blocks, without loss, into the layout that shaders/include/weights.glsl reads.

Blocks of 17, 18 or 34 bytes allow only narrow loads. Here codes and scales get planes of their own, and the codes
are cut into cells of 2 rows × 16 columns, so that loads are wide and a subgroup's loads are contiguous.

    one step of a strip:       columns 0–15  16–31  32–47  48–63
        rows 0 and 8           cell 0        1      2      3
        rows 1 and 9           cell 4        5      6      7
        …
        rows 7 and 15          cell 28       29     30     31

    a strip:     codes by step | high bits by step | fine scales by step | coarse scales by block | gain | padding
    the buffer:  the format's codebook, if it has one | every strip of every expert
"""

from functools import cache

import numpy as np

from vklab.moe.formats import FORMATS, Format
from vklab.moe.quantized import Pooled, Quantized
from vklab.parallel import parallel_map

STEP = 64  # columns; rows are padded to a multiple of this too, as they are the next product's columns
STRIP = 16  # rows
_CELLS = 32  # in one step of a strip
_BOTH_HALVES = 0x0001_0001  # a mask times this covers both halves of a word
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


def device_bytes(format: str, experts: int, rows: int, cols: int) -> int:
    strips = experts * padded(rows) // STRIP
    return _codebook_words(format).nbytes + 4 * strips * _strip_words(FORMATS[format], cols)


def gain_for(peaks: np.ndarray, target: float) -> np.ndarray:
    """The power of two that brings each peak to just below `target`."""
    _, peak_exponents = np.frexp(peaks)
    exponents = int(np.log2(target)) - peak_exponents
    return np.ldexp(np.float32(1), np.clip(exponents, -126, 126))  # it and its inverse must be normal f32 numbers


def repack(weights: Quantized, applied_gain: float = 1) -> np.ndarray:
    """The buffer, as uint32. `applied_gain` tells the f16 kernels that f16 weights were multiplied by it."""
    experts, rows, cols = weights.shape
    words = np.zeros(device_bytes(weights.format, experts, rows, cols) // 4, np.uint32)
    codebook = _codebook_words(weights.format)
    words[: len(codebook)] = codebook
    strips = words[len(codebook) :].reshape(experts, padded(rows) // STRIP, -1)
    if isinstance(weights, Pooled):
        # A strip does not depend on its neighbours, so the pool is repacked once and its strips are copied.
        pool = repack(weights.pool, applied_gain)[len(codebook) :].reshape(weights.pool.shape[0], -1)
        target = strips.reshape(*weights.picks.shape, -1)
        pool.take(weights.picks, axis=0, out=target, mode="clip")  # in this mode numpy makes no temporary copy
        return words
    strips[..., _gain_word(FORMATS[weights.format], cols)] = np.float32(applied_gain).view(np.uint32)
    experts_per_task = ceil_div(_WEIGHTS_PER_TASK, rows * cols)

    def repack_from(first: int) -> None:
        task = slice(first, first + experts_per_task)
        _repack_experts(weights.raw[task], weights.format, cols, strips[task].reshape(-1, strips.shape[2]))

    parallel_map(repack_from, range(0, experts, experts_per_task))
    return words


def _gain_word(format: Format, cols: int) -> int:
    """Where a strip's gain lies, after all its planes."""
    code_words = _CELLS * format.code_bits
    fine_words = STRIP * format.fine_bytes // 4
    coarse_words = STRIP * format.coarse_bytes * STEP // format.block // 4
    return padded(cols) // STEP * (code_words + fine_words + coarse_words)


def _strip_words(format: Format, cols: int) -> int:
    alignment = 4 if format.code_bits < 4 else 32  # a whole cache line would add up to 12% to the smallest formats
    return ceil_div(_gain_word(format, cols) + 1, alignment) * alignment


@cache
def _codebook_words(name: str) -> np.ndarray:
    """The codebook as shaders/formats/codebook.glsl reads it: two f16 in a word, or four magnitudes of a byte each."""
    entries = FORMATS[name].codebook
    if entries.shape[1] > 2:
        magnitudes = ((entries * np.float16(2**-14)).view(np.uint16) >> 5).astype(np.uint8)
        entries = magnitudes.reshape(-1, 4)[:, [0, 2, 1, 3]]
    return entries.ravel().view(np.uint32)


def _repack_experts(raw: np.ndarray, name: str, cols: int, strips: np.ndarray) -> None:
    """Fill `strips` [strips, words] from ggml's blocks [experts, rows, bytes]."""
    format = FORMATS[name]
    experts, rows, _ = raw.shape
    missing_rows = padded(rows) - rows
    planes = format.split(np.ascontiguousarray(raw).reshape(-1, format.block_bytes))

    def by_row(plane: np.ndarray) -> np.ndarray:
        """[blocks, n] → a row for each row of weights, with zeros for the rows and columns of padding."""
        plane = plane.reshape(experts, rows, -1)
        width = plane.shape[2] * padded(cols) // cols
        if missing_rows or width > plane.shape[2]:
            plane = np.pad(plane, [(0, 0), (0, missing_rows), (0, width - plane.shape[2])])
        return np.ascontiguousarray(plane.reshape(-1, width))

    if format.has_codebook:
        signs = None if planes.signs is None else by_row(planes.signs)
        parts = _index_planes(by_row(planes.codes), signs, entry_weights=format.codebook.shape[1])
    else:
        parts = _code_planes(by_row(planes.codes), name)
    if planes.fine is not None:
        parts.append(_interleave(by_row(planes.fine).view(np.uint16), format.fine_bytes // 2))
    if planes.coarse is not None:
        parts.append(_interleave(by_row(planes.coarse).view(f"u{format.coarse_bytes}"), 1))
    words = [np.ascontiguousarray(part).reshape(len(strips), -1).view(np.uint32) for part in parts]
    gain_word = _gain_word(format, cols)
    np.concatenate(words, axis=1, out=strips[:, :gain_word])
    if format.half_peak:
        row_peaks = planes.peaks.reshape(experts, rows, -1).max(axis=2)
        strip_peaks = np.pad(row_peaks, [(0, 0), (0, missing_rows)]).reshape(-1, STRIP).max(axis=1)
        strips[:, gain_word] = gain_for(strip_peaks, format.half_peak).view(np.uint32)


def _code_planes(codes: np.ndarray, name: str) -> list[np.ndarray]:
    """The plane of codes, and for codes of 3, 5 or 6 bits a second one with their high bits."""
    bits = FORMATS[name].code_bits
    low_bits = 2 if bits < 4 else bits - bits % 4
    high_planes = []
    if bits > 8:
        words = _interleave(codes.view(f"u{2 * codes.itemsize}"), STEP // 2)
    elif bits == 4:
        words = _pack_nibbles(codes)
    else:
        pairs = _pairs(codes)
        if bits > low_bits:
            high_planes.append(_pack_pairs((pairs >> low_bits) & (3 * _BOTH_HALVES), bits - low_bits))
            pairs &= ((1 << low_bits) - 1) * _BOTH_HALVES
        words = _pack_pairs(pairs, low_bits)
    if name == "mxfp4":
        words = _mxfp4_spread().take(words.view(np.uint16))
    if low_bits > 4:
        # A cell is several vectors of 16 bytes. They are spread out, so that each of a subgroup's loads is contiguous.
        vectors = words.reshape(-1).view("V16")
        words = vectors.reshape(-1, _CELLS, low_bits // 4).transpose(0, 2, 1)
    return [words, *high_planes]


def _index_planes(indices: np.ndarray, signs: np.ndarray | None, entry_weights: int) -> list[np.ndarray]:
    """A cell's indices into the codebook, with its two rows taking turns, and its signs if the format has any."""
    words = _interleave(indices, STEP // entry_weights).reshape(-1, 32 // entry_weights).view(np.uint32)
    if signs is None:
        return [words]
    sign_words = _pack_pairs(_pairs(signs), 1)
    if words.shape[1] == 1:  # one load then fetches both
        return [np.column_stack([words, sign_words])]
    return [words, sign_words]


def _interleave(plane: np.ndarray, per_step: int) -> np.ndarray:
    """[rows, steps · per_step] → [strips, steps, 8, per_step, 2], where the last axis is a row and the one 8 below."""
    upper, lower = plane.reshape(len(plane) // STRIP, 2, 8, -1, per_step).transpose(1, 0, 3, 2, 4)
    return np.stack([upper, lower], axis=-1)


def _pairs(codes: np.ndarray) -> np.ndarray:
    """A byte for each weight → a word for each two neighbours, with a code in each half, in the order of the cells."""
    in_cell_order = _interleave(codes.view(np.uint16), STEP // 2).view(np.uint8)
    return in_cell_order.astype(np.uint16).view(np.uint32)


def _pack_pairs(pairs: np.ndarray, bits: int) -> np.ndarray:
    """Words that hold a code in each half → words that hold 16 ÷ bits codes in each half."""
    runs = pairs.reshape(-1, 16 // bits)
    words = runs[:, 0].copy()
    for index in range(1, runs.shape[1]):
        words |= runs[:, index] << (bits * index)
    return words


def _pack_nibbles(codes: np.ndarray) -> np.ndarray:
    """`_pack_pairs(_pairs(codes), 4)`, several times as fast. Most large models wait for this when they load."""
    upper, lower = codes.view(np.uint32).reshape(len(codes) // STRIP, 2, 8, -1).transpose(1, 0, 2, 3)
    quads = upper | lower << 4  # a byte for each of four columns
    words = quads & 0xFF0000FF | (quads >> 8) & 0xFF00 | (quads << 8) & 0xFF0000  # columns 0, 2, 1 and 3
    by_step = words.view(f"V{STEP}").transpose(0, 2, 1)
    return np.ascontiguousarray(by_step).view(np.uint32).reshape(-1)


@cache
def _mxfp4_spread() -> np.ndarray:
    """A table from four nibbles to the same bits in the order of shaders/formats/mxfp4.glsl."""
    nibbles = (np.arange(1 << 16)[:, None] >> np.array([0, 4, 8, 12])) & 15
    signs = (nibbles >> 3) << np.array([15, 12, 14, 13])
    magnitudes = (nibbles & 7) << np.array([9, 6, 3, 0])
    return (signs | magnitudes).sum(axis=1).astype(np.uint16)
