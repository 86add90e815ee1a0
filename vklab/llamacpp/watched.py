"""ggml's Vulkan backend under the capture layer: its GPU time, its dispatches, and edited shaders.

ggml names its pipelines only with GGML_VK_DEBUG_MARKERS, which also slows its recording of commands, and only after
it has created them. So a second process, the scout, runs each point once with that switch. From the scout, the timed
process learns which pipelines are coming, in time to replace their shaders.
"""

import json
import os
import re
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vklab.bench.engine import ChildRunner, Prepared
from vklab.bench.ops import LAYER, MUL_MAT_ID, OPS
from vklab.bench.peer import TIME_LIMIT_S
from vklab.bench.point import Point
from vklab.bench.sizes import Method
from vklab.errors import DeviceError
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.pipeline import machine_code_of, resources, statistics_of, subgroup_size_of
from vklab.llamacpp import spirv
from vklab.llamacpp.build import GgmlBuild
from vklab.llamacpp.capture import Capture, SeenDispatch, SeenPipeline, SeenWork
from vklab.llamacpp.checkout import Checkout, ShaderModule, cached_for_ggml, digest
from vklab.llamacpp.runner import GgmlRunner, LayerGraph, RunnerSetup

# How the names of ggml's pipelines begin.
_DENSE_PRODUCT = re.compile("(mul_mat_vec|matmul)_(?!id)")  # in a MoE layer, the router's logits
_EXPERT_PRODUCT = re.compile("(mul_mat_vec|matmul)_id")
_PART_OF_PRODUCT = re.compile("add_id|.*(split_k|stream_k)")
_CONVERSION = re.compile("quantize|(contig_)?cpy|dequant")


class CapturedRunner(GgmlRunner):
    """ggml under the capture layer, whose files are kept in `folder` or in a temporary one."""

    def __init__(self, setup: RunnerSetup, folder: Path | None = None) -> None:
        self._capture = Capture(folder or Path(tempfile.mkdtemp()))  # the parent removes this process's TMPDIR
        os.environ |= self._capture.environment(os.environ)
        super().__init__(setup)

    def _record(self, *, each_dispatch: bool = True, timed: bool = True) -> SeenWork:
        """One run of the prepared point."""
        assert self.submit
        return self._capture.record(self.submit, each_dispatch=each_dispatch, timed=timed)


class _Scout(CapturedRunner):
    def __init__(self, setup: RunnerSetup) -> None:
        super().__init__(setup)
        self._of_other_layouts: list[SeenDispatch] = []

    def pipelines(self) -> list[dict[str, str]]:
        """Those of the prepared point in every layout, as plain text that can be stored."""
        dispatches = self._of_other_layouts + self._record().dispatches
        self._of_other_layouts = []
        distinct = {dispatch.pipeline.key: dispatch.pipeline for dispatch in dispatches}
        return [
            {"key": key, "name": each.name, "module": each.module, "code": each.code.read_bytes().hex()}
            for key, each in distinct.items()
        ]

    def _choose_layout(self, graphs: dict[str, LayerGraph]) -> str:
        """The timed process may choose any layout, so the scout runs each."""
        first, *others = graphs
        for layout in others:
            self._of_other_layouts += self._capture.record(graphs[layout].graph.compute).dispatches
        return first


class _TimedDispatch(NamedTuple):
    dispatch: SeenDispatch
    name: str
    stage: str
    time_us: float


