"""Recognizing a MoE block in llama.cpp's graph.

A loose reading of the nodes gives a guess at the spec. moe_graph.py then builds that spec's graph on the same tensors,
and the block counts only if the two agree in every op, parameter, shape and stride. So a wrong guess is harmless.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vklab.llamacpp.graph import Tensor
from vklab.llamacpp.moe_graph import Projection, RouterTensors, add_layer, max_tensors
from vklab.llamacpp.wrap.tensors import OUTPUT_FLAG, Node, RunningGgml
from vklab.moe.formats import FORMATS
from vklab.moe.spec import MoESpec

Readers = dict[Tensor, list[Node]]  # for each tensor, the nodes that have it as a source

_GATINGS = {"SOFT_MAX": "softmax", "SIGMOID": "sigmoid", "SOFTPLUS": "sqrt_softplus"}
_ACTIVATIONS = {"SWIGLU": "swiglu", "SWIGLU_OAI": "swiglu_oai", "SWIGLU_CLAMP": "swiglu_clamped", "GEGLU": "geglu"}
_LARGEST_EPSILON = 1.001e-6  # what a model may add to the sum of its routing weights, against a division by zero
_OTHER_OPS = "its ops are not those that vklab computes"


class NotOurs(Exception):
    """Why a block stays with llama.cpp. The text follows "because"."""


@dataclass(frozen=True)
class BlockWeights:
    """What a block computes, and from which of the model's tensors. `gate_up` is as in `moe_graph.add_layer`."""

    spec: MoESpec
    router: RouterTensors
    gate_up: tuple[Projection, ...]
    down: Projection
    has_router_input: bool  # the router reads another tensor than the experts, as in Gemma 4

    @property
    def matrices(self) -> list[Tensor]:
        return [projection.matrices for projection in (*self.gate_up, self.down)]


@dataclass(frozen=True)
class Block:
    """A block in one graph. `inner` has all its nodes but the output."""

    weights: BlockWeights
    input_reader: Tensor  # the node whose first source is the experts' input
    logits: Tensor  # the node whose second source is the router's input
    output: Tensor
    inner: frozenset[Tensor]


def recognize(ggml: RunningGgml, products: Sequence[Node], readers: Readers) -> Block:
    """The block around `products`, the MUL_MAT_ID nodes that share their ids. Raises `NotOurs`."""
    if any(_is_lora(product.source(0)) for product in products):
        raise NotOurs("it has a LoRA")
    guess = _Guess(ggml, products, readers)
    weights = guess.weights()
    x = guess.input_reader.source(0)
    router_input = guess.logits.source(1)
    _check_shapes(ggml, weights, x, router_input)

    spec = weights.spec
    matcher = _NodeMatcher(ggml)
    with ggml.sketch(max_tensors(spec)) as sketch:
        gate_up = list(weights.gate_up)
        expected, _ = add_layer(
            sketch, spec, weights.router, gate_up, weights.down, x.address, False, router_input.address
        )
        matcher.require_equal(guess.output, Node.from_address(expected))

    inner = frozenset(matcher.nodes - {guess.output.address})
    for address in (*inner, *weights.matrices):
        is_read_outside = any(reader.address not in matcher.nodes for reader in readers[address])
        if is_read_outside or Node.from_address(address).flags & OUTPUT_FLAG:
            raise NotOurs("something else reads one of its intermediate results")
    return Block(weights, guess.input_reader.address, guess.logits.address, guess.output.address, inner)


def _is_lora(node: Node) -> bool:
    """This only names the reason. A LoRA under any other name would fail the comparison."""
    return b".lora_" in node.name


def _address(node: Node | None) -> Tensor | None:
    return node.address if node else None


