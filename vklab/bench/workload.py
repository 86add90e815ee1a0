"""The numbers that every engine is given, and the check on what comes back.

A point has two inputs that are checked. The second is the first moved up by one token, so every row of it is new to the
program, while all but one of the right answers are known already.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import psutil

from vklab.bench.ops import LAYER, MUL_MAT_ID, OPS, TOPK_MOE
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.errors import Unsupported
from vklab.moe import reference
from vklab.moe.accuracy import Standard, Verdict, choice_fault, judge, judge_routing
from vklab.moe.quantized import Quantized, random_quantized
from vklab.moe.routing import Routing, make_inputs, make_logits, make_routers
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights, random_weights

Inputs = tuple[np.ndarray, ...]  # a layer: x. topk_moe: logits. mul_mat_id: x, and ids [layers, tokens, top_k]
# Random matrices are scaled for the norm of a token's routing weights. That norm is rounded up to this times a power of
# four, so that normalized weights with a top_k from 1 to about 16 all get the same matrices.
_USUAL_SHARE_NORM = 1.05
_SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class Output:
    """A program's result: that of the first layer of a chain or, for mul_mat_id, of the first table of ids."""

    values: np.ndarray  # for topk_moe, the routing weights
    ids: np.ndarray | None = None
    finite: bool = True  # whether the last layer's output is finite
    active_experts: float | None = None  # the mean over the layers, if the engine knows it
    stray_access: str = ""  # how a kernel went out of bounds, if the engine looks for that


def varied(x: np.ndarray, turn: int = 1) -> np.ndarray:
    """An input that takes the same work as x, and gives other results in every row. Each `turn` gives another.

    The tokens move along and shrink a little, which leaves the load on each expert as good as unchanged.
    """
    return np.roll(x, turn, axis=0) * np.float32(1 - turn / 64)


def varied_logits(logits: np.ndarray, turn: int = 1) -> np.ndarray:
    """As `varied`, and the experts move along too, so that a single token also gets other ids."""
    return np.roll(varied(logits, turn), turn, axis=1)