class WatchedRunner(CapturedRunner):
    """The timed process. If `build` has edited shaders, it runs them."""

    def __init__(self, setup: RunnerSetup, build: GgmlBuild, method: Method, capabilities: Capabilities) -> None:
        super().__init__(setup)
        self._method = method
        self._capabilities = capabilities
        self._names: dict[str, str] = {}  # of the pipelines that the scout has seen, by key
        self._checkout = None
        if build.shaders:
            commit = self._backend.ggml.commit().decode()
            built_at = setup.libraries[1].stat().st_mtime
            self._checkout = Checkout(build.shaders, commit, built_at, self._capture, build.unedited)

    def prepare(self, point: Point) -> Prepared:
        self._point = point
        if not self._checkout:
            return super().prepare(point)
        self._checkout.swap(self._ask_scout())
        super().prepare(point)

        pipelines = [dispatch.pipeline for dispatch in self._record().dispatches]
        if any(each.key not in self._names for each in pipelines):
            raise DeviceError(
                "ggml chose other pipelines than in its trial run, so the edits may be missing from them."
            )
        remark = self._checkout.review({each.module: self._names[each.key] for each in pipelines})
        self.columns |= {"build": f"{self.describe()}; {self._checkout.describe()}", "reason": remark}
        return self

    def run(self) -> float:
        return self.gpu_us() if self._method.clock == "device" else super().run()

    def gpu_us(self) -> float:
        """The sum over ggml's command buffers, which leaves out the time that the GPU waited for the next one."""
        return sum(self._record(each_dispatch=False).times_us) / self.layers

    def stages(self) -> dict[str, float]:
        layer = self._typical_layer()
        columns: dict[str, Any] = defaultdict(float)
        for each in layer:
            columns[f"{each.stage}_us"] += each.time_us
        columns["dispatches"] = len(layer)
        columns["barriers"] = sum(1 for each in layer if each.dispatch.barrier)
        registers = [_resources(each.dispatch.pipeline)["registers"] for each in layer]
        columns["registers"] = max(filter(None, registers), default=None)
        return dict(columns)

    def dispatches(self) -> list[dict[str, Any]]:
        return [
            profile_row(each.dispatch, each.stage, each.name) | {"time_us": each.time_us}
            for each in self._typical_layer()
        ]

    def _typical_layer(self) -> list[_TimedDispatch]:
        """The most common sequence of dispatches among the layers, with the median time of each."""
        runs = []
        for _ in range(1 if self._capabilities.on_cpu else 3):
            self.clear()
            runs.append(self._record())
        dispatches = runs[0].dispatches
        if any(each.pipeline.key not in self._names for each in dispatches):
            self._ask_scout()
        names = [self._names.get(each.pipeline.key) or each.pipeline.module for each in dispatches]

        layers = split_layers(names, self._point.op, self.layers)
        typical_names = statistics.mode(tuple(names[layer]) for layer in layers)
        alike = [layer for layer in layers if tuple(names[layer]) == typical_names]
        times_us = np.median([run.times_us[layer] for run in runs for layer in alike], axis=0).tolist()
        stages = stages_of(typical_names, self._point.op)
        return list(map(_TimedDispatch, dispatches[alike[-1]], typical_names, stages, times_us))

    @cached_property
    def _scout(self) -> ChildRunner:
        setup = RunnerSetup(self._setup.libraries, merges=self._setup.merges)
        return ChildRunner(_Scout, setup, env={"GGML_VK_DEBUG_MARKERS": "1"}, call_limit_s=TIME_LIMIT_S)

    def _ask_scout(self) -> dict[str, ShaderModule]:
        """Learn the names of the current point's pipelines, and return its modules by hash. Answers are cached."""

        def ask() -> bytes:
            self._scout.load(self._workload)
            self._scout.prepare(self._point)
            return json.dumps(self._scout.ask("pipelines")).encode()

        pipelines = json.loads(cached_for_ggml(self._scout_key(), ask))
        self._names |= {each["key"]: each["name"] for each in pipelines}
        return {each["module"]: ShaderModule(each["name"], bytes.fromhex(each["code"])) for each in pipelines}

    def _scout_key(self) -> str:
        """All that decides which pipelines ggml chooses."""
        point = self._point
        files = [(path, path.stat().st_size, path.stat().st_mtime) for path in self._setup.libraries]
        variables = sorted(item for item in os.environ.items() if item[0].startswith(("GGML_", "RADV_", "VK_DRIVER")))
        work = (point.spec, point.tokens, point.op, point.shared_input)
        graph = (_graph_code_digest(), self._workload.chained, self._method.layers, self._setup.merges)
        return f"scout {files} {self.describe()} {self._capabilities} {variables} {work} {graph}"


def split_layers(names: Sequence[str], op: str, layers: int) -> list[slice]:
    """Where each layer lies among a submission's dispatches, given their pipelines' names."""
    starts = _starts_of_routers(names) if OPS[op] is LAYER else []
    if not starts:
        starts = [index * len(names) // layers for index in range(layers)]
    return [slice(start, stop) for start, stop in pairwise([0, *starts[1:], len(names)])]


def _starts_of_routers(names: Sequence[str]) -> list[int]:
    """A layer begins with its logits, or with the conversion of their input."""
    starts = []
    for index, name in enumerate(names):
        if _DENSE_PRODUCT.match(name):
            is_converted = index > 0 and _CONVERSION.match(names[index - 1])
            starts.append(index - 1 if is_converted else index)
    return starts


def stages_of(names: Sequence[str], op: str) -> list[str]:
    """The stage of each dispatch of one layer, in the terms of vklab's own stages.

    A product may take one dispatch for each token. So down is told from gate and up by the activation between them.
    """
    products = [index for index, name in enumerate(names) if _EXPERT_PRODUCT.match(name)]
    if not products:
        return ["top_k" for _ in names]
    stages: list[str] = []
    for index, name in enumerate(names):
        is_product = any(kind.match(name) for kind in (_DENSE_PRODUCT, _EXPERT_PRODUCT, _PART_OF_PRODUCT))
        if name.startswith("count_experts"):
            stage = "gather"
        elif _CONVERSION.match(name):
            stage = "to_f16"
        elif OPS[op] is MUL_MAT_ID:
            stage = "mul_mat_id"
        elif index < products[0]:
            stage = "logits" if is_product else "top_k"
        elif is_product:
            stage = "down" if "glu" in stages or index >= products[-1] else "gate_up"
        else:
            stage = "sum" if index > products[-1] else "glu"
        stages.append(stage)
    return stages


def profile_row(dispatch: SeenDispatch, stage: str, name: str) -> dict[str, Any]:
    pipeline = dispatch.pipeline
    code = pipeline.code.read_bytes()
    has_machine_code = "VKLAB_MACHINE_CODE" in os.environ
    return {
        "stage": stage,
        "pipeline": name,
        "grid": dispatch.grid,
        "workgroup": spirv.workgroup(code, pipeline.constants),
        "subgroup_size": pipeline.subgroup_size or subgroup_size_of(pipeline.device, pipeline.handle),
        "barrier": dispatch.barrier,
        "constants": " ".join(f"{spec_id}={value}" for spec_id, value in pipeline.constants.items()),
        "spirv": code,
        "machine_code": machine_code_of(pipeline.device, pipeline.handle) if has_machine_code else "",
        **_resources(pipeline),
    }


def _resources(pipeline: SeenPipeline) -> dict[str, int | None]:
    return resources(statistics_of(pipeline.device, pipeline.handle))


@cache
def _graph_code_digest() -> str:
    """Another version of vklab may build other graphs, or store the scout's answers in another form."""
    files = ("graph.py", "moe_graph.py", "runner.py", "watched.py")
    return digest([Path(__file__).with_name(name).read_bytes() for name in files])
