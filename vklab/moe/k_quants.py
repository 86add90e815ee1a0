"""Encoders for Q4_K, Q5_K and Q6_K, which the gguf package can only decode.

They round to the nearest step of each run's range. llama.cpp also searches for better scales, so its files have a
somewhat smaller quantization error than these.
"""

import numpy as np


def encode_with_minimum(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Q4_K or Q5_K: weight = scale · code − minimum, for runs of 32."""
    runs = blocks.reshape(-1, 8, 32)
    largest_code = 2**bits - 1
    minimum_unit, minimums = _unit_and_multiples(-np.minimum(runs.min(axis=2), 0), 63)
    raised = runs + _per_run(minimum_unit, minimums)
    scale_unit, scales = _unit_and_multiples(np.maximum(raised.max(axis=2), 0) / largest_code, 63)
    codes = _nearest_multiples(raised, _per_run(scale_unit, scales), 0, largest_code)

    fields = [scale_unit.view(np.uint8), minimum_unit.view(np.uint8), _pack_multiples(scales, minimums)]
    if bits == 5:
        fields.append(_pack(codes >> 4, bits=1, run=32))
    fields.append(_pack(codes, bits=4, run=32))
    return np.hstack(fields)


def encode_q6_k(blocks: np.ndarray) -> np.ndarray:
    """Q6_K: weight = scale · (code − 32), for runs of 16."""
    runs = blocks.reshape(-1, 16, 16)
    extremes = np.take_along_axis(runs, np.abs(runs).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    unit, scales = _unit_and_multiples(extremes / -32, 127)  # a run's extreme gets −32, the code of largest magnitude
    codes = _nearest_multiples(runs, _per_run(unit, scales), -32, 31) + 32
    nibbles = _pack(codes, bits=4, run=64)
    high_bits = _pack(codes >> 4, bits=2, run=32)
    return np.hstack([nibbles, high_bits, scales.astype(np.uint8), unit.view(np.uint8)])


def _unit_and_multiples(values: np.ndarray, largest_multiple: int) -> tuple[np.ndarray, np.ndarray]:
    """An f16 unit for each block, and each of its values as a multiple of that."""
    unit = (np.abs(values).max(axis=1, keepdims=True) / largest_multiple).astype(np.float16)
    # A unit that was rounded down could not reach the largest value, so take the next f16.
    unit = np.where(values.any(axis=1, keepdims=True), np.nextafter(unit, np.float16(np.inf)), unit)
    return unit, _nearest_multiples(values, unit.astype(np.float32), -largest_multiple, largest_multiple)


def _per_run(unit: np.ndarray, multiples: np.ndarray) -> np.ndarray:
    """float32 [blocks, runs, 1]: each run's scale or minimum, as a decoder computes it."""
    return (unit.astype(np.float32) * multiples)[..., None]


def _nearest_multiples(values: np.ndarray, unit: np.ndarray, low: int, high: int) -> np.ndarray:
    ratio = np.divide(values, unit, out=np.zeros(values.shape, np.float32), where=unit != 0)
    return np.clip(np.rint(ratio), low, high).astype(np.int16)


def _pack(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Put the low `bits` of each `run` codes into `run` bytes, the next `run` codes above them, and so on."""
    mask = (1 << bits) - 1
    fields = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits, run) & mask
    shifted = fields << np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(shifted, axis=2).reshape(len(codes), -1)


def _pack_multiples(scales: np.ndarray, minimums: np.ndarray) -> np.ndarray:
    """Eight scales and eight minimums of 6 bits in 12 bytes. `_unpack_multiples` in planes.py has the layout."""
    scale_bytes = scales[:, :4] | (scales[:, 4:] >> 4 << 6)
    minimum_bytes = minimums[:, :4] | (minimums[:, 4:] >> 4 << 6)
    nibbles = (scales[:, 4:] & 15) | ((minimums[:, 4:] & 15) << 4)
    return np.hstack([scale_bytes, minimum_bytes, nibbles]).astype(np.uint8)
