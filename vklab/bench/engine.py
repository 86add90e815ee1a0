"""What vklab, ggml and torch have in common. An engine prepares a point, and `Bench` checks and times the result."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vklab.bench.child import Child, ChildError, Trace
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.bench.workload import Inputs, Output, Workload
from vklab.errors import Unsupported
from vklab.gpu.device import Device
from vklab.moe.accuracy import Standard


@dataclass(frozen=True)
class Description:
    """What is known of a prepared point.

    Attributes:
        columns: What runs, for its row.
        layers: How many make one submission.
        evicts: `run(evict=True)` clears the device's caches itself. Otherwise the caller must.
    """

    columns: Mapping[str, Any]
    layers: int
    standard: Standard
    evicts: bool = False


class Prepared:
    """A program for one point, with the point's first input in place."""

    description: Description
    trace: Trace | None = None  # if it is in a child process

    def feed(self, inputs: Inputs) -> None:
        """Replace the input, and touch nothing else."""
        raise NotImplementedError

    def run(self, evict: bool = False) -> float:
        """One submission. Returns the µs for one layer."""
        raise NotImplementedError

    def read(self) -> Output:
        raise NotImplementedError

    def stages(self) -> dict[str, float]:
        """Columns with the µs of each stage, from a run of its own."""
        return {}

    def dispatches(self) -> list[dict[str, Any]]:
        """The rows of `profile` for one layer, from a run of its own."""
        return []

    def gpu_us(self) -> float | None:
        """Like `run`, but the GPU's own time, for an engine whose wall time includes recording its commands."""
        return None


class Runner:
    """An engine at work on one device. It keeps a workload's weights there from one point to the next."""

    trace: Trace | None = None  # of the latest point, if it is in a child process

    def load(self, workload: Workload) -> None:
        raise NotImplementedError

    def prepare(self, point: Point) -> Prepared:
        raise NotImplementedError

    def release(self) -> None:
        """Free the prepared points."""

    def close(self) -> None:
        pass


class Engine:
    """A choice of implementation: a small value that can be hashed and pickled."""

    name: str
    prepares_many = False  # one runner can hold several points at once

    @property
    def label(self) -> str:
        """What tells it from other engines of its name."""
        return self.name

    @property
    def clock(self) -> str:
        """The clock that it prefers. A comparison uses it if both sides agree, and otherwise the wall clock."""
        return "wall"

    def opposite(self, other: "Engine") -> "Engine":
        """`other`, with any changes that a fair comparison with this engine needs."""
        return other

    def check(self, point: Point, device: Device, method: Method) -> None:
        """Raise `Unsupported` for a point that cannot run or will not fit, before anything is made for it."""

    def open(self, device: Device, method: Method) -> Runner:
        raise NotImplementedError

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        """For each layer: its "variant", the "build" of the compiler, and its dispatches as a "profile"."""
        raise Unsupported(f"{self.label} is not on Vulkan, so it cannot be compiled for a target")

    def identity(self, device: Device) -> Any:
        """What decides the code that it runs. A resumed sweep uses stored rows only while this stays the same."""
        raise NotImplementedError


class ChildRunner(Runner):
    """Any runner, `factory(*args)`, in a child process that may crash or hang.

    Each call may take `call_limit_s`. Each phase may take `phase_limit_s`, or else what the user's shaders allow.
    """

    def __init__(
        self,
        factory: Callable[..., Runner],
        *args: Any,
        env: Mapping[str, str] | None = None,
        call_limit_s: float = 1800,
        phase_limit_s: float | None = None,
    ) -> None:
        self.child = Child(_Served, factory, args, env=env)
        self._call_limit_s, self._phase_limit_s = call_limit_s, phase_limit_s
        self._workload: Workload | None = None
        self._loaded: tuple[int, Workload | None] = 0, None

    def ask(self, method: str, *args: Any, target: int | None = None, limit_s: float | None = None) -> Any:
        """Call a method of the runner, or of the prepared point with the number `target`."""
        return self.child.call("ask", target, method, args, timeout_s=self._call_limit_s, phase_limit_s=limit_s)

    def load(self, workload: Workload) -> None:
        self._workload = workload

    def prepare(self, point: Point) -> Prepared:
        self.trace = self.child.trace = Trace()
        self.child.start()
        if self._loaded != (self.child.starts, self._workload):
            self.ask("load", self._workload)
            self._loaded = self.child.starts, self._workload
        limit_s = self._phase_limit_s or max((each.time_limit_s for each in point.policy.user_shaders), default=None)
        bare = Point(point.spec, point.tokens, op=point.op, policy=point.policy, shared_input=point.shared_input)
        number, description = self.child.call("prepare", bare, timeout_s=self._call_limit_s, phase_limit_s=limit_s)
        return _InChild(self, number, description, limit_s)

    def release(self) -> None:
        if self.child.alive:
            self.child.call("release", timeout_s=self._call_limit_s)

    def close(self) -> None:
        self.child.close()


class _InChild(Prepared):
    def __init__(self, runner: ChildRunner, number: int, description: Description, limit_s: float | None) -> None:
        self._runner, self._number, self._limit_s, self._starts = runner, number, limit_s, runner.child.starts
        self.description, self.trace = description, runner.child.trace

    def _ask(self, method: str, *args: Any) -> Any:
        child = self._runner.child
        if not child.alive or child.starts != self._starts:
            raise ChildError("The child process has ended.")
        child.trace = self.trace or Trace()
        return self._runner.ask(method, *args, target=self._number, limit_s=self._limit_s)

    def feed(self, inputs: Inputs) -> None:
        self._ask("feed", inputs)

    def run(self, evict: bool = False) -> float:
        return self._ask("run", evict)

    def read(self) -> Output:
        return self._ask("read")

    def stages(self) -> dict[str, float]:
        return self._ask("stages")

    def dispatches(self) -> list[dict[str, Any]]:
        return self._ask("dispatches")

    def gpu_us(self) -> float | None:
        return self._ask("gpu_us")


class _Served:
    """The child's side."""

    def __init__(self, factory: Callable[..., Runner], args: tuple[Any, ...]) -> None:
        self._runner = factory(*args)
        self._prepared: list[Prepared] = []

    def prepare(self, point: Point) -> tuple[int, Description]:
        self._prepared.append(self._runner.prepare(point))
        return len(self._prepared) - 1, self._prepared[-1].description

    def release(self) -> None:
        self._prepared.clear()
        self._runner.release()

    def ask(self, target: int | None, method: str, args: tuple[Any, ...]) -> Any:
        return getattr(self._runner if target is None else self._prepared[target], method)(*args)
