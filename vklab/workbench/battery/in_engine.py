"""Those hard cases that another project's engine can be given."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from vklab.bench.child import ChildError
from vklab.bench.engine import Engine, Runner
from vklab.bench.peer import STANDARD
from vklab.bench.point import Point
from vklab.bench.sizes import method_for
from vklab.bench.workload import Inputs, Output, Workload
from vklab.errors import DeviceError, Unsupported
from vklab.gpu.device import Device
from vklab.moe.accuracy import Standard
from vklab.moe.quantized import Quantized
from vklab.moe.spec import MoESpec
from vklab.moe.weights import LayerWeights, random_weights
from vklab.workbench.battery import CaseResult
from vklab.workbench.battery.trial import CASES, Case, Trial, WrongResult

# The others fake a limit of the device, ask for a subgroup size, or test what only vklab promises.
_CASES_FOR_ANY_ENGINE = (
    "padding never wins",
    "bias changes only the choice",
    "logits that are not finite",
    "k above the subgroup size",
    "every token to one expert",
    "ragged rows and columns",
    "tiles one short full and one over",
    "one expert twice in a token",
    "sums beyond f16",
    "values beyond f16",
    "biases and a weight on the input",
    "a layer with k above the subgroup size",
)


@dataclass(frozen=True)
class _EngineTrial(Trial):
    """The engine chooses its own kernels, so there is no variant."""

    runner: Runner = field(kw_only=True)

    @property
    def standard(self) -> Standard:
        return STANDARD

    def format(self, wanted: str) -> str:
        return wanted

    def product(self, w: Quantized, x: np.ndarray, ids: Any) -> np.ndarray:
        experts, rows, cols = w.shape
        ids = np.asarray(ids, np.int32)
        spec = MoESpec(experts, ids.shape[1], cols, rows, w.format, down_weights="f32")
        weights = replace(random_weights(spec), gate=w)  # an engine takes the op's matrices from a layer's gate
        inputs = x.astype(np.float32), ids[None]
        return self._run(weights, inputs, op="mul_mat_id", shared_input=x.ndim == 2).values

    def top_k(self, logits: np.ndarray, top_k: int, bias: Any, **gating: Any) -> tuple[np.ndarray, np.ndarray]:
        spec = MoESpec(logits.shape[1], top_k, 1, 1, selection_bias=bias is not None, **gating)
        weights = replace(random_weights(spec), selection_bias=bias)
        output = self._run(weights, (logits,), op="topk_moe")
        return np.asarray(output.ids), output.values

    def layer(self, weights: LayerWeights, x: np.ndarray) -> np.ndarray:
        return self._run(weights, (x,)).values

    def _run(self, weights: LayerWeights, inputs: Inputs, **settings: Any) -> Output:
        method = method_for(self.device.capabilities, "once")
        self.runner.load(Workload(weights.spec, "uniform", 0, method, weights))
        prepared = self.runner.prepare(Point(weights.spec, len(inputs[0]), **settings))
        prepared.feed(inputs)
        prepared.run()
        output = prepared.read()
        self.runner.release()
        return output


def run_in_engine(engine: Engine, device: Device, spec: MoESpec) -> Iterator[CaseResult]:
    """Most cases take their shape and format from `spec`. After a crash, the next case gets a new process."""
    with closing(engine.open(device, method_for(device.capabilities, "once"))) as runner:
        for case in CASES:
            if case.name in _CASES_FOR_ANY_ENGINE:
                yield _run_case(case, _EngineTrial(device, None, spec=spec, runner=runner), engine.label)


def _run_case(case: Case, trial: _EngineTrial, label: str) -> CaseResult:
    try:
        case.run(trial)
    except Unsupported as error:
        return CaseResult(case.op, case.name, label, "unavailable", str(error))
    except (WrongResult, DeviceError, ChildError) as error:
        return CaseResult(case.op, case.name, label, "fail", str(error))
    return CaseResult(case.op, case.name, label, "pass")
