"""The child's side: it does the work, and keeps a trace of the phase that it is in."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from vklab.bench.battery import Trial, run_case
from vklab.bench.bench import Bench, Result
from vklab.bench.points import Method, Point
from vklab.bench.workbench.mismatch import find_case, find_mismatch
from vklab.bench.workbench.report import Trace
from vklab.bench.workbench.sources import compile_draft
from vklab.gpu import adapters, compiler, program
from vklab.gpu.device import Device, open_device
from vklab.kernels import drafts
from vklab.parallel import parallel_map

_MOST_MESSAGES, _MESSAGE_LENGTH = 3, 700  # a trace must fit in the end of the output that the parent gets


def _compile(shader: compiler.Shader, library_hash: str) -> bytes:
    if isinstance(shader, drafts.DraftShader):
        return compile_draft(shader)
    return compiler.compile_shader(shader, library_hash)


class Station:
    """It has its process to itself, and wraps the runtime there, so that the runtime need know nothing of it."""

    def __init__(self, index: int) -> None:
        self._index, self._trace = index, Trace()
        self._bench: Bench | None = None
        build_pipelines, run, on_message = program.build_pipelines, program.Program.run, adapters._on_message

        def traced_build(device: Device, dispatches: Sequence[program.Dispatch]) -> list[Any]:
            if not dispatches:
                return []
            with self._phase("compile"):
                library = compiler.shader_hash()
                parallel_map(lambda shader: _compile(shader, library), {step.shader for step in dispatches})
            with self._phase("pipeline creation"):
                return build_pipelines(device, dispatches)

        def traced_run(recorded: program.Program, *arguments: Any, **options: Any) -> float:
            if not recorded.pipelines:
                return run(recorded, *arguments, **options)
            with self._phase("run"):
                return run(recorded, *arguments, **options)

        def traced_message(*arguments: Any) -> int:
            on_message(*arguments)
            self._trace.messages = [each[:_MESSAGE_LENGTH] for each in adapters.validation_messages[:_MOST_MESSAGES]]
            self._trace.publish()
            return 0

        patch.multiple(program, build_pipelines=traced_build, compile_shader=_compile).start()
        patch.object(program.Program, "run", traced_run).start()
        patch.object(adapters, "_on_message", traced_message).start()
        drafts.sandboxed = True

    @contextmanager
    def _phase(self, phase: str) -> Iterator[None]:
        self._trace.phase, self._trace.since = phase, time.monotonic()
        self._trace.publish()
        try:
            yield
        finally:
            self._trace.end_phase()
            self._trace.publish()

    def do(self, task: str, arguments: tuple[Any, ...], own: list[drafts.Draft], validate: bool) -> tuple[Any, str]:
        """The task's result, and its fault if it has one."""
        for draft in own:
            draft.register()
        self._trace = Trace()
        device = open_device(self._index, validate=validate)
        self._trace = Trace(messages=[] if validate else None)
        self._trace.publish()
        return getattr(self, task)(device, *arguments)

    def run_case(self, device: Device, case: str, variant: str, size: int | None) -> tuple[dict[str, Any], str]:
        trial = Trial(device, variant, size)
        row = run_case(find_case(case, variant), trial)
        return (row | {"mismatch": find_mismatch(trial)}, row["reason"]) if row["status"] == "fail" else (row, "")

    def measure(self, device: Device, points: list[Point], method: Method) -> tuple[list[Result], str]:
        if not (self._bench and (self._bench.device, self._bench.method) == (device, method)):
            self._bench = Bench(device, method)
        results = self._bench.measure(points)
        return results, next((result.row["reason"] for result in results if result.faulty), "")
