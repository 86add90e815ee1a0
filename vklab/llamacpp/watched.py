"""ggml's Vulkan backend under the capture layer: its GPU time, its dispatches, and edited shaders.

ggml names its pipelines only with GGML_VK_DEBUG_MARKERS, which also slows its recording of commands, and only after
it has created them. So a second process, the scout, runs each point once with that switch. The timed process learns
from it which pipelines are coming, in time to replace their shaders.
"""

import json
import os
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np

from vklab.bench.engine import ChildRunner, Prepared
from vklab.bench.peer import TIME_LIMIT_S
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.cache import cached
from vklab.errors import DeviceError
from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.pipeline import machine_code_of, resources, statistics_of
from vklab.llamacpp import spirv
from vklab.llamacpp.capture import Capture, SeenDispatch, SeenPipeline
from vklab.llamacpp.checkout import Checkout, digest
from vklab.llamacpp.runner import Chain, GgmlRunner
from vklab.llamacpp.stages import split_layers, stages_of
from vklab.moe.spec import MoESpec
from vklab.moe.weights import blank_weights
from vklab.paths import cache_folder


class _Captured(GgmlRunner):
    def __init__(self, libraries: Sequence[Path], copies: Callable[[int], int]) -> None:
        self._capture = Capture(Path(tempfile.mkdtemp()))  # the parent removes it, with this process's TMPDIR
        os.environ |= self._capture.environment(os.environ)
        super().__init__(libraries, copies)

    def _submit(self) -> None:
        assert self.submit
        self.submit()


class _Scout(_Captured):
    def __init__(self, libraries: Sequence[Path], merges: bool) -> None:
        super().__init__(libraries, lambda size: 1)
        self.merges = merges
        self._seen: dict[str, SeenPipeline] = {}

    def pipelines(self) -> dict[str, tuple[str, str, str]]:
        """Of the prepared point, in every layout. For each key: the name, the module's hash, and its code in hex."""
        self._note(self._submit)
        seen, self._seen = self._seen, {}
        return {key: (each.name, each.code.stem, each.code.read_bytes().hex()) for key, each in seen.items()}

    def _fastest(self, chains: dict[str, Chain]) -> str:
        for chain in list(chains.values())[1:]:
            self._note(chain.graph.compute)
        return next(iter(chains))

    def _note(self, work: Callable[[], None]) -> None:
        self._seen |= {each.pipeline.key: each.pipeline for each in self._capture.record(work).dispatches}


