"""What happens in a wrapped program: which blocks are taken, and what must be ready before a graph runs."""

import ctypes
import sys
from collections import Counter
from collections.abc import Sequence
from ctypes import c_uint64
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from vklab.bench.limits import wake
from vklab.errors import Unsupported
from vklab.gpu.buffer import address_of
from vklab.gpu.device import Device
from vklab.gpu.program import Program
from vklab.kernels.plan import Policy
from vklab.llamacpp.graph import Tensor
from vklab.llamacpp.wrap.blocks import BlockWeights, NotOurs
from vklab.llamacpp.wrap.experts import ExpertStore, ExpertTensor, NewBuffer
from vklab.llamacpp.wrap.graphs import GraphSurvey, GraphSurveyor, PlacedBlock, replace_blocks, tokens_of
from vklab.llamacpp.wrap.kernels import ENDS, DeviceBlock, Kind, SharedScratch
from vklab.llamacpp.wrap.launch import summary_line
from vklab.llamacpp.wrap.replay import DescriptorSets, Range, Template
from vklab.llamacpp.wrap.tensors import GraphStruct, RunningGgml

_KEPT_TEMPLATES = 128  # a scheduler that has commands for more starts afresh, which bounds its memory
_KEPT_CHOICES = 8
_SPARE_BYTES = 64 << 10


class BlockStruct(ctypes.Structure):
    """`Block` in hooks.h."""

    _fields_ = (("buffers", c_uint64 * 9), ("commands", c_uint64), ("command_count", c_uint64))


class RunStruct(ctypes.Structure):
    """`Run` in hooks.h."""

    _fields_ = (("blocks", ctypes.POINTER(BlockStruct)), ("block_count", c_uint64), ("blocks_with_tokens", c_uint64))


class _Candidate(NamedTuple):
    """A block that is recognized, and whose experts the kernels may have."""

    placed: PlacedBlock
    block: DeviceBlock
    kind: Kind


@dataclass
class _Choice:
    """Which blocks of a survey are taken. It holds until a kind fails or experts change their layout."""

    taken: list[_Candidate]
    refusals: list[str]
    for_ggml: list[ExpertTensor]  # the tensors that llama.cpp's own nodes read

    @property
    def for_kernels(self) -> list[ExpertTensor]:
        return [tensor for candidate in self.taken for tensor in candidate.block.tensors]


class _RewrittenGraph:
    """A rewritten graph. `templates` has one for each block that is taken, or None where it has no tokens."""

    def __init__(self, choice: _Choice, templates: list[Template | None]) -> None:
        self.choice = choice
        self.templates = templates
        self.arranged_at = -1  # the store's count of changes when its experts were last put in order
        self.blocks = (BlockStruct * len(templates))()
        self.run = RunStruct(self.blocks, len(templates), len(list(filter(None, templates))))


@dataclass
class _Scheduler:
    """The state of one of llama.cpp's contexts. `commands` and `sets` may be in use on the device."""

    is_watched: bool = False
    graph: _RewrittenGraph | None = None
    commands: dict[Template, dict[tuple[Any, ...], Any]] = field(default_factory=dict)  # then by block and buffers
    sets: DescriptorSets | None = None
    buffer_addresses: dict[int, int] = field(default_factory=dict)  # of ggml's VkBuffers, by handle
    destroyed_buffers: int = 0


