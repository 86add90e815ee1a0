"""The MoE blocks of a whole graph, and their replacement by marked nodes.

llama.cpp builds a new graph for nearly every batch. So a graph is read with numpy, and its blocks are recognized only
when its wiring is new.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from vklab.llamacpp.graph import Tensor
from vklab.llamacpp.wrap.blocks import Block, BlockWeights, NotOurs, Readers, recognize
from vklab.llamacpp.wrap.tensors import GraphStruct, Node, NodeTable, RunningGgml

# As in layer.c.
_MARK = 0x4A6B1AB5
_INDEX_MARK = 0x4B5A0000

_KEPT_WIRINGS = 16


@dataclass(frozen=True, eq=False)
class PlacedBlock:
    """A `Block`, with its nodes as positions in the graph, which hold for every graph of the same wiring."""

    weights: BlockWeights
    input_reader: int
    logits: int
    output: int
    inner: np.ndarray


@dataclass(frozen=True, eq=False)
class GraphSurvey:
    """What a graph of some wiring holds.

    Attributes:
        refusals: A reason for each block that was not recognized.
        weights_read: The model's tensors that the graph reads.
        positions: Those of all the nodes of `blocks`.
        details: What `_details` gave for these nodes.
    """

    blocks: list[PlacedBlock]
    refusals: list[str]
    weights_read: frozenset[Tensor]
    positions: np.ndarray
    details: bytes


class GraphSurveyor:
    def __init__(self, ggml: RunningGgml) -> None:
        self._ggml = ggml
        self._surveys: dict[bytes, GraphSurvey] = {}

    def forget(self) -> None:
        """For when a model is loaded or freed, since its tensors' addresses are part of the wiring."""
        self._surveys.clear()

    def survey(self, addresses: np.ndarray) -> GraphSurvey:
        wiring = _wiring(addresses)
        known = self._surveys.get(wiring)
        if known and known.details == _details(addresses[known.positions]):
            return known
        if len(self._surveys) >= _KEPT_WIRINGS:
            del self._surveys[next(iter(self._surveys))]
        self._surveys[wiring] = self._survey_anew(addresses)
        return self._surveys[wiring]

    def _survey_anew(self, addresses: np.ndarray) -> GraphSurvey:
        position_of = {address: position for position, address in enumerate(addresses.tolist())}
        readers: Readers = defaultdict(list)
        products_by_ids = defaultdict(list)
        for address in position_of:
            node = Node.from_address(address)
            for source in filter(None, node.sources[:]):
                readers[source].append(node)
            if self._ggml.op_of(node) == "MUL_MAT_ID":
                products_by_ids[node.sources[2]].append(node)

        blocks = []
        refusals = []
        for products in products_by_ids.values():
            try:
                block = recognize(self._ggml, products, readers)
            except NotOurs as reason:
                refusals.append(str(reason))
                continue
            blocks.append(_placed(block, position_of))

        positions = np.array([position for block in blocks for position in (*block.inner, block.output)], int)
        weights_read = frozenset(readers.keys() - position_of.keys())
        return GraphSurvey(blocks, refusals, weights_read, positions, _details(addresses[positions]))


def _placed(block: Block, position_of: dict[Tensor, int]) -> PlacedBlock:
    return PlacedBlock(
        block.weights,
        input_reader=position_of[block.input_reader],
        logits=position_of[block.logits],
        output=position_of[block.output],
        inner=np.array([position_of[address] for address in block.inner]),
    )


def _wiring(addresses: np.ndarray) -> bytes:
    """Each node's op, flags and sources. The graph's own tensors count from its first node, wherever that lies."""
    nodes = NodeTable(addresses)
    all_sources = nodes["sources"].view(np.int64).reshape(-1)
    places = np.flatnonzero(all_sources != 0)
    sources = all_sources[places]
    is_allocated = NodeTable(sources)["data"] != 0  # such as weights, which stay where they are
    first = addresses[0]
    sources = np.where(is_allocated, sources, sources - first)
    parts = [addresses - first, nodes["op"], nodes["flags"], places, sources]
    return b"".join(part.tobytes() for part in parts)


def _details(addresses: np.ndarray) -> bytes:
    """What else must stay the same in a block's nodes. Their other sizes count the tokens."""
    nodes = NodeTable(addresses)
    parts = [nodes["type"], nodes["op_params"], nodes["view_offset"], nodes["sizes"][:, 0]]
    return b"".join(part.tobytes() for part in parts)


def tokens_of(addresses: np.ndarray, blocks: Sequence[PlacedBlock]) -> list[int]:
    """The last block of a prompt gets only the tokens whose logits are wanted, which may be none."""
    if not blocks:
        return []
    return NodeTable(addresses[[block.output for block in blocks]])["sizes"][:, 1].tolist()


def replace_blocks(ggml: RunningGgml, graph: GraphStruct, blocks: Sequence[PlacedBlock]) -> list[Tensor]:
    """Make each block's output a marked node, and drop its other nodes from the graph. Returns the marked nodes.

    The node is a swiglu_oai: it has two sources of its own shape, passes two numbers on to its shader, and is never
    computed in place.
    """
    addresses = graph.node_addresses()
    marked = addresses[[block.output for block in blocks]]
    outputs = NodeTable(marked)
    sources = np.zeros_like(outputs["sources"])
    sources[:, 0] = NodeTable(addresses[[block.input_reader for block in blocks]])["sources"][:, 0]
    sources[:, 1] = NodeTable(addresses[[block.logits for block in blocks]])["sources"][:, 1]
    params = np.zeros_like(outputs["op_params"])
    params[:, 0] = ggml.glu_kind
    params[:, 2] = _MARK
    params[:, 3] = _INDEX_MARK + np.arange(len(blocks))
    outputs["op"] = ggml.glu_op
    outputs["sources"] = sources
    outputs["op_params"] = params

    kept = np.delete(addresses, np.concatenate([block.inner for block in blocks]))
    addresses[: kept.size] = kept
    graph.node_count = kept.size
    return marked.tolist()
