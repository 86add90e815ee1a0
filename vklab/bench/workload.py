"""The numbers that every engine is given, and the check on what comes back.

A point has two inputs. The second is the first moved up by one token, so every row of it is new to the program, while
all but one of the right answers are known already.
"""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import psutil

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
_USUAL_SHARE = 1.05  # stands for routing weights of a length from a quarter of this, as with a top_k from 1 to 16


@dataclass(frozen=True)
class Output:
    """A program's result: that of the first layer of a chain or, for mul_mat_id, of the first table of ids."""

    values: np.ndarray  # for topk_moe, the routing weights
    ids: np.ndarray | None = None
    finite: bool = True  # is the last layer's output?
    active_experts: float | None = None  # the mean over the layers, if the engine knows it


class Workload:
    """Weights, a router for each layer of a submission, and inputs. A small batch is the start of a larger one."""

    def __init__(
        self, spec: MoESpec, routing: Routing, seed: int, method: Method, given: LayerWeights | None = None
    ) -> None:
        self.spec, self.routing, self.seed, self.method, self.given = spec, routing, seed, method, given
        self._x, self._expected = np.zeros((0, spec.d_model), np.float32), np.zeros((0, spec.d_model))
        self._product: tuple[Any, np.ndarray] | None = None
        self._made: dict[str, Any] = {}
        self._active: dict[tuple[str, int], float] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        """A child process makes the random numbers for itself."""
        return Workload, (self.spec, self.routing, self.seed, self.method, self.given)

    def serves(self, point: Point) -> bool:
        same = (self.spec, self.seed, self.given) == (point.spec, point.seed, point.weights)
        return same and np.array_equal(self.routing, point.routing)

    def inherit(self, earlier: "Workload | None") -> bool:
        """Take over its matrices if they are the same, as they are after a change of top_k or routing."""
        if same := bool(earlier and not self.given and not earlier.given and earlier._recipe == self._recipe):
            self._made = earlier._made if earlier else {}
        return same

    @cached_property
    def _share_norm(self) -> float:
        """The length of a token's routing weights, rounded up, so that few changes of top_k alter the matrices."""
        shares = reference.topk_moe(self.spec, make_logits(self.spec, self.routing, 64, self.seed))[1]
        length = float(np.linalg.norm(shares ** (2 if self.spec.weight_on_input else 1))) / 8 or _USUAL_SHARE
        return _USUAL_SHARE * 4.0 ** math.ceil(math.log(length / _USUAL_SHARE, 4))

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
        return plain, self.seed, self._share_norm if self.chained else 1.0

    @cached_property
    def routers(self) -> list[np.ndarray]:
        """With a warm cache every layer is the first, so that it takes the same experts."""
        count = self.method.layers if self.method.cache == "cold" else 1
        if self.given:  # later layers get the same loads on other experts
            distinct = [np.roll(self.given.router, layer, axis=0) for layer in range(count)]
        else:
            distinct = make_routers(self.spec, self.routing, count, self.seed)
        return distinct * (self.method.layers // count)

    @cached_property
    def weights(self) -> LayerWeights:
        if not self.given and "layer" not in self._made:
            self._made["layer"] = random_weights(*self._recipe, pooled=True)
        return replace(self.given or self._made["layer"], spec=self.spec, router=self.routers[0])

    @property
    def matrices(self) -> Quantized:
        """For mul_mat_id alone."""
        if not self.given and "matrices" not in self._made:
            spec, rng = self.spec, np.random.default_rng(self.seed)
            shape = spec.experts, spec.d_ff, spec.d_model
            self._made["matrices"] = random_quantized(rng, shape, spec.weights, spec.d_model**-0.5)
        return (self.given.gate or self.given.up) if self.given else self._made["matrices"]

    @cached_property
    def selection_bias(self) -> np.ndarray | None:
        """For topk_moe alone."""
        if self.given or not self.spec.selection_bias:
            return self.given.selection_bias if self.given else None
        return np.random.default_rng(self.seed).normal(0, 0.1, self.spec.experts).astype(np.float32)

    def x(self, tokens: int) -> np.ndarray:
        if tokens > len(self._x):
            more = make_inputs(self.spec, self.routing, self.routers[0], tokens, self.seed)[len(self._x) :]
            self._x = np.concatenate([self._x, more])
        return self._x[:tokens]

    def logits(self, tokens: int, layer: int = 0) -> np.ndarray:
        """For an op alone."""
        layer *= self.method.cache == "cold"
        if self.given:
            return np.roll(reference.router_logits(self.given, self.x(tokens)), layer, axis=1).astype(np.float32)
        return make_logits(self.spec, self.routing, tokens, self.seed, layer)

    def check_host_memory(self, point: Point) -> None:
        """The float64 reference and its comparisons take several times what the device does."""
        spec = self.spec
        width = 8 * spec.experts
        if point.op != "topk_moe" or self.given:
            width += 5 * spec.d_model + spec.top_k * (spec.d_model + 4 * spec.d_ff * (point.op == "mul_mat_id"))
        if (needed := 8 * point.tokens * width) > (free := psutil.virtual_memory().available):
            raise Unsupported(f"Checking this takes about {needed:,} bytes of host memory, and {free:,} are free.")

    def inputs(self, point: Point, second: bool = False) -> Inputs:
        rows, count = slice(second, second + point.tokens), point.tokens + 1
        if point.op == "layer":
            return (self.x(count)[rows],)
        if point.op == "topk_moe":
            return (self.logits(count)[rows],)
        ids = np.array([self._ids(count, layer) for layer in range(self.method.layers)])
        return self._product_input(point)[rows], ids[:, rows]

    def _ids(self, tokens: int, layer: int = 0) -> np.ndarray:
        bias = self.given.selection_bias if self.given else None
        return reference.choose(self.spec, reference.ranking_scores(self.spec, self.logits(tokens, layer), bias))

    def _product_input(self, point: Point) -> np.ndarray:
        shape = point.tokens + 1, *[self.spec.top_k] * (not point.shared_input), self.spec.d_model
        return np.random.default_rng([self.seed, 4]).standard_normal(shape, np.float32)

    def active_experts(self, point: Point) -> float:
        """The mean over the layers of a submission, as if each were given the first one's input."""
        if (key := (point.op, point.tokens)) not in self._active:
            x, *tables = self.inputs(point)
            ids = tables[0] if tables else [reference.choose(self.spec, x @ router.T) for router in self.routers]
            self._active[key] = float(np.mean([len(np.unique(each)) for each in ids]))
        return self._active[key]

    def judge(self, point: Point, output: Output, standard: Standard, second: bool = False) -> Verdict:
        rows, count = slice(second, second + point.tokens), point.tokens + 1
        if point.op == "mul_mat_id":
            key = count, point.shared_input
            if not self._product or self._product[0] != key:
                self._product = key, reference.mul_mat_id(self.matrices, self._product_input(point), self._ids(count))
            return judge(output.values, self._product[1][rows], standard.tolerance)
        assert output.ids is not None
        if point.op == "topk_moe":
            logits = self.logits(count)[rows]
            return judge_routing(self.spec, logits, self.selection_bias, output.ids, output.values, standard)
        if count > len(self._expected):  # each token's is computed once
            more = reference.layer(self.weights, self.x(count)[len(self._expected) :])
            self._expected = np.concatenate([self._expected, more])
        verdict = self._judge_layer(self.x(count)[rows], self._expected[rows], output.values, output.ids, standard)
        return (
            verdict
            if verdict.fault or output.finite
            else replace(verdict, fault="the last layer's output is not finite")
        )

    def _judge_layer(
        self, x: np.ndarray, expected: np.ndarray, y: np.ndarray, ids: np.ndarray, standard: Standard
    ) -> Verdict:
        spec, logits, bias = self.spec, reference.router_logits(self.weights, x), self.weights.selection_bias
        fault = choice_fault(spec, logits, bias, ids, standard)
        near_ties = (np.sort(ids) != np.sort(reference.topk_moe(spec, logits, bias)[0])).any(axis=1)
        if near_ties.any() and not fault:
            expected = expected.copy()
            expected[near_ties] = reference.layer(self.weights, x[near_ties], ids[near_ties])
        result = y.astype(np.float64) - x * self.chained  # the residual would hide the error
        verdict = judge(result, expected, standard.tolerance)
        if verdict.fault and self.chained:  # for a tiny output, rounding its sum with x to f32 is already too much
            rounding = np.spacing(np.abs(y)) / 2
            verdict = judge(result + np.clip(expected - result, -rounding, rounding), expected, standard.tolerance)
        return replace(verdict, fault=fault or verdict.fault)
