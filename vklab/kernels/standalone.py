"""Kernels that need none of vklab's includes: a user's own, and the plain one that everything else improves on.

Such a kernel only multiplies. It takes its weights as a storage block, whose size is limited, and is never given an id
of −1. Where a layer needs padding, biases or routing weights, further dispatches see to them.
"""

import re
import uuid
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from numbers import Real
from types import SimpleNamespace
from typing import Any

import numpy as np

from vklab.arguments import check_choice, check_float
from vklab.errors import Unsupported
from vklab.files import FilePath
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import check_grid
from vklab.gpu.shader import Shader, Source, read_source
from vklab.gpu.steps import Dispatch
from vklab.kernels.fingerprint import fingerprint
from vklab.kernels.jobs import ProductJob, Scratch, copy_rows
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import with_format
from vklab.kernels.product import Launch, Product, require, require_loops
from vklab.kernels.resident import LAYOUTS
from vklab.kernels.variant import TIME_LIMIT_S, Kernel, ProductVariant, digest_of
from vklab.moe.accuracy import TOLERANCES

_PUSH_CONSTANTS = ("tokens", "top_k", "experts", "rows", "cols", "slots_per_input")
_SAMPLE = Product(Capabilities("any"), Lanes(32, 32), "f32", experts=40, rows=1024, cols=768, tokens=97, top_k=6)


class _Standalone(ProductVariant):
    """Its tunables are the shader's specialization constants, and the first value of each is the default."""

    is_standalone = True
    shader: Shader

    def grid(self, shape: Any) -> Any:
        raise NotImplementedError

    def require(self, product: Product) -> None:
        sizes = ", ".join(map(str, product.capabilities.native_subgroup_sizes))
        require(product.lanes.mode == "native", f"it runs only at the device's own subgroup sizes: {sizes}")

    def defaults(self, product: Product) -> SimpleNamespace:
        return SimpleNamespace(**{name: values[0] for name, values in self.tunables.items()})

    def launch(self, product: Product, choices: SimpleNamespace) -> Launch:
        shape = SimpleNamespace(
            **_push_constants(product), format=product.format, subgroup_size=product.lanes.hardware, **vars(choices)
        )
        grid = check_grid(self.grid(shape))
        limit = product.capabilities.max_workgroups_yz
        require(
            max(grid[1:], default=0) <= limit,
            f"its grid of {grid} workgroups is over the limit of {limit:,} along y and z",
        )
        return Launch(self.shader, grid, vars(choices))

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        product = kernel.product
        before, x = _unpad_input(product, job, scratch)
        after, y = _finish_output(product, job, scratch)
        shader = self.shader
        offered = {**_push_constants(product), "Weights": job.matrices[0], "Input": x, "Ids": job.ids, "Output": y}
        if self.layout == "planes":  # so that it can use include/weights.glsl
            shader = with_format(shader, product)
            offered |= {"STEPS": product.steps, "matrices": job.matrices[0]}
        step = Dispatch(
            job.stage,
            shader,
            kernel.launch.grid,
            kernel.launch.constants,
            subgroup_size=product.lanes.hardware,
            offered=offered,
            work=product.multiply_adds,
        )
        return [*before, step, *after]


def _push_constants(product: Product) -> dict[str, int]:
    return {name: getattr(product, name) for name in _PUSH_CONSTANTS}


def _unpad_input(product: Product, job: ProductJob, scratch: Scratch) -> tuple[list[Dispatch], Any]:
    """The steps before the kernel, and the buffer that it reads."""
    cols = product.cols
    if cols == padded(cols):
        return [], job.input.values
    x = scratch.words(f"{job.stage} input", product.input_rows * cols)
    return [copy_rows(job.stage, job.input.values, x, product.input_rows, padded(cols), cols)], x


def _finish_output(product: Product, job: ProductJob, scratch: Scratch) -> tuple[list[Dispatch], Any]:
    """The steps after the kernel, and the buffer that it writes."""
    rows = product.rows
    if rows == padded(rows) and not job.biases and not job.weigh_input:
        return [], job.output.values
    y = scratch.words(f"{job.stage} product", product.slots * rows)
    options = {
        "BIAS": bool(job.biases),
        "WEIGH": job.weigh_input,
        "Bias": job.biases[0] if job.biases else None,
        "Ids": job.ids,
        "Shares": job.shares,
    }
    return [copy_rows(job.stage, y, job.output.values, product.slots, rows, padded(rows), **options)], y


