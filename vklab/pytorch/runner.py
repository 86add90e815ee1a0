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
from vklab.bench.workload import Inputs, Output, varied
from vklab.errors import Unsupported
from vklab.moe.quantized import Quantized, decode_expert
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights
from vklab.parallel import parallel_map


class _Experts(NamedTuple):
    gate_up: torch.Tensor  # [experts, 2·d_ff, d_model], or up alone
    down: torch.Tensor  # [experts, d_model, d_ff]


class _Results(NamedTuple):
    first_y: torch.Tensor
    first_ids: torch.Tensor
    last_y: torch.Tensor


class TorchLayers:
    """Layers on any torch device, one for each router. Nothing in them waits for the host."""

    def __init__(self, weights: LayerWeights, routers: list[np.ndarray], copies: int, device: str) -> None:
        spec = weights.spec
        if spec.d_model % 8 or spec.d_ff % 8:
            raise Unsupported("torch's grouped matmul needs d_model and d_ff to be multiples of 8")
        self._spec = spec

        gate_up = torch.cat([_dequantize(matrices, device) for matrices in (weights.gate, weights.up) if matrices], 1)
        first = _Experts(gate_up, _dequantize(weights.down, device))
        self._copies = [first, *(_Experts(first.gate_up.clone(), first.down.clone()) for _ in range(copies - 1))]

        self._routers = [_upload(router, device) for router in routers]
        self._router_bias = _upload(weights.router_bias, device)
        self._selection_bias = _upload(weights.selection_bias, device)
        biases = [bias for bias in (weights.gate_bias, weights.up_bias) if bias is not None]
        self._gate_up_bias = _upload(np.hstack(biases), device, torch.bfloat16) if biases else None
        self._down_bias = _upload(weights.down_bias, device)
        self._expert_scale = _upload(weights.expert_scale, device)
        self._all_ids = torch.arange(spec.experts, dtype=torch.int32, device=device)

    def __call__(self, x: torch.Tensor, odd_x: torch.Tensor | None = None) -> _Results:
        """x += moe(x) for each layer, with `x` left as it is. Given `odd_x`: moe(x) and moe(odd_x) in turn."""
        chained = odd_x is None
        first_y, first_ids = self._layer(0, x, residual=chained)
        y = first_y
        for index in range(1, len(self._routers)):
            y, _ = self._layer(index, y if chained else (x, odd_x)[index % 2], residual=chained)
        return _Results(first_y, first_ids, y)

    def _layer(self, index: int, x: torch.Tensor, residual: bool) -> tuple[torch.Tensor, torch.Tensor]:
        spec = self._spec
        logits = functional.linear(x, self._routers[index], self._router_bias)
        ids, shares = _route(spec, logits, self._selection_bias)
        slot_outputs = self._run_experts(self._copies[index % len(self._copies)], x, ids, shares)
        y = slot_outputs.view(len(x), spec.top_k, spec.d_model).sum(1, dtype=torch.float32)
        if residual:
            y = x + y
        if self._down_bias is not None:
            y.addmm_(self._down_bias_factors(ids, shares), self._down_bias)
        return y, ids

    def _run_experts(self, experts: _Experts, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """Each slot's weighted output, without down's bias. The products take the slots sorted by expert."""
        spec = self._spec
        sorted_ids, order = ids.flatten().int().sort()
        group_ends = torch.searchsorted(sorted_ids, self._all_ids, right=True, out_int32=True)
        sorted_shares = shares.flatten().index_select(0, order).bfloat16()[:, None]
        inputs = x.bfloat16().index_select(0, order // spec.top_k)
        if spec.weight_on_input:
            inputs *= sorted_shares

        gate_up = torch._grouped_mm(inputs, experts.gate_up.mT, offs=group_ends)
        if self._gate_up_bias is not None:
            gate_up += self._gate_up_bias.index_select(0, sorted_ids)
        hidden = _glu(spec, *gate_up.chunk(2, dim=1)) if spec.has_gate else gate_up.relu().square()
        if self._expert_scale is not None:
            hidden *= self._expert_scale.index_select(0, sorted_ids).bfloat16()[:, None]
        if not spec.weight_on_input:
            hidden *= sorted_shares  # before down, where rows are usually shortest
        outputs = torch._grouped_mm(hidden, experts.down.mT, offs=group_ends)

        places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
        return outputs.index_select(0, places)

    def _down_bias_factors(self, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
        """[tokens, experts]: how much of each expert's bias a token gets."""
        factors = torch.ones_like(shares) if self._spec.weight_on_input else shares
        if self._expert_scale is not None:
            factors = factors * self._expert_scale[ids]
        return shares.new_zeros(len(ids), self._spec.experts).scatter_(1, ids, factors)


def _upload(array: np.ndarray | None, device: str, dtype: torch.dtype = torch.float32) -> torch.Tensor | None:
    if array is None:
        return None
    return torch.tensor(array, dtype=dtype).to(device)


def _dequantize(matrices: Quantized, device: str) -> torch.Tensor:
    def decode(expert: int) -> torch.Tensor:
        return torch.tensor(decode_expert(matrices, expert)).bfloat16()

    return torch.stack([matrix.to(device) for matrix in parallel_map(decode, range(matrices.shape[0]))])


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
    if spec.scale != 1:
        shares = shares * spec.scale
    return ids, shares


def _glu(spec: MoESpec, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    if spec.activation == "geglu":
        return functional.gelu(gate, approximate="tanh") * up
    if spec.activation != "swiglu":
        gate = gate.clamp(max=spec.glu_limit)
        up = up.clamp(-spec.glu_limit, spec.glu_limit)
    if spec.activation == "swiglu_oai":
        return gate * (spec.glu_alpha * gate).sigmoid() * (up + 1)
    return functional.silu(gate) * up


class TorchRunner(PeerRunner):
    def __init__(self, device_name: str, copies: Callable[[int], int]) -> None:
        super().__init__(copies)
        self._model: TorchLayers | None = None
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
        self._model = None  # frees the old weights before the new ones arrive
        try:
            self._model = TorchLayers(weights, routers, copies, "cuda")
        except torch.cuda.OutOfMemoryError as error:
            raise Unsupported(f"These weights do not fit on the device as bf16: {error}") from None

    def prepare_layer(self, x: np.ndarray, chained: bool = True) -> str:
        assert self._model
        self.submit = None
        # The graph reads these, but does not keep them alive.
        self._x = torch.tensor(x, device="cuda")
        self._odd_x = None if chained else torch.tensor(varied(x), device="cuda")
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        try:
            with torch.cuda.stream(stream):
                self._model(
                    self._x, self._odd_x
                )  # libraries set themselves up on first use, which a graph cannot record
            torch.cuda.synchronize()
            with torch.cuda.graph(graph, stream=stream):
                self._results = self._model(self._x, self._odd_x)
        except RuntimeError as error:  # on some GPUs the grouped matmul is a loop on the host
            raise Unsupported(f"torch cannot run this layer under a CUDA graph on this device: {error}") from error

        def submit() -> None:
            graph.replay()
            torch.cuda.synchronize()

        self.submit = submit
        return "grouped bf16 matmuls under a CUDA graph"

    def feed(self, inputs: Inputs) -> None:
        self._x.copy_(torch.tensor(inputs[0]))
        if self._odd_x is not None:
            self._odd_x.copy_(torch.tensor(varied(inputs[0])))
        torch.cuda.synchronize()  # so that the copy is no part of the next run's time

    def read(self) -> Output:
        y, ids, last = self._results
        return Output(y.cpu().numpy(), ids.int().cpu().numpy(), bool(last.isfinite().all()))
