"""A plain PyTorch layer as a peer: grouped bf16 matmuls under a CUDA graph. This runs in the child process.

Weights of any format are dequantized to bf16. The router and the residual stay in float32.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from vklab.bench.peer import PeerRunner
from vklab.bench.workload import Inputs, Output
from vklab.errors import Unsupported
from vklab.moe.quantized import Quantized, decode_expert
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights
from vklab.parallel import parallel_map


class _Experts(NamedTuple):
    gate_up: torch.Tensor  # [experts, 2·d_ff, d_model], or up alone
    down: torch.Tensor  # [experts, d_model, d_ff]


class Chain:
    """Dependent layers x += moe(x), on any torch device. Nothing in them waits for the host."""

    def __init__(self, weights: LayerWeights, routers: list[np.ndarray], copies: int, device: str) -> None:
        def upload(array: np.ndarray | None, dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
            return None if array is None else torch.tensor(array, dtype=dtype).to(device)

        def dequantize(matrices: Quantized) -> torch.Tensor:
            def decode(expert: int) -> torch.Tensor:
                return torch.tensor(decode_expert(matrices, expert)).bfloat16()

            return torch.stack([matrix.to(device) for matrix in parallel_map(decode, range(matrices.shape[0]))])

        self._spec = spec = weights.spec
        if spec.d_model % 8 or spec.d_ff % 8:
            raise Unsupported("torch's grouped matmul needs d_model and d_ff to be multiples of 8")
        gate_up = torch.cat([dequantize(matrices) for matrices in (weights.gate, weights.up) if matrices], 1)
        first = _Experts(gate_up, dequantize(weights.down))
        self._copies = [first, *(_Experts(first.gate_up.clone(), first.down.clone()) for _ in range(copies - 1))]
        self._routers = [upload(router) for router in routers]
        self._router_bias, self._selection_bias = upload(weights.router_bias), upload(weights.selection_bias)
        biases = [bias for bias in (weights.gate_bias, weights.up_bias) if bias is not None]
        self._gate_up_bias = upload(np.hstack(biases) if biases else None, torch.bfloat16)
        self._down_bias, self._scale = upload(weights.down_bias), upload(weights.expert_scale)
        self._all_ids = torch.arange(spec.experts, dtype=torch.int32, device=device)

    def __call__(self, x: torch.Tensor, chained: bool = True) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """The first layer's output and ids, and the last layer's output. `x` is left as it is."""
        first = y, _ = self._layer(0, x, chained)
        for index in range(1, len(self._routers)):
            y, _ = self._layer(index, y if chained else x, chained)
        return *first, y

    def _layer(self, index: int, x: torch.Tensor, residual: bool) -> tuple[torch.Tensor, torch.Tensor]:
        spec, experts = self._spec, self._copies[index % len(self._copies)]
        ids, shares = _route(spec, functional.linear(x, self._routers[index], self._router_bias), self._selection_bias)

        # One row for each (token, slot), sorted by expert.
        row_ids, order = ids.flatten().int().sort()
        ends = torch.searchsorted(row_ids, self._all_ids, right=True, out_int32=True)
        row_shares = shares.flatten().index_select(0, order).bfloat16()[:, None]
        rows = x.bfloat16().index_select(0, order // spec.top_k)
        if spec.weight_on_input:
            rows *= row_shares
        gate_up = torch._grouped_mm(rows, experts.gate_up.mT, offs=ends)
        if self._gate_up_bias is not None:
            gate_up += self._gate_up_bias.index_select(0, row_ids)
        hidden = _glu(spec, *gate_up.chunk(2, dim=1)) if spec.has_gate else gate_up.relu().square()
        if self._scale is not None:
            hidden *= self._scale.index_select(0, row_ids).bfloat16()[:, None]
        if not spec.weight_on_input:
            hidden *= row_shares  # before down, where rows are usually shortest
        rows = torch._grouped_mm(hidden, experts.down.mT, offs=ends)

        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        y = rows.index_select(0, places).view(len(x), spec.top_k, spec.d_model).sum(1, dtype=torch.float32)
        y = x + y if residual else y
        if self._down_bias is not None:
            bias_shares = torch.ones_like(shares) if spec.weight_on_input else shares
            bias_shares = bias_shares if self._scale is None else bias_shares * self._scale[ids]
            y.addmm_(x.new_zeros(len(x), spec.experts).scatter_(1, ids, bias_shares), self._down_bias)
        return y, ids


def _route(spec: MoESpec, logits: torch.Tensor, bias: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
    """The ids and their weights, both [tokens, top_k]."""
    scores = logits
    if spec.gating == "softmax":
        scores = logits.softmax(1)
    elif spec.gating == "sigmoid":
        scores = logits.sigmoid()
    elif spec.gating == "sqrt_softplus":
        scores = functional.softplus(logits).sqrt()

    ranking = scores if bias is None else scores + bias
    if spec.groups > 1:
        grouped = ranking.view(len(ranking), spec.groups, -1)
        sums = grouped.topk(spec.group_top_k).values.sum(2)
        dropped = sums.topk(spec.groups - spec.groups_kept, largest=False).indices
        ranking = grouped.scatter(1, dropped[:, :, None].expand(-1, -1, grouped.shape[2]), -math.inf).flatten(1)
    shares, ids = ranking.topk(spec.top_k, sorted=False)
    if bias is not None:
        shares = scores.gather(1, ids)

    if spec.gating == "topk_softmax":
        shares = shares.softmax(1)
    elif spec.renormalize:
        shares = shares / shares.sum(1, keepdim=True)
    return ids, shares if spec.scale == 1 else shares * spec.scale


def _glu(spec: MoESpec, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if spec.activation == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    if spec.activation != "swiglu":
        gate, up = gate.clamp(max=spec.glu_limit), up.clamp(-spec.glu_limit, spec.glu_limit)
    if spec.activation == "swiglu_oai":
        return gate * (spec.glu_alpha * gate).sigmoid() * (up + 1)
    return functional.silu(gate) * up


class TorchRunner(PeerRunner):
    def __init__(self, device_name: str, copies: Callable[[int], int]) -> None:
        super().__init__(copies)
        if not torch.cuda.is_available():
            raise Unsupported(f"The torch peer needs CUDA, and torch {torch.__version__} finds no CUDA device")
        if not hasattr(torch, "_grouped_mm"):
            raise Unsupported(f"torch {torch.__version__} has no grouped matmul: `pip install --upgrade torch`")
        names = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        if device_name not in names:
            raise Unsupported(f"torch has no CUDA device named {device_name!r}; it found {', '.join(map(repr, names))}")
        torch.cuda.set_device(names.index(device_name))

    def describe(self) -> str:
        return f"torch {torch.__version__} (CUDA {torch.version.cuda}) on {torch.cuda.get_device_name()}"

    def layer_bytes(self, spec: MoESpec) -> int:
        return super().layer_bytes(replace(spec, weights="bf16", up_weights=None, down_weights=None))

    def load_layer(self, weights: LayerWeights, routers: list[np.ndarray], copies: int) -> None:
        self.submit = None
        vars(self).pop("_chain", None)  # frees the old weights before the new ones arrive
        try:
            self._chain = Chain(weights, routers, copies, "cuda")
        except torch.cuda.OutOfMemoryError as error:
            raise Unsupported(f"These weights do not fit on the device as bf16: {error}") from None

    def prepare_layer(self, x: np.ndarray, chained: bool = True) -> str:
        self.submit = None
        self._x = torch.tensor(x, device="cuda")  # the graph reads it, but does not keep it alive
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                self._chain(self._x, chained)  # libraries set themselves up on first use, which a graph cannot record
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                self._results = self._chain(self._x, chained)
        except RuntimeError as error:  # on some GPUs the grouped matmul is a loop on the host
            raise Unsupported(f"torch cannot run this layer under a CUDA graph on this device: {error}") from error

        def submit() -> None:
            graph.replay()
            torch.cuda.synchronize()

        self.submit = submit
        return "grouped bf16 matmuls under a CUDA graph"

    def feed(self, inputs: Inputs) -> None:
        self._x.copy_(torch.tensor(inputs[0]))

    def read(self) -> Output:
        y, ids, last = self._results
        return Output(y.cpu().numpy(), ids.int().cpu().numpy(), bool(last.isfinite().all()))