class Plain(_Standalone):
    name = "plain"
    technique = "As one would first write it: an invocation for each output, on weights dequantized to f32 beforehand."
    main_file = "matvec/plain.comp"
    tunables = {"WORKGROUP": (64, 32, 128, 256)}
    layout = "f32"
    shader = Shader(main_file)

    def require(self, product: Product) -> None:
        require_loops(product.capabilities, product.cols, self.name)
        super().require(product)

    def grid(self, shape: Any) -> Any:
        return ceil_div(shape.rows, shape.WORKGROUP), shape.tokens * shape.top_k


class Variant(_Standalone):
    """A mul_mat_id kernel of your own, from scratch. Give it as `variant=`, or as a side of `compare`.

    The shader declares, by name, what it uses of the blocks `Weights`, `Input`, `Ids` and `Output` and of the uint push
    constants `tokens`, `top_k`, `experts`, `rows`, `cols` and `slots_per_input`. docs/workbench.md says what they hold.
    In a layer it serves gate, up and down in turn.

    Args:
        name: What results and charts call it: up to 60 letters, digits and _.+-.
        glsl: Text or a path. It may include files beside it. All are read now.
        grid: From `p` to one to three workgroup counts. `p` has the push constants, the tunables, `format` and
            `subgroup_size` as attributes. It may raise `Unsupported` for a shape that the shader cannot do. Its code
            and the variables that it reads are part of the kernel's identity: change one, and it is measured afresh.
        tunables: The values to try for specialization constants. The first is the default.
        layout: What `Weights` holds: "gguf" as a GGUF file stores it, "f32" dequantized, or vklab's repacked "planes".
        operands: "f16" if it multiplies 16-bit numbers, which allows an error of 2e-3 in place of 1e-5.
            "int8" allows 3e-2, and must then be part of the name.
        time_limit_s: For each compilation, creation of pipelines and submission, while it is measured.
    """

    technique = "Your own, from scratch."
    main_file = "shader"

    def __init__(
        self,
        name: str,
        glsl: FilePath | Source,
        grid: Callable[[Any], Any],
        tunables: Mapping[str, Any] | None = None,
        *,
        layout: str = "gguf",
        operands: str = "f32",
        time_limit_s: float = TIME_LIMIT_S,
    ) -> None:
        self.name = check_name(name)
        self.source = glsl if isinstance(glsl, Source) else read_source("glsl", glsl)
        if not callable(grid):
            raise TypeError(f"grid must be a function, such as lambda p: (p.rows, p.tokens * p.top_k), not {grid!r}")
        check_choice("layout", layout, LAYOUTS)
        check_choice("operands", operands, TOLERANCES)
        if operands == "int8" and "int8" not in name:
            raise ValueError(f"a kernel with int8 operands must say so in its name, such as {name + '_int8'!r}")
        self.shader = Shader.of(self.source)
        self.grid_function = grid
        self.tunables = _check_tunables(tunables)
        self.layout = layout
        self.operands = operands
        self.time_limit_s = check_float("time_limit_s", time_limit_s, above=0)
        self._unique_id = uuid.uuid4().hex  # stands in for a grid that has no fingerprint
        self._sample_grid = None
        with suppress(Unsupported):  # any other mistake in `grid` shows now
            self._sample_grid = self.launch(_SAMPLE, self.defaults(_SAMPLE)).grid

    @property
    def digest(self) -> str:
        """Computed each time, since `grid` may read a global that has changed."""
        grid = fingerprint(self.grid_function) or self._unique_id
        texts = dict(self.source.files).values()
        return digest_of(*texts, grid, self._sample_grid, self.tunables, self.layout, self.operands)

    def grid(self, shape: Any) -> Any:
        return self.grid_function(shape)


def check_name(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.+-]{1,60}", name)):
        raise ValueError(f"name must be up to 60 letters, digits and _.+-, not {name!r}")
    return name


def _check_tunables(tunables: Any) -> dict[str, tuple[Any, ...]]:
    if tunables is None:
        return {}
    if not isinstance(tunables, Mapping):
        raise TypeError(f"tunables must map names of constants to their values, not {tunables!r}")
    return {name: _check_values(name, values) for name, values in tunables.items()}


def _check_values(name: Any, values: Any) -> tuple[Any, ...]:
    """One tunable's values, as distinct Python numbers."""
    is_taken = name in (*_PUSH_CONSTANTS, "format", "subgroup_size")
    if not isinstance(name, str) or not name.isidentifier() or is_taken:
        raise ValueError(f"a tunable must be named after a specialization constant of the shader, not {name!r}")
    choices = list(values) if isinstance(values, Iterable) else [values]
    if not choices or not all(isinstance(each, Real) for each in choices):
        raise ValueError(f"the tunable {name} must have one number or more, not {values!r}")
    return tuple(dict.fromkeys(np.asarray(each).item() for each in choices))