class _Guess:
    """The parts of a block, found by following first sources back from its last product."""

    def __init__(self, ggml: RunningGgml, products: Sequence[Node], readers: Readers) -> None:
        self._ggml = ggml
        self._readers = readers
        self._down = products[-1]
        self._ids = self._down.source(2)
        if not self._ids.sources[0] or ggml.op_of(self._ids.source(0)) != "ARGSORT":
            raise NotOurs("its experts are not chosen by a router's top-k, as with hash routing")
        self._ranking = self._chain(self._ids, "MUL_MAT")
        self.logits = self._ranking[-1]

        self._after_down = self._chain_to_slots()
        self.output = self._sum_of_slots(self._after_down[-1])
        inputs = products[0].source(1)
        self._weight_on_input = ggml.op_of(inputs) == "MUL"
        self.input_reader = self._chain(inputs, "RESHAPE")[-1]
        weighted = inputs if self._weight_on_input else self._after_down[-1]
        if ggml.op_of(weighted) != "MUL":
            raise NotOurs(_OTHER_OPS)
        self._weighing = self._chain(weighted.source(1), "MUL_MAT")

    def weights(self) -> BlockWeights:
        activation, gate_up = self._activation()
        down = self._down_projection()
        router = self._router()
        d_ff, d_model, experts, _ = self._down.source(0).sizes
        formats = [Node.from_address(each.matrices).format for each in (gate_up[0], gate_up[-1], down)]
        for format in formats:
            if format not in FORMATS:
                raise NotOurs(f"vklab's kernels do not read {format}")
        try:
            spec = MoESpec(
                experts,
                self._ids.sizes[0],
                d_model,
                d_ff,
                "f32",
                router_bias=bool(router.bias),
                selection_bias=bool(router.selection_bias),
                expert_bias=bool(down.bias),
                expert_scale=bool(down.scale),
                weight_on_input=self._weight_on_input,
                **activation,
                **self._gating(),
                **self._groups(),
            ).with_formats(*formats)
        except ValueError as error:
            raise NotOurs(str(error)) from None
        has_router_input = self.logits.sources[1] != self.input_reader.sources[0]
        return BlockWeights(spec, router, gate_up, down, has_router_input)

    def _chain(self, node: Node, last_op: str) -> list[Node]:
        """The node, its first source, and so on to the first with this op."""
        chain = [node]
        while self._ggml.op_of(chain[-1]) != last_op:
            if not chain[-1].sources[0]:
                raise NotOurs(_OTHER_OPS)
            chain.append(chain[-1].source(0))
        return chain

    def _with_op(self, nodes: Sequence[Node], op: str) -> list[Node]:
        return [node for node in nodes if self._ggml.op_of(node) == op]

    def _first_reader(self, node: Node, *ops: str) -> Node:
        for reader in self._readers.get(node.address, []):
            if self._ggml.op_of(reader) in ops:
                return reader
        raise NotOurs(_OTHER_OPS)

    def _chain_to_slots(self) -> list[Node]:
        """From the down product to the node whose slots are added up."""
        chain = [self._down]
        while not self._with_op(self._readers.get(chain[-1].address, []), "VIEW"):
            chain.append(self._first_reader(chain[-1], "ADD_ID", "MUL"))
        return chain

    def _sum_of_slots(self, outputs: Node) -> Node:
        slots = self._with_op(self._readers[outputs.address], "VIEW")[: self._ids.sizes[0]]
        return self._first_reader(slots[-1], "ADD", "CONT")

    def _activation(self) -> tuple[dict[str, Any], tuple[Projection, ...]]:
        """Its fields of the spec, and the projections that feed it."""
        node = self._down.source(1)
        if _is_rescaled(self._ggml, node):
            node = node.source(0)
        op = self._ggml.op_of(node)
        if op == "SQR":
            return {"activation": "relu2"}, (self._projection(node),)
        if op not in _ACTIVATIONS or not node.sources[1]:
            raise NotOurs("it has an activation that vklab lacks")
        fields: dict[str, Any] = {"activation": _ACTIVATIONS[op]}
        if op == "SWIGLU_OAI":
            fields |= {"glu_alpha": node.float_param(2), "glu_limit": node.float_param(3)}
        elif op == "SWIGLU_CLAMP":
            fields["glu_limit"] = node.float_param(3)
        elif self._ggml.op_of(node.source(0)) == "CLAMP":  # how older builds write the same
            fields |= {"activation": "swiglu_clamped", "glu_limit": node.source(0).float_param(1)}
        gate = self._projection(node.source(0))
        up = self._projection(node.source(1))
        return fields, (gate,) if gate == up else (gate, up)

    def _projection(self, result: Node) -> Projection:
        chain = self._chain(result, "MUL_MAT_ID")
        return Projection(chain[-1].sources[0], self._second_source(chain, "ADD_ID"), None)

    def _down_projection(self) -> Projection:
        scale = None
        for product in self._with_op(self._after_down, "MUL"):
            factor = product.source(1)
            if self._ggml.op_of(factor) == "GET_ROWS" and self._ggml.op_of(factor.source(0)) == "REPEAT":
                scale = self._chain(factor, "NONE")[-1]
        return Projection(self._down.sources[0], self._second_source(self._after_down, "ADD_ID"), _address(scale))

    def _second_source(self, chain: Sequence[Node], op: str) -> Tensor | None:
        found = self._with_op(chain, op)
        return found[0].sources[1] if found else None

    def _router(self) -> RouterTensors:
        for addition in self._with_op(self._weighing, "ADD"):
            if _is_lora(self._chain(addition.source(1), "NONE")[-1]):
                raise NotOurs("it has a LoRA")
        shared = {node.address for node in self._weighing}
        for_ranking_only = [node for node in self._ranking if node.address not in shared]
        bias = self._second_source(self._weighing, "ADD")
        return RouterTensors(self.logits.sources[0], bias, self._second_source(for_ranking_only, "ADD"))

    def _gating(self) -> dict[str, Any]:
        ops = [self._ggml.op_of(node) for node in self._weighing]
        if "GET_ROWS" not in ops:
            raise NotOurs(_OTHER_OPS)
        before_choice = ops[ops.index("GET_ROWS") :]
        gatings = [gating for op, gating in _GATINGS.items() if op in before_choice]
        fields: dict[str, Any] = {"gating": "topk_softmax"}
        if gatings:
            fields = {"gating": gatings[0], "renormalize": "DIV" in ops}
        if ops[0] == "SCALE":
            fields["scale"] = self._weighing[0].float_param(0)
        return fields

    def _groups(self) -> dict[str, Any]:
        masks = self._with_op(self._ranking, "SET_ROWS")
        if not masks:
            return {}
        kept_groups = masks[0].source(1)
        best_of_each_group = self._chain(kept_groups, "GET_ROWS")[-1]
        return {
            "groups": masks[0].sizes[1],
            "groups_kept": kept_groups.sizes[0],
            "group_top_k": best_of_each_group.sizes[1],
        }


