"""Encoders for Q4_K, Q5_K and Q6_K, which the gguf package can only decode.

They round to the nearest step of each run's range. llama.cpp also searches for better scales, so its files have a
somewhat smaller quantization error than these.
"""

import numpy as np


def _nearest(values: np.ndarray, unit: np.ndarray, low: int, high: int) -> np.ndarray:
    """How many `unit`s make each value."""
    ratio = np.divide(values, unit, out=np.zeros(values.shape, np.float32), where=unit != 0)
    return np.clip(np.rint(ratio), low, high).astype(np.int16)


def _pack(codes: np.ndarray, bits: int, run: int) -> np.ndarray:
    """Put the low `bits` of each `run` codes into `run` bytes, the next `run` codes above them, and so on."""
    fields = codes.astype(np.uint8).reshape(len(codes), -1, 8 // bits, run) & (1 << bits) - 1
    shifted = fields << np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return np.bitwise_or.reduce(shifted, axis=2).reshape(len(codes), -1)


def _two_level(values: np.ndarray, high: int) -> tuple[np.ndarray, np.ndarray]:
    """An f16 unit per block, and each value as a multiple of it."""
    unit = (np.abs(values).max(axis=1, keepdims=True) / high).astype(np.float16)
    unit = np.where(values.any(axis=1, keepdims=True), np.nextafter(unit, np.float16(np.inf)), unit)  # reach the top
    return unit, _nearest(values, unit.astype(np.float32), -high, high)


def unpack_multiples(packed: np.ndarray) -> np.ndarray:
    """The 12 scale bytes of Q4_K and Q5_K → uint8 [blocks, 16]: scale, minimum, scale, minimum…"""
    scales, minimums, rest = packed[:, :4], packed[:, 4:8], packed[:, 8:]
    both = (
        np.hstack([scales & 63, rest & 15 | scales >> 6 << 4]),
        np.hstack([minimums & 63, rest >> 4 | minimums >> 6 << 4]),
    )
    return np.stack(both, axis=-1).reshape(len(packed), 16)


def encode_with_minimum(blocks: np.ndarray, bits: int) -> np.ndarray:
    """Q4_K or Q5_K: weight = scale · code − minimum, for runs of 32."""
    runs, top = blocks.reshape(-1, 8, 32), (1 << bits) - 1
    minimum_unit, minimums = _two_level(-np.minimum(runs.min(axis=2), 0), 63)
    raised = runs + (minimum_unit.astype(np.float32) * minimums)[..., None]
    scale_unit, scales = _two_level(np.maximum(raised.max(axis=2), 0) / top, 63)
    codes = _nearest(raised, (scale_unit.astype(np.float32) * scales)[..., None], 0, top)
    multiples = [
        scales[:, :4] | scales[:, 4:] >> 4 << 6,
        minimums[:, :4] | minimums[:, 4:] >> 4 << 6,
        scales[:, 4:] & 15 | (minimums[:, 4:] & 15) << 4,
    ]
    header = [scale_unit.view(np.uint8), minimum_unit.view(np.uint8), np.hstack(multiples).astype(np.uint8)]
    fifth_bits = [_pack(codes >> 4, 1, 32)] if bits == 5 else []
    return np.hstack([*header, *fifth_bits, _pack(codes, 4, 32)])


def encode_q6_k(blocks: np.ndarray) -> np.ndarray:
    """Q6_K: weight = scale · (code − 32), for runs of 16."""
    runs = blocks.reshape(-1, 16, 16)
    extremes = np.take_along_axis(runs, np.abs(runs).argmax(axis=2, keepdims=True), axis=2)[..., 0]
    unit, scales = _two_level(extremes / -32, 127)
    codes = _nearest(runs, (unit.astype(np.float32) * scales)[..., None], -32, 31) + 32
    return np.hstack([_pack(codes, 4, 64), _pack(codes >> 4, 2, 32), scales.astype(np.uint8), unit.view(np.uint8)])
