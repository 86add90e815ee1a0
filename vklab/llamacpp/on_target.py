"""ggml on a card that is not here, where it chooses and compiles as it would on that card, but runs nothing."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from vklab.bench.ops import LAYER
from vklab.bench.point import Point
from vklab.bench.targets import Target
from vklab.errors import Unsupported
from vklab.gpu.adapters import adapters
from vklab.llamacpp.build import VISIBLE_DEVICES, GgmlBuild
from vklab.llamacpp.capture import Capture
from vklab.llamacpp.checkout import Checkout, ShaderModule
from vklab.llamacpp.runner import RunnerSetup
from vklab.llamacpp.watched import CapturedRunner, profile_row, stages_of
from vklab.moe.spec import MoESpec
from vklab.moe.weights import blank_weights

_SHIM_BYTES = 3840 << 20  # Mesa's shims hold 4 GiB, and ggml crashes when they are full


class _CompiledLayer(NamedTuple):
    columns: dict[str, Any]  # as `Engine.compile_for` gives them
    modules: dict[str, ShaderModule]  # those of its dispatches, by hash
    commit: str  # of the build


def compile_layers(
    build: GgmlBuild, target: Target, points: Sequence[Point], time_limit_s: float
) -> list[dict[str, Any]]:
    """What `Engine.compile_for` gives for each point.

    Edited shaders take two processes. The first shows which modules the card gets, and the second has them replaced.
    """
    for point in points:
        _check_fits_shim(point.spec, point.tokens)

    def compile_in_child(capture: Capture) -> list[_CompiledLayer]:
        env = {"GGML_NO_BACKTRACE": "1"} | build.env
        with target.child(_GgmlOnTarget, build.libraries(), capture.folder, env=env) as child:
            return [child.call("compile", each.spec, each.tokens, timeout_s=time_limit_s) for each in points]

    with tempfile.TemporaryDirectory() as folder:
        capture = Capture(Path(folder))  # this builds the layer, since the child cannot start a compiler
        as_built = compile_in_child(capture)
        if not build.shaders:
            return [layer.columns for layer in as_built]

        built_at = build.libraries()[1].stat().st_mtime
        checkout = Checkout(build.shaders, as_built[0].commit, built_at, capture, build.unedited)
        for layer in as_built:
            checkout.swap(layer.modules)
        return [_columns_with_edits(layer, checkout) for layer in compile_in_child(capture)]


def _columns_with_edits(layer: _CompiledLayer, checkout: Checkout) -> dict[str, Any]:
    remark = checkout.review({module_hash: module.pipeline for module_hash, module in layer.modules.items()})
    return layer.columns | {"build": f"{layer.columns['build']}; {checkout.describe()}", "reason": remark}


def _check_fits_shim(spec: MoESpec, tokens: int) -> None:
    scratch_bytes = 16 * tokens * spec.top_k * (spec.d_model + spec.d_ff)  # generous, to cover ggml's conversions
    total_bytes = spec.experts * spec.expert_bytes + scratch_bytes
    if total_bytes > _SHIM_BYTES:
        raise Unsupported(
            f"ggml would allocate about {total_bytes:,} bytes, and Mesa's shims hold {_SHIM_BYTES:,}. "
            "Use fewer experts or tokens."
        )


class _GgmlOnTarget(CapturedRunner):
    """In the target's process."""

    def __init__(self, device_index: int, libraries: Sequence[Path], capture_folder: Path) -> None:
        os.environ |= {VISIBLE_DEVICES: str(device_index), "GGML_VK_DEBUG_MARKERS": "1", "VKLAB_MACHINE_CODE": "1"}
        super().__init__(RunnerSetup(libraries, merges=False), capture_folder)
        self._backend.holds_data = False
        self._driver = adapters()[device_index].capabilities.driver

    def compile(self, spec: MoESpec, tokens: int) -> _CompiledLayer:
        weights = blank_weights(spec)
        self.load_layer(weights, [weights.router], 1)
        variant = self.prepare_layer(np.zeros((tokens, spec.d_model), np.float32))
        dispatches = self._record(timed=False).dispatches

        pipelines = [dispatch.pipeline for dispatch in dispatches]
        names = [each.name for each in pipelines]
        rows = list(map(profile_row, dispatches, stages_of(names, LAYER.name), names))
        columns = {"variant": variant, "build": f"{self.describe()}; {self._driver}", "profile": rows}
        modules = {each.module: ShaderModule(each.name, each.code.read_bytes()) for each in pipelines}
        return _CompiledLayer(columns, modules, self._backend.ggml.commit().decode())