def _check_shapes(ggml: RunningGgml, weights: BlockWeights, x: Node, router_input: Node) -> None:
    """ggml aborts on operands that do not fit, so they are checked before the expected graph is built."""
    spec = weights.spec
    is_merged = spec.has_gate and len(weights.gate_up) == 1
    rows = 2 * spec.d_ff if is_merged else spec.d_ff
    matrices = {weights.router.matrix: [spec.d_model, spec.experts]}
    vectors = {
        each: [spec.experts] for each in (weights.router.bias, weights.router.selection_bias, weights.down.scale)
    }
    matrices[weights.down.matrices] = [spec.d_ff, spec.d_model, spec.experts]
    vectors[weights.down.bias] = [spec.d_model, spec.experts]
    for projection in weights.gate_up:
        if bool(projection.bias) != spec.expert_bias:
            raise NotOurs("only some of its matrices have a bias")
        matrices[projection.matrices] = [spec.d_model, rows, spec.experts]
        vectors[projection.bias] = [rows, spec.experts]

    for address, sizes in [*matrices.items(), *vectors.items()]:
        if address is None:
            continue
        node = Node.from_address(address)
        is_plain = ggml.is_weight(node) and not node.view_source and node.format in FORMATS
        if not is_plain or node.sizes[:] != [*sizes, 1, 1, 1][:4] or (address in vectors and node.format != "f32"):
            raise NotOurs(_OTHER_OPS)

    for node in (x, router_input):
        is_dense = node.strides[:2] == [4, 4 * spec.d_model] and not node.view_offset
        if node.format != "f32" or node.sizes[:] != [spec.d_model, x.sizes[1], 1, 1] or not is_dense:
            raise NotOurs("its input is not a plain matrix of f32")


