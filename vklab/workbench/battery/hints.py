"""Hints about the cause of a wrong mul_mat_id.

Each common mistake is made on purpose here, in numpy. If that gives the shader's wrong values, it is the cause.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from vklab.moe.quantized import Quantized, decode_expert

_MOST_SLOTS = 4  # that are recomputed
_CLOSE = 1e-5  # of the sum of the terms' magnitudes
_STRIDES = (1, 2, 4, 8, 16, 32, 64, 128)
_Q8_0_CODES, _Q8_0_BYTES = 32, 34  # in a block
TILE_OVERRUN = (
    "A tile holds only the matches from skipped to skipped + TILE_TOKENS - 1. Test that a match's place is among them, "
    "and write it to tile_slots[place - skipped]."
)


class _Mistake(NamedTuple):
    """What a shader with this mistake multiplies, for the sampled slots."""

    weights: np.ndarray  # [slots, rows, cols]
    inputs: np.ndarray  # [slots, cols]
    hint: str

    def explains(self, results: np.ndarray) -> bool:
        """Bytes that are misread as scales may be NaN or infinite, so only the finite results count."""
        with np.errstate(all="ignore"):
            terms = self.weights.astype(np.float64) * self.inputs[:, None]
            predicted = terms.sum(axis=2)
            is_close = abs(results - predicted) <= _CLOSE * abs(terms).sum(axis=2)
        is_finite = np.isfinite(predicted)
        return bool(is_finite.any() and is_close[is_finite].all())


def product_hint(w: Quantized, x: np.ndarray, ids: np.ndarray, y: np.ndarray, wrong: np.ndarray, lanes: int) -> str:
    """Empty unless a known mistake gives the results `y` [tokens, top_k, rows], of which `wrong` flags the wrong."""
    tokens, slots = np.argwhere(wrong.any(axis=2) & (ids >= 0))[-_MOST_SLOTS:].T
    if not len(tokens):
        return ""
    experts = ids[tokens, slots]
    weights = np.stack([decode_expert(w, expert) for expert in experts])
    inputs = x[tokens] if x.ndim == 2 else x[tokens, slots]
    mistakes = [*_in_the_reduction(weights, inputs, lanes), *_in_the_offsets(w, x, weights, inputs)]
    if w.format == "q8_0":
        mistakes += _in_unpacking_q8_0(w, experts, weights, inputs)
    return next((mistake.hint for mistake in mistakes if mistake.explains(y[tokens, slots])), "")


def _in_the_reduction(weights: np.ndarray, inputs: np.ndarray, lanes: int) -> Iterator[_Mistake]:
    """These count some columns more than once, or not at all."""
    cols = inputs.shape[1]

    def times_counted(starts: range, stride: int) -> np.ndarray:
        counts = np.zeros(cols)
        for start in starts:
            counts[start::stride] += 1
        return counts

    for lane in (0, lanes - 1):
        yield _Mistake(
            weights,
            inputs * times_counted(range(lane, lane + 1), lanes),
            f"Each result is the share of lane {lane} alone. Add up the lanes' sums with sum = subgroupAdd(sum), and "
            "let every lane call that, outside any branch.",
        )
    yield _Mistake(
        weights,
        inputs * lanes,
        f"Each result is {lanes} times too large, as if all {lanes} lanes added the whole row. Let each lane start at "
        "gl_SubgroupInvocationID and step by gl_SubgroupSize, and call subgroupAdd once.",
    )
    for stride in _STRIDES:
        effect = "left out" if stride > lanes else "added more than once"
        yield _Mistake(
            weights,
            inputs * times_counted(range(lanes), stride),
            f"The lanes step through the columns with a fixed stride of {stride}, but this subgroup has {lanes} lanes, "
            f"so columns are {effect}. Step by gl_SubgroupSize.",
        )


def _in_the_offsets(w: Quantized, x: np.ndarray, weights: np.ndarray, inputs: np.ndarray) -> Iterator[_Mistake]:
    first_input = x.reshape(-1, x.shape[-1])[0]
    yield _Mistake(
        weights,
        np.broadcast_to(first_input, inputs.shape),
        "Every token is multiplied with the first token's input. The index into Input lacks the offset of its row.",
    )
    yield _Mistake(
        np.broadcast_to(decode_expert(w, 0)[0], weights.shape),
        inputs,
        "Every result uses the first row of the first expert. The index into Weights lacks the offset of its row.",
    )


def _in_unpacking_q8_0(
    w: Quantized, experts: np.ndarray, weights: np.ndarray, inputs: np.ndarray
) -> Iterator[_Mistake]:
    _, rows, cols = w.shape
    blocks_in_a_row = cols // _Q8_0_CODES
    blocks = np.arange(rows * blocks_in_a_row) + rows * blocks_in_a_row * experts[:, None]
    data = np.ascontiguousarray(w.raw).reshape(-1)

    def unpacked(block_bytes: int = _Q8_0_BYTES, first_code: int = 2, is_scaled: bool = True) -> np.ndarray:
        starts = block_bytes * blocks[..., None]
        codes = data.view(np.int8)[starts + first_code + np.arange(_Q8_0_CODES)].astype(np.float64)
        scales = data.view(np.float16)[starts // 2] if is_scaled else 1
        with np.errstate(all="ignore"):
            return (codes * scales).reshape(weights.shape)

    yield _Mistake(
        unpacked(is_scaled=False),
        inputs,
        "The codes are used without their scale. Multiply each block's sum by the f16 number at the block's start.",
    )
    for first_code in (0, 1):
        yield _Mistake(
            unpacked(first_code=first_code),
            inputs,
            f"The codes are read from byte {first_code} of each block. They need an offset of 2, past the f16 scale.",
        )
    for block_bytes in (1, _Q8_0_CODES):
        yield _Mistake(
            unpacked(block_bytes=block_bytes),
            inputs,
            f"A block's start is taken as {block_bytes} × its number, but a block has {_Q8_0_BYTES} bytes.",
        )
    yield _Mistake(
        weights,
        np.tile(inputs[:, :_Q8_0_CODES], blocks_in_a_row),
        "Every block is multiplied with the first 32 inputs. The index into Input lacks the offset 32 * block.",
    )


def gather_hint(y: np.ndarray) -> str:
    """For a user's gather by ballot. A slot that it leaves out of every tile keeps the NaN that outputs start as."""
    is_missed = np.isnan(y).all(axis=2)
    if is_missed.all():
        return "No slot reached a tile, so gather probably returns 0. Add each round's matches to the variable found."
    if is_missed.any():
        return (
            f"{is_missed.sum()} of {is_missed.size} slots never reached a tile. Each match needs a place of its own: "
            "the matches of earlier rounds (found) plus the votes below its lane. "
            "After a round, found grows by the votes of all lanes."
        )
    return ""