class Session:
    """hooks.c and layer.c say when each public method is called."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._ggml = RunningGgml()
        self._surveyor = GraphSurveyor(self._ggml)
        self._store = ExpertStore(self._ggml, policy.variant.layout if policy.variant else "planes")
        self._schedulers: dict[int, _Scheduler] = {}
        self._blocks: dict[BlockWeights, DeviceBlock] = {}
        self._kinds: dict[tuple[Any, ...], Kind] = {}
        self._choices: dict[GraphSurvey, _Choice] = {}
        self._scratch: SharedScratch | None = None
        self._said: set[str] = set()

    @property
    def _device(self) -> Device:
        assert self._store.device
        return self._store.device

    def before_allocation(self, context: int, buffer_type: int) -> None:
        self._store.make_room(context, buffer_type)

    def give_up_room(self, context: int) -> bool:
        return self._store.give_up_room(context)

    def after_allocation(self, context: int, buffer: int | None, new_buffers: Sequence[NewBuffer]) -> None:
        self._store.adopt(context, buffer, new_buffers)
        self._surveyor.forget()
        self._choices.clear()

    def defer_upload(self, tensor: Tensor, data: int, size: int) -> bool:
        return self._store.defer_upload(tensor, data, size)

    def free_buffer(self, buffer: int | None) -> None:
        if not buffer or not self._store.release(buffer):
            return
        self._wait_for_device()
        self._surveyor.forget()
        self._choices.clear()
        self._blocks = {weights: block for weights, block in self._blocks.items() if block.tensors[0].owner != buffer}
        self._kinds = {key: kind for key, kind in self._kinds.items() if kind.example in self._blocks.values()}

    def watch(self, scheduler: int, is_watched: bool) -> None:
        self._scheduler(scheduler).is_watched = is_watched

    def free_scheduler(self, scheduler: int | None) -> None:
        if scheduler in self._schedulers:
            self._wait_for_device()
            del self._schedulers[scheduler]

    def rewrite(self, scheduler: int, graph_address: int, is_reservation: bool) -> None:
        """A reservation is never computed. It has the largest batch, and comes before the program says it is ready."""
        state = self._scheduler(scheduler)
        state.graph = None
        graph = GraphStruct.from_address(graph_address)
        if not graph.node_count:
            return
        addresses = graph.node_addresses()
        survey = self._surveyor.survey(addresses)
        templates = None
        while templates is None:  # a kind that fails is left out of the next choice
            choice = self._choice(survey, state.is_watched)
            tokens = tokens_of(addresses, [candidate.placed for candidate in choice.taken])
            templates = self._templates(choice.taken, tokens, is_reservation)
        if choice.taken:
            marked = replace_blocks(self._ggml, graph, [candidate.placed for candidate in choice.taken])
            self._keep_on_device(scheduler, marked, choice.taken[0].block.tensors[0].buffer_type)
        if not is_reservation:
            state.graph = _RewrittenGraph(choice, templates)
            self._say(choice)
        elif choice.taken:
            wake(self._device)  # it has idled while vklab prepared, which would slow the program's first batches

    def begin(self, scheduler: int, destroyed_buffers: int) -> int | None:
        """Returns the address of the graph's `RunStruct`, if it has marked nodes."""
        state = self._scheduler(scheduler)
        graph = state.graph
        if not graph:
            return None
        if graph.arranged_at != self._store.changes:  # another context may share the model
            self._arrange(graph.choice.for_kernels, graph.choice.for_ggml)
            graph.arranged_at = self._store.changes
        if not graph.templates:
            return None
        is_full = len(state.commands) > _KEPT_TEMPLATES
        if not state.sets or is_full or destroyed_buffers != state.destroyed_buffers:
            self._start_afresh(state, graph, destroyed_buffers)
        return ctypes.addressof(graph.run)

    def bind(self, scheduler: int, index: int, ends: tuple[Range, ...]) -> None:
        """Give a block the commands for these buffers of ggml."""
        state = self._schedulers[scheduler]
        assert state.graph and state.sets
        block = state.graph.choice.taken[index].block
        template = state.graph.templates[index]
        assert template
        known = state.commands.setdefault(template, {})
        if (block, ends) not in known:
            ranges = block.ranges | dict(zip(ENDS, ends, strict=True))
            addresses = block.addresses | {role: self._address(state, ranges[role]) for role in ENDS}
            known[block, ends] = template.fill(addresses, ranges, state.sets)
        commands = known[block, ends]
        state.graph.blocks[index].commands = ctypes.addressof(commands)
        state.graph.blocks[index].command_count = len(commands)

    def _address(self, state: _Scheduler, bound: Range) -> int:
        handle, offset, _size = bound
        if handle not in state.buffer_addresses:
            state.buffer_addresses[handle] = address_of(self._device, handle)
        return state.buffer_addresses[handle] + offset

    def _scheduler(self, address: int) -> _Scheduler:
        if address not in self._schedulers:
            self._schedulers[address] = _Scheduler()
        return self._schedulers[address]

    def _choice(self, survey: GraphSurvey, is_watched: bool) -> _Choice:
        if is_watched:
            reason = "the program reads its intermediate results through a callback"
            return self._with_rest(survey, [], [reason for _ in survey.blocks])
        if survey not in self._choices:
            taken = []
            refusals = []
            for placed in survey.blocks:
                try:
                    taken.append(self._candidate(placed))
                except (NotOurs, Unsupported) as reason:
                    refusals.append(str(reason))
            choice = self._with_rest(survey, taken, refusals)
            self._arrange(choice.for_kernels, [])  # the checks need them
            if len(self._choices) >= _KEPT_CHOICES:
                del self._choices[next(iter(self._choices))]
            self._choices[survey] = choice
        return self._choices[survey]

    def _with_rest(self, survey: GraphSurvey, taken: list[_Candidate], refusals: list[str]) -> _Choice:
        ours = {address for candidate in taken for address in candidate.placed.weights.matrices}
        read_by_ggml = (survey.weights_read & self._store.tensors.keys()) - ours
        return _Choice(taken, [*survey.refusals, *refusals], [self._store.tensors[each] for each in read_by_ggml])

    def _candidate(self, placed: PlacedBlock) -> _Candidate:
        weights = placed.weights
        key = (weights.spec, weights.has_router_input)
        if key in self._kinds and self._kinds[key].fault:
            raise NotOurs(self._kinds[key].fault)
        tensors = [self._store.find(address) for address in weights.matrices]
        if weights not in self._blocks:
            self._blocks[weights] = DeviceBlock(self._device, self._ggml, weights, tensors)
        block = self._blocks[weights]
        if key not in self._kinds:
            self._scratch = self._scratch or SharedScratch(self._device)
            self._kinds[key] = Kind(self._device, self._scratch, self._policy, block)
        kind = self._kinds[key]
        if any(tensor.was_given_back for tensor in kind.example.tensors):
            kind.check_on(block)
        return _Candidate(placed, block, kind)

    def _templates(
        self, taken: Sequence[_Candidate], tokens: Sequence[int], is_reservation: bool
    ) -> list[Template | None] | None:
        """One for each block with tokens. If a kind fails, it is marked so and the result is None."""
        batches = [(candidate.kind, count) for candidate, count in zip(taken, tokens, strict=True)]
        found = {}
        for kind, count in dict.fromkeys(batches):
            if not count:
                continue
            try:
                self._arrange(kind.example.tensors, [])
                if is_reservation:
                    kind.foresee(count)
                found[kind, count] = kind.template(count)
            except Unsupported as error:
                kind.fault = str(error)
                self._choices.clear()
                return None
        return [found.get(batch) for batch in batches]

    def _arrange(self, for_kernels: Sequence[ExpertTensor], for_ggml: Sequence[ExpertTensor]) -> None:
        changes = self._store.changes
        self._store.arrange(for_kernels, for_ggml)
        if for_ggml and self._store.changes != changes:
            self._choices.clear()

    def _keep_on_device(self, scheduler: int, nodes: Sequence[Tensor], buffer_type: int) -> None:
        """A marked node reads no weights, so the scheduler would be free to put it anywhere."""
        ggml = self._ggml
        count = ggml.backend_sched_get_n_backends(scheduler)
        backends = [ggml.backend_sched_get_backend(scheduler, index) for index in range(count)]
        backend = next(each for each in backends if ggml.backend_get_default_buffer_type(each) == buffer_type)
        for node in nodes:
            ggml.backend_sched_set_tensor_backend(scheduler, node, backend)

    def _start_afresh(self, state: _Scheduler, graph: _RewrittenGraph, destroyed_buffers: int) -> None:
        """Drop the commands, descriptor sets and addresses, which may name a VkBuffer that is gone."""
        assert self._scratch
        self._wait_for_device()
        state.commands.clear()
        state.buffer_addresses.clear()
        state.sets = DescriptorSets(self._device, self._scratch.words("spare", _SPARE_BYTES // 4))
        state.destroyed_buffers = destroyed_buffers
        for block in graph.blocks:
            block.commands = 0

    def _wait_for_device(self) -> None:
        if self._store.device:
            Program(self._store.device, []).run()  # on ggml's queue, so it ends after all that ggml has submitted

    def _say(self, choice: _Choice) -> None:
        """Once, and again only if the outcome changes. A graph without blocks may be a draft's or an encoder's."""
        if not choice.taken and not choice.refusals and (self._said or self._store.tensors):
            return
        line = summary_line(len(choice.taken), Counter(choice.refusals))
        if line not in self._said:
            self._said.add(line)
            print(line, file=sys.stderr, flush=True)