def _is_rescaled(ggml: RunningGgml, hidden: Node) -> bool:
    """Whether each slot is divided by a positive number, as some models do to keep the down product within f16."""
    if ggml.op_of(hidden) != "DIV":
        return False
    divisor = hidden.source(1)
    return ggml.op_of(divisor) == "EXP" and divisor.sizes[0] == 1


@dataclass
class _NodeMatcher:
    """Walks llama.cpp's nodes and the expected ones side by side. `nodes` collects those of llama.cpp."""

    ggml: RunningGgml
    nodes: set[Tensor] = field(default_factory=set)
    _equal: set[tuple[Tensor, Tensor]] = field(default_factory=set)

    def require_equal(self, actual: Node, expected: Node) -> None:
        pending = [(actual.address, expected.address)]
        while pending:
            pair = pending.pop()
            if pair[0] == pair[1] or pair in self._equal:
                continue
            if not all(pair):
                raise NotOurs(_OTHER_OPS)
            self._equal.add(pair)
            pending += self._compare(Node.from_address(pair[0]), Node.from_address(pair[1]))

    def _compare(self, actual: Node, expected: Node) -> list[tuple[Tensor, Tensor]]:
        """Returns the pairs of sources that must be equal too."""
        op = self.ggml.op_of(expected)
        self.nodes.add(actual.address)
        sources = actual.sources[:]
        if op == "MUL_MAT_ID" and self._undoes_rescaling(actual):
            actual, sources = self._without_rescaling(actual)
        has_same_layout = (
            actual.type == expected.type
            and actual.sizes[:] == expected.sizes[:]
            and actual.strides[:] == expected.strides[:]
        )
        if not (has_same_layout and self._has_same_op(actual, expected, op)):
            raise NotOurs(_OTHER_OPS)
        return list(zip(sources, expected.sources, strict=True))

    def _has_same_op(self, actual: Node, expected: Node, op: str) -> bool:
        if op == "CLAMP" and self.ggml.op_of(expected.source(0)) == "SUM_ROWS" and self.ggml.op_of(actual) == "SCALE":
            return actual.float_param(0) == 1 and 0 <= actual.float_param(1) <= _LARGEST_EPSILON
        if actual.op != expected.op or actual.view_offset != expected.view_offset:
            return False
        if op in ("MUL_MAT", "MUL_MAT_ID"):  # the first parameter may ask for sums of 32 bits, which ours have
            return actual.op_params[1:] == expected.op_params[1:]
        return actual.op_params[:] == expected.op_params[:]

    def _undoes_rescaling(self, node: Node) -> bool:
        """Whether it is down(hidden / c) · c, which equals down(hidden). Our kernels keep their own range."""
        if self.ggml.op_of(node) != "MUL" or self.ggml.op_of(node.source(0)) != "MUL_MAT_ID":
            return False
        hidden = node.source(0).source(1)
        return _is_rescaled(self.ggml, hidden) and hidden.sources[1] == node.sources[1]

    def _without_rescaling(self, node: Node) -> tuple[Node, list[Tensor]]:
        """The product, and its sources with the plain hidden activations. The nodes that compute c join the block."""
        product = node.source(0)
        quotient = product.source(1)
        self.nodes |= {product.address, quotient.address}
        step = node.source(1)
        while step.address != quotient.sources[0]:
            if not step.sources[0] or step.sources[1]:
                raise NotOurs(_OTHER_OPS)
            self.nodes.add(step.address)
            step = step.source(0)
        sources = product.sources[:]
        sources[1] = quotient.sources[0]
        return product, sources