class WatchedRunner(_Captured):
    """With `shaders`, it runs the edits in that folder or, if `unedited`, the same shaders without those edits."""

    def __init__(
        self,
        libraries: Sequence[Path],
        copies: Callable[[int], int],
        method: Method,
        capabilities: Capabilities,
        shaders: Path | None,
        unedited: bool,
    ) -> None:
        super().__init__(libraries, copies)
        self._libraries, self._method, self._capabilities = libraries, method, capabilities
        self._names: dict[str, str] = {}
        self.merges = not shaders  # so that the edit is the only difference between two sides
        built = self._ggml.commit().decode(), libraries[1].stat().st_mtime
        self._checkout = shaders and Checkout(shaders, *built, self._capture, unedited)

    def prepare(self, point: Point) -> Prepared:
        self._point = point
        if not self._checkout:
            return super().prepare(point)
        self._checkout.swap(self._scouted())
        super().prepare(point)
        ran = {each.pipeline.key: each.pipeline for each in self._capture.record(self._submit).dispatches}
        if not ran.keys() <= self._names.keys():
            raise DeviceError(
                "ggml chose other pipelines than in its trial run, so the edits may be missing from them."
            )
        remark = self._checkout.review({each.code.stem: self._names[key] for key, each in ran.items()})
        columns = {"build": f"{self.describe()}; {self._checkout.describe()}", "reason": remark}
        self.description = replace(self.description, columns={**self.description.columns, **columns})
        return self

    def run(self, evict: bool = False) -> float:
        return self.gpu_us() if self._method.clock == "device" else super().run()

    def gpu_us(self) -> float:
        """The sum over ggml's command buffers, which leaves out the time that the GPU waited for the next one."""
        return sum(self._capture.record(self._submit, each_dispatch=False).times_us) / self._layers

    def stages(self) -> dict[str, float]:
        dispatches, stages, times_us = self._typical_layer()
        columns: dict[str, Any] = defaultdict(float)
        for stage, time_us in zip(stages, times_us, strict=True):
            columns[f"{stage}_us"] += time_us
        registers = max(_resources(each.pipeline)["registers"] or 0 for each in dispatches)
        barriers = sum(each.barrier for each in dispatches)
        return {**columns, "dispatches": len(dispatches), "barriers": barriers, "registers": registers or None}

    def dispatches(self) -> list[dict[str, Any]]:
        return [
            _row(dispatch, stage, self._name(dispatch.pipeline)) | {"time_us": time_us}
            for dispatch, stage, time_us in zip(*self._typical_layer(), strict=True)
        ]

    def _name(self, pipeline: SeenPipeline) -> str:
        return self._names.get(pipeline.key) or pipeline.code.stem

    def _typical_layer(self) -> tuple[list[SeenDispatch], list[str], list[float]]:
        """The most common sequence of dispatches among the layers, with its stages and median times."""
        runs = [self._capture.record(self._submit) for _ in range(1 if self._capabilities.on_cpu else 3)]
        dispatches, op = runs[0].dispatches, self._point.op
        if any(each.pipeline.key not in self._names for each in dispatches):
            self._scouted()
        names = [self._name(each.pipeline) for each in dispatches]
        layers = {layer: tuple(names[layer.start : layer.stop]) for layer in split_layers(names, op, self._layers)}
        usual = statistics.mode(layers.values())
        alike = [layer for layer in layers if layers[layer] == usual]
        times_us = np.median([[run.times_us[index] for index in layer] for run in runs for layer in alike], axis=0)
        return [dispatches[index] for index in alike[-1]], stages_of(list(usual), op), times_us.tolist()

    @cached_property
    def _scout(self) -> ChildRunner:
        return ChildRunner(
            _Scout, self._libraries, self.merges, env={"GGML_VK_DEBUG_MARKERS": "1"}, call_limit_s=TIME_LIMIT_S
        )

    def _scouted(self) -> dict[str, tuple[str, bytes]]:
        """The current point's modules by hash, each with a pipeline's name and its code. Answers are kept on disk."""

        def scout() -> bytes:
            self._scout.load(self._workload)
            self._scout.prepare(point)
            return json.dumps(self._scout.ask("pipelines")).encode()

        point, files = self._point, [(path, path.stat().st_size, path.stat().st_mtime) for path in self._libraries]
        settings = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "RADV_", "VK_DRIVER")))
        work = point.spec, point.tokens, point.op, point.shared_input, self._workload.chained, self._method.layers
        key = f"scout {_graph_code()} {files} {self.describe()} {self._capabilities} {settings} {work} {self.merges}"
        found = json.loads(cached(cache_folder() / "ggml", key, scout))
        self._names |= {key: name for key, (name, _, _) in found.items()}
        return {module: (name, bytes.fromhex(code)) for name, module, code in found.values()}


class Compiler(_Captured):
    """In a target's process, where ggml chooses and compiles as it would on the card. No weight is ever written."""

    def __init__(self, index: int, libraries: Sequence[Path]) -> None:
        os.environ |= {"GGML_VK_VISIBLE_DEVICES": str(index), "GGML_VK_DEBUG_MARKERS": "1", "VKLAB_MACHINE_CODE": "1"}
        super().__init__(libraries, lambda size: 1)
        self.merges, self._driver = False, adapters()[index].capabilities.driver
        self._ggml.write = lambda tensor, data: None  # type: ignore[method-assign]

    def compile(self, spec: MoESpec, tokens: int) -> dict[str, Any]:
        weights = blank_weights(spec)
        self.load_layer(weights, [weights.router], 1)
        variant = self.prepare_layer(np.zeros((tokens, spec.d_model), np.float32))
        dispatches = self._capture.record(self._submit, timed=False).dispatches
        names = [each.pipeline.name for each in dispatches]
        rows = list(map(_row, dispatches, stages_of(names, "layer"), names))
        return {"variant": variant, "build": f"{self.describe()}; {self._driver}", "profile": rows}


def _row(dispatch: SeenDispatch, stage: str, name: str) -> dict[str, Any]:
    pipeline, code = dispatch.pipeline, dispatch.pipeline.code.read_bytes()
    keeps_code = "VKLAB_MACHINE_CODE" in os.environ
    return {
        "stage": stage,
        "pipeline": name,
        "grid": dispatch.grid,
        "workgroup": spirv.workgroup(code, pipeline.constants),
        "subgroup_size": pipeline.subgroup_size or None,
        "barrier": dispatch.barrier,
        "constants": " ".join(f"{id}={value}" for id, value in pipeline.constants.items()),
        "spirv": code,
        "machine_code": machine_code_of(pipeline.device, pipeline.handle) if keeps_code else "",
        **_resources(pipeline),
    }


@cache
def _graph_code() -> str:
    """Another version of vklab may build other graphs."""
    return digest([Path(__file__).with_name(name).read_bytes() for name in ("layer.py", "library.py", "runner.py")])


def _resources(pipeline: SeenPipeline) -> dict[str, int | None]:
    return resources(statistics_of(pipeline.device, pipeline.handle))
