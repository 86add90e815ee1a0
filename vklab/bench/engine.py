"""What every implementation gives `Bench` to check and time: an engine opens a runner, and that prepares points."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self, cast

import pandas as pd

from vklab.arguments import check_choice
from vklab.bench.child import Child, Trace
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.bench.targets import Target
from vklab.bench.workload import Inputs, Output, Workload
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.device import Device
from vklab.kernels.names import RESERVED_NAMES
from vklab.moe.accuracy import Standard
from vklab.moe.spec import MoESpec
from vklab.results.pairing import SavedSide


class Prepared:
    """A program for one point, with the point's first input in place.

    Attributes:
        columns: What runs, for the point's row.
        layers: How many layers, or repeats of an op, make one submission.
        standard: What its results are held to.
    """

    columns: dict[str, Any]
    layers: int
    standard: Standard

    def feed(self, inputs: Inputs) -> None:
        """Replace the input, and touch nothing else."""
        raise NotImplementedError

    def clear(self) -> None:
        """See to it that the next run finds none of its own results in the buffers. It precedes every timed run."""
        raise NotImplementedError

    def flush_cache(self) -> bool:
        """Empty the device's caches from its own process, if it can. Returns False if the caller must."""
        return False

    def run(self) -> float:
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

    def load(self, workload: Workload) -> None:
        """Take the numbers for the points that follow."""
        raise NotImplementedError

    def prepare(self, point: Point) -> Prepared:
        raise NotImplementedError

    def close(self) -> None:
        """Free all that it holds."""

    def release(self) -> None:
        """Free the prepared points, and keep the weights."""


class Engine:
    """A choice of implementation: a small value that can be hashed and pickled.

    Attributes:
        name: What `engine=` and the column of that name call it.
        title: What people call it.
        summary: One sentence on what it runs.
        is_peer: It is another project's. It chooses its own kernels, and its runner holds one point at a time.
        on_vulkan: By default it runs on the same Vulkan device as vklab.
    """

    name: str
    title: str
    summary: str
    is_peer = False
    on_vulkan = True

    @classmethod
    def accepts(cls, given: Any) -> bool:
        """Whether a path or text other than its name stands for an engine of this kind."""
        return False

    @classmethod
    def parse(cls, given: Any) -> Self:
        """The engine that something which it `accepts` stands for."""
        raise NotImplementedError

    @classmethod
    def read_output(cls, given: FilePath | pd.DataFrame, sides: int) -> list[SavedSide]:
        """One or both sides of a comparison, from what its own benchmark printed. Empty if it has no benchmark."""
        return []

    @classmethod
    def tools(cls) -> dict[str, Callable[[], str]]:
        """What it needs installed, by name. Each function gives the version, or raises `Unsupported` with advice."""
        return {}

    @property
    def label(self) -> str:
        """What tells it from other engines of its name."""
        return self.name

    @property
    def clock(self) -> str:
        """The clock that it prefers. A comparison uses it if both sides agree, and otherwise the wall clock."""
        return "wall"

    @property
    def has_edits(self) -> bool:
        """Whether it runs a user's edited shaders in place of its own."""
        return False

    def opposite(self, other: "Engine") -> "Engine":
        """The engine to compare this one with: `other`, with any changes that make the comparison fair."""
        return other

    def as_stored(self, spec: MoESpec) -> MoESpec:
        """The spec with the weight formats that this engine really reads."""
        return spec

    def check(self, point: Point, device: Device, method: Method) -> None:
        """Raise `Unsupported` for a point that cannot run or will not fit, before anything is made for it."""

    def open(self, device: Device, method: Method) -> Runner:
        raise NotImplementedError

    def compile_for(self, target: Target, points: Sequence[Point]) -> Iterator[dict[str, Any]]:
        """For each layer: its "variant", the "build" of the compiler, and its dispatches as a "profile".

        A remark, if there is one, is its "reason".
        """
        raise Unsupported(f"{self.label} is not on Vulkan, so it cannot be compiled for a target")

    def compare_models(
        self, after: "Engine", model: Any, options: Any, rounds: int, device: Device, progress: bool
    ) -> pd.DataFrame:
        """A comparison of this engine and `after` on a whole model. `options` are for its own benchmark."""
        raise ValueError(f"model is for two builds that can run a whole one, which {self.label} cannot")

    def identity(self, device: Device) -> Any:
        """What decides the code that it runs. A resumed sweep uses stored rows only while this stays the same."""
        raise NotImplementedError


ENGINES: dict[str, type[Engine]] = {}  # by name; vklab/__init__.py registers them


def register_engine(kind: type[Engine]) -> None:
    ENGINES[kind.name] = kind
    RESERVED_NAMES.add(kind.name)


def is_engine(given: Any) -> bool:
    """Whether it is something that `find_engine` takes."""
    if isinstance(given, Engine) or (isinstance(given, str) and given in ENGINES):
        return True
    return any(kind.accepts(given) for kind in ENGINES.values())


def find_engine(given: Any) -> Engine:
    """From an engine, its name, or a path or text that some kind of engine accepts."""
    if isinstance(given, Engine):
        return given
    if not (isinstance(given, str) and given in ENGINES):
        for kind in ENGINES.values():
            if kind.accepts(given):
                return kind.parse(given)
    check_choice("engine", given, ENGINES)
    return ENGINES[given]()


class ChildRunner(Runner):
    """Any runner, `factory(*args)`, in a child process that may crash or hang.

    Args:
        env: Environment variables to add for the child.
        call_limit_s: The time limit of each call.
        phase_limit_s: That of each compilation and submission. By default, what the point's users' shaders allow.
    """

    def __init__(
        self,
        factory: Callable[..., Runner],
        *args: Any,
        env: Mapping[str, str] | None = None,
        call_limit_s: float = 1800,
        phase_limit_s: float | None = None,
    ) -> None:
        self.child = Child(factory, *args, env=env)
        self._call_limit_s = call_limit_s
        self._phase_limit_s = phase_limit_s
        self._workload: Workload | None = None
        self._sent: tuple[int, Workload | None] | None = None  # which process has which workload

    def ask(self, method: str, *args: Any) -> Any:
        """Call a method of the runner."""
        return self.child.call(method, *args, timeout_s=self._call_limit_s)

    def load(self, workload: Workload) -> None:
        self._workload = workload

    def prepare(self, point: Point) -> Prepared:
        self.child.trace = Trace()
        self.child.start()
        if self._sent != (self.child.starts, self._workload):
            self.ask("load", self._workload)
            self._sent = (self.child.starts, self._workload)

        shader_limits_s = [shader.time_limit_s for shader in point.policy.user_shaders]
        phase_limit_s = self._phase_limit_s or max(shader_limits_s, default=None)
        # The workload has the routing and the weights, which may be large.
        bare = Point(point.spec, point.tokens, op=point.op, policy=point.policy, shared_input=point.shared_input)
        proxy = self.child.call_and_keep("prepare", bare, timeout_s=self._call_limit_s, phase_limit_s=phase_limit_s)
        return cast(Prepared, proxy)

    def release(self) -> None:
        if self.child.alive:
            self.child.drop_kept(timeout_s=self._call_limit_s)

    def close(self) -> None:
        self.child.close()
