"""The numbers that every engine is given, and the check on what comes back."""

from dataclasses import replace
from functools import cached_property

import numpy as np

from vklab.moe import reference
from vklab.moe.accuracy import NEAR_TIE, Verdict, judge, routing_fault
from vklab.moe.quantized import Quantized, random_quantized
from vklab.moe.routing import Routing, check_routing, make_inputs, make_routers
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights, random_weights


class Workload:
    """Random weights, a router for each layer of the chain, and inputs. A small batch is the start of a larger one."""

    def __init__(self, spec: MoESpec, routing: Routing, seed: int, layers: int) -> None:
        self.spec, self.routing, self.seed, self.layers = spec, check_routing(spec, routing), seed, layers
        self._x = np.zeros((0, spec.d_model), np.float32)
        self._expected = np.zeros((0, spec.d_model))

    def serves(self, spec: MoESpec, routing: Routing, seed: int) -> bool:
        return (self.spec, self.seed) == (spec, seed) and np.array_equal(self.routing, routing)

    @cached_property
    def routers(self) -> list[np.ndarray]:
        return make_routers(self.spec, self.routing, self.layers, self.seed)

    @cached_property
    def weights(self) -> LayerWeights:
        shares = reference.topk_moe(self.spec, self.logits(64))[1] ** (2 if self.spec.weight_on_input else 1)
        share_norm = float(np.linalg.norm(shares)) / 8 or 1
        return replace(random_weights(self.spec, self.seed, share_norm), router=self.routers[0])

    @cached_property
    def matrices(self) -> Quantized:
        """For mul_mat_id alone."""
        spec = self.spec
        shape = spec.experts, spec.d_ff, spec.d_model
        return random_quantized(np.random.default_rng(self.seed), shape, spec.weights, spec.d_model**-0.5)

    def inputs(self, tokens: int) -> np.ndarray:
        if tokens > len(self._x):
            more = make_inputs(self.spec, self.routing, self.routers[0], tokens, self.seed)[len(self._x) :]
            self._x = np.concatenate([self._x, more])
        return self._x[:tokens]

    def logits(self, tokens: int, layer: int = 0) -> np.ndarray:
        return self.inputs(tokens) @ self.routers[layer].T

    def expected(self, tokens: int) -> np.ndarray:
        """The first layer's output without its residual. Each token's is computed once."""
        if tokens > len(self._expected):
            more = reference.layer(self.weights, self.inputs(tokens)[len(self._expected) :])
            self._expected = np.concatenate([self._expected, more])
        return self._expected[:tokens]

    def judge_layer(self, y: np.ndarray, ids: np.ndarray, tolerance: float, near_tie: float = NEAR_TIE) -> Verdict:
        """`y` has the residual, which is taken out again: it would hide the error."""
        x, bias = self.inputs(len(y)), self.weights.selection_bias
        logits, expected = reference.router_logits(self.weights, x), self.expected(len(y))
        fault = routing_fault(self.spec, logits, bias, ids, near_tie)
        near_ties = (np.sort(ids) != np.sort(reference.topk_moe(self.spec, logits, bias)[0])).any(axis=1)
        if near_ties.any() and not fault:
            expected = expected.copy()
            expected[near_ties] = reference.layer(self.weights, x[near_ties], ids[near_ties])
        verdict = judge(y.astype(np.float64) - x, expected, tolerance)
        return Verdict(verdict.error, tolerance, fault or verdict.fault)