class Workload:
    """Weights, a router for each layer of a submission, and inputs. A small batch is the start of a larger one.

    `given` is a real layer's weights, in place of random ones.
    """

    def __init__(
        self, spec: MoESpec, routing: Routing, seed: int, method: Method, given: LayerWeights | None = None
    ) -> None:
        self.spec = spec
        self.routing = routing
        self.seed = seed
        self.method = method
        self.given = given
        self._random: dict[str, Any] = {}  # the random weights, by op; a later workload may inherit them
        self._x = np.zeros((0, spec.d_model), np.float32)
        self._expected_y = np.zeros((0, spec.d_model))
        self._expected_product: dict[tuple[int, bool], np.ndarray] = {}  # only the latest, as it is large
        self._active_experts: dict[tuple[str, int], float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process makes the random numbers for itself."""
        return Workload, (self.spec, self.routing, self.seed, self.method, self.given)

    def serves(self, point: Point) -> bool:
        same_weights = (self.spec, self.seed, self.given) == (point.spec, point.seed, point.weights)
        return same_weights and np.array_equal(self.routing, point.routing)

    def inherit(self, earlier: "Workload | None") -> bool:
        """Take over its matrices if they are the same, as they are after a change of top_k or routing."""
        if not earlier or self.given or earlier.given or earlier._recipe != self._recipe:
            return False
        self._random = earlier._random
        return True

    # The weights.

    @cached_property
    def _share_norm(self) -> float:
        """The length of a token's routing weights, rounded up, so that few changes of top_k alter the matrices."""
        logits = make_logits(self.spec, self.routing, _SAMPLE_TOKENS, self.seed)
        _, shares = reference.topk_moe(self.spec, logits)
        if self.spec.weight_on_input:  # it passes through both gate and up
            shares = shares**2
        length = float(np.linalg.norm(shares)) / math.sqrt(_SAMPLE_TOKENS)
        if not length:
            return _USUAL_SHARE_NORM
        return _USUAL_SHARE_NORM * 4.0 ** math.ceil(math.log(length / _USUAL_SHARE_NORM, 4))

    @property
    def chained(self) -> bool:
        """Whether each layer adds to the output of the one before. Otherwise all take x, and have no residual.

        A chain stays finite only if the weights are scaled to give a small output. Real ones cannot be, and those for
        extreme routing weights would leave the range of f16.
        """
        return not self.given and 1e-3 < self._share_norm < 16

    @property
    def _recipe(self) -> tuple[MoESpec, int, float]:
        """The arguments of `random_weights`, without what it does not depend on."""
        plain = replace(self.spec, top_k=1, groups=1, groups_kept=1, name="")
        share_norm = self._share_norm if self.chained else 1.0
        return plain, self.seed, share_norm

    @cached_property
    def routers(self) -> list[np.ndarray]:
        """One for each layer. With a warm cache all are the first, so that they take the same experts."""
        if self.method.cache == "warm":
            (first,) = self._distinct_routers(1)
            return [first for _ in range(self.method.layers)]
        return self._distinct_routers(self.method.layers)

    def _distinct_routers(self, count: int) -> list[np.ndarray]:
        if self.given:  # later layers get the same loads on other experts
            return [np.roll(self.given.router, layer, axis=0) for layer in range(count)]
        return make_routers(self.spec, self.routing, count, self.seed)

    @cached_property
    def weights(self) -> LayerWeights:
        """Of the first layer."""
        if not self.given and LAYER.name not in self._random:
            self._random[LAYER.name] = random_weights(*self._recipe, pooled=True)
        return replace(self.given or self._random[LAYER.name], spec=self.spec, router=self.routers[0])

    @property
    def matrices(self) -> Quantized:
        """For mul_mat_id alone."""
        if self.given:
            return self.given.gate or self.given.up
        if MUL_MAT_ID.name not in self._random:
            spec = self.spec
            shape = (spec.experts, spec.d_ff, spec.d_model)
            rng = np.random.default_rng(self.seed)
            self._random[MUL_MAT_ID.name] = random_quantized(rng, shape, spec.weights, spec.d_model**-0.5)
        return self._random[MUL_MAT_ID.name]

    @cached_property
    def selection_bias(self) -> np.ndarray | None:
        """For topk_moe alone."""
        if self.given:
            return self.given.selection_bias
        if not self.spec.selection_bias:
            return None
        return np.random.default_rng(self.seed).normal(0, 0.1, self.spec.experts).astype(np.float32)

    # The inputs.

    def check_host_memory(self, point: Point) -> None:
        """The float64 reference and its comparisons take several times what the device does."""
        spec = self.spec
        op = OPS[point.op]
        values_per_token = 8 * spec.experts
        if op.multiplies or self.given:
            values_per_token += (5 + spec.top_k) * spec.d_model
        if op is MUL_MAT_ID:
            values_per_token += 4 * spec.top_k * spec.d_ff
        needed_bytes = 8 * point.tokens * values_per_token
        free_bytes = psutil.virtual_memory().available
        if needed_bytes > free_bytes:
            raise Unsupported(
                f"Checking this takes about {needed_bytes:,} bytes of host memory, and {free_bytes:,} are free."
            )

    def inputs(self, point: Point, second: bool = False) -> Inputs:
        count = point.tokens + 1
        rows = _rows(point, second)
        if OPS[point.op] is LAYER:
            return (self.x(count)[rows],)
        if OPS[point.op] is TOPK_MOE:
            return (self.logits(count)[rows],)
        ids = np.array([self._ids(count, layer) for layer in range(self.method.layers)])
        return self._product_input(point)[rows], ids[:, rows]

    def x(self, tokens: int) -> np.ndarray:
        if tokens > len(self._x):
            more = make_inputs(self.spec, self.routing, self.routers[0], tokens, self.seed)[len(self._x) :]
            self._x = np.concatenate([self._x, more])
        return self._x[:tokens]

    def logits(self, tokens: int, layer: int = 0) -> np.ndarray:
        """For an op alone."""
        if self.method.cache == "warm":
            layer = 0
        if self.given:
            return np.roll(reference.router_logits(self.given, self.x(tokens)), layer, axis=1).astype(np.float32)
        return make_logits(self.spec, self.routing, tokens, self.seed, layer)

    def _ids(self, tokens: int, layer: int = 0) -> np.ndarray:
        bias = self.given.selection_bias if self.given else None
        return reference.choose(self.spec, reference.ranking_scores(self.spec, self.logits(tokens, layer), bias))

    def _product_input(self, point: Point) -> np.ndarray:
        shape: tuple[int, ...] = (point.tokens + 1, self.spec.d_model)
        if not point.shared_input:
            shape = (point.tokens + 1, self.spec.top_k, self.spec.d_model)
        return np.random.default_rng([self.seed, 4]).standard_normal(shape, np.float32)

    def active_experts(self, point: Point) -> float:
        """The mean over the layers of a submission, as if each were given the first one's input."""
        key = (point.op, point.tokens)
        if key not in self._active_experts:
            inputs = self.inputs(point)
            if OPS[point.op].routes:
                tables = [reference.choose(self.spec, inputs[0] @ router.T) for router in self.routers]
            else:
                tables = list(inputs[1])
            self._active_experts[key] = float(np.mean([len(np.unique(ids)) for ids in tables]))
        return self._active_experts[key]

    # The check.

    def judge(self, point: Point, output: Output, standard: Standard, second: bool = False) -> Verdict:
        judges = {LAYER: self._judge_layer, TOPK_MOE: self._judge_routing, MUL_MAT_ID: self._judge_product}
        verdict = judges[OPS[point.op]](point, _rows(point, second), output, standard)
        if output.stray_access:
            return replace(verdict, fault=output.stray_access)
        if not verdict.fault and not output.finite:
            return replace(verdict, fault="the last layer's output is not finite")
        return verdict

    def _judge_product(self, point: Point, rows: slice, output: Output, standard: Standard) -> Verdict:
        key = (point.tokens, point.shared_input)
        if key not in self._expected_product:
            ids = self._ids(point.tokens + 1)
            self._expected_product = {key: reference.mul_mat_id(self.matrices, self._product_input(point), ids)}
        return judge(output.values, self._expected_product[key][rows], standard.tolerance)

    def _judge_routing(self, point: Point, rows: slice, output: Output, standard: Standard) -> Verdict:
        assert output.ids is not None
        logits = self.logits(point.tokens + 1)[rows]
        return judge_routing(self.spec, logits, self.selection_bias, output.ids, output.values, standard)

    def _judge_layer(self, point: Point, rows: slice, output: Output, standard: Standard) -> Verdict:
        assert output.ids is not None
        x = self.x(point.tokens + 1)[rows]
        expected = self._expected_layer(point.tokens + 1)[rows]
        logits = reference.router_logits(self.weights, x)
        bias = self.weights.selection_bias
        fault = choice_fault(self.spec, logits, bias, output.ids, standard)

        # Where a near-tie went the other way, expect the output of the experts that were taken.
        expected_ids, _ = reference.topk_moe(self.spec, logits, bias)
        near_ties = (np.sort(output.ids) != np.sort(expected_ids)).any(axis=1)
        if near_ties.any() and not fault:
            expected = expected.copy()
            expected[near_ties] = reference.layer(self.weights, x[near_ties], output.ids[near_ties])

        if self.chained:
            verdict = _judge_with_residual(output.values, x, expected, standard.tolerance)
        else:
            verdict = judge(output.values.astype(np.float64), expected, standard.tolerance)
        return replace(verdict, fault=fault or verdict.fault)

    def _expected_layer(self, tokens: int) -> np.ndarray:
        """Without the residual. Each token's is computed once."""
        if tokens > len(self._expected_y):
            more = reference.layer(self.weights, self.x(tokens)[len(self._expected_y) :])
            self._expected_y = np.concatenate([self._expected_y, more])
        return self._expected_y[:tokens]


def _rows(point: Point, second: bool) -> slice:
    """The tokens of the point's first or second input."""
    start = 1 if second else 0
    return slice(start, start + point.tokens)


def _judge_with_residual(y: np.ndarray, x: np.ndarray, expected: np.ndarray, tolerance: float) -> Verdict:
    """The residual x is taken out of y first, since it would hide the error."""
    result = y.astype(np.float64) - x
    verdict = judge(result, expected, tolerance)
    if not verdict.fault:
        return verdict
    # For a tiny output, rounding its sum with x to f32 is already over the tolerance. Allow for that.
    rounding = np.spacing(np.abs(y)) / 2
    return judge(result + np.clip(expected - result, -rounding, rounding), expected, tolerance)
