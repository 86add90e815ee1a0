"""Kernels that need none of vklab's includes: a user's own, and the plain one that everything else improves on."""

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
from vklab.gpu.shader import Shader
from vklab.gpu.source import Source, read_source
from vklab.gpu.steps import Dispatch
from vklab.kernels.fingerprint import fingerprint
from vklab.kernels.jobs import ProductJob, Scratch, copy_rows
from vklab.kernels.lanes import Lanes
from vklab.kernels.layout import ceil_div, padded
from vklab.kernels.planes import with_format
from vklab.kernels.product import Launch, Product, Tunables, require, require_loops
from vklab.kernels.resident import LAYOUTS
from vklab.kernels.variant import TIME_LIMIT_S, Kernel, ProductVariant, digest_of
from vklab.moe.accuracy import TOLERANCES

SHAPE = ("tokens", "top_k", "experts", "rows", "cols", "slots_per_input")  # the push constants
_SAMPLE = Product(Capabilities("any"), Lanes(32, 32), "f32", 40, 1024, 768, 97, 6)


class _Standalone(ProductVariant):
    """It only multiplies. Where a layer needs padding, biases or routing weights, further dispatches see to them."""

    fuses_glu, skips_slots, binds_weights = False, False, True
    shader: Shader

    def grid(self, shape: Any) -> Any:
        raise NotImplementedError

    def defaults(self, product: Product) -> Tunables:
        return {name: values[0] for name, values in self.tunables.items()}

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        limits, lanes = product.capabilities, product.lanes
        sizes = ", ".join(map(str, limits.native_subgroup_sizes))
        require(lanes.mode == "native", f"it runs only at the device's own subgroup sizes: {sizes}")
        shape = {name: getattr(product, name) for name in (*SHAPE, "format")}
        grid = check_grid(self.grid(SimpleNamespace(**shape, subgroup_size=lanes.hardware, **tunables)))
        require(
            max(grid[1:], default=0) <= limits.max_workgroups_yz,
            f"its grid of {grid} workgroups is over the limit of {limits.max_workgroups_yz:,} along y and z",
        )
        return Launch(grid, tunables)

    def steps(self, kernel: Kernel, job: ProductJob, scratch: Scratch) -> list[Dispatch]:
        product, x, y = kernel.product, job.input.values, job.output.values
        rows, cols, before, after = product.rows, product.cols, [], []
        if cols != padded(cols):
            x = scratch.words(f"{job.stage} input", product.input_rows * cols)
            before = [copy_rows(job.stage, job.input.values, x, product.input_rows, padded(cols), cols)]
        if rows != padded(rows) or job.biases or job.weigh_input:
            y = scratch.words(f"{job.stage} product", product.slots * rows)
            options = {"BIAS": bool(job.biases), "Bias": next(iter(job.biases), None), "Ids": job.ids}
            options |= {"WEIGH": job.weigh_input, "Shares": job.shares}
            after = [copy_rows(job.stage, y, job.output.values, product.slots, rows, padded(rows), **options)]
        offered = {name: getattr(product, name) for name in SHAPE}
        offered |= {"Weights": job.matrices[0], "Input": x, "Ids": job.ids, "Output": y}
        shader = self.shader
        if self.layout == "planes":  # so that it can use include/weights.glsl
            shader = with_format(shader, product)
            offered |= {"STEPS": product.steps, "matrices": job.matrices[0]}
        grid, size = kernel.launch.grid, product.lanes.hardware
        step = Dispatch(job.stage, shader, grid, kernel.tunables, size, offered, product.multiply_adds)
        return [*before, step, *after]


class Plain(_Standalone):
    name, main_file, layout = "plain", "matvec/plain.comp", "f32"
    technique = "As one would first write it: an invocation for each output, on weights dequantized to f32 beforehand."
    tunables = {"WORKGROUP": (64, 32, 128, 256)}
    shader = Shader(main_file)

    def grid(self, shape: Any) -> Any:
        return ceil_div(shape.rows, shape.WORKGROUP), shape.tokens * shape.top_k

    def launch(self, product: Product, tunables: Tunables) -> Launch:
        require_loops(product.capabilities, product.cols, self.name)
        return super().launch(product, tunables)


class Variant(_Standalone):
    """A mul_mat_id kernel of your own, from scratch. Give it as `variant=`, or as a side of `compare`.

    The shader declares, by name, what it uses of the blocks `Weights`, `Input`, `Ids` and `Output` and of the uint push
    constants `tokens`, `top_k`, `experts`, `rows`, `cols` and `slots_per_input`. docs/workbench.md says what they hold.
    In a layer it serves gate, up and down in turn.

    Args:
        glsl: Text or a path. It may include files beside it. All are read now.
        grid: From `p` to one to three workgroup counts. `p` has the push constants, the tunables, `format` and
            `subgroup_size` as attributes. It may raise `Unsupported` for a shape that the shader cannot do.
        tunables: The values to try for specialization constants. The first is the default.
        layout: What `Weights` holds: "gguf" as a GGUF file stores it, "f32" dequantized, or vklab's repacked "planes".
        operands: "f16" if it multiplies 16-bit numbers, which allows an error of 2e-3 in place of 1e-5.
            "int8" allows 3e-2, and must then be part of the name.
        time_limit_s: For each compilation, creation of pipelines and submission, while it is measured.
    """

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
        self.name, self.technique = check_name(name), "Your own, from scratch."
        self.source = glsl if isinstance(glsl, Source) else read_source("glsl", glsl)
        if not callable(grid):
            raise TypeError(f"grid must be a function, such as lambda p: (p.rows, p.tokens * p.top_k), not {grid!r}")
        if not isinstance(tunables := {} if tunables is None else tunables, Mapping):
            raise TypeError(f"tunables must map names of constants to their values, not {tunables!r}")
        check_choice("layout", layout, LAYOUTS)
        check_choice("operands", operands, TOLERANCES)
        if operands == "int8" and "int8" not in name:
            raise ValueError(f"a kernel with int8 operands must say so in its name, such as {name + '_int8'!r}")
        self.shader, self.grid_function, self.layout, self.operands = Shader.of(self.source), grid, layout, operands
        self.tunables = {constant: _choices(constant, values) for constant, values in tunables.items()}
        self.time_limit_s = check_float("time_limit_s", time_limit_s, above=0)
        self._sample_grid = None
        with suppress(Unsupported):  # a mistake in `grid` shows now
            self._sample_grid = self.launch(_SAMPLE, self.defaults(_SAMPLE)).grid
        self._unique_id = uuid.uuid4().hex

    @property
    def digest(self) -> str:  # type: ignore[override]
        """Computed each time, since `grid` may read a global that has changed since."""
        grid = fingerprint(self.grid_function) or self._unique_id
        texts = dict(self.source.files).values()
        return digest_of(*texts, grid, self._sample_grid, self.tunables, self.layout, self.operands)

    def grid(self, shape: Any) -> Any:
        return self.grid_function(shape)


def check_name(name: Any) -> str:
    if not (isinstance(name, str) and re.fullmatch(r"[\w.+-]{1,60}", name)):
        raise ValueError(f"name must be up to 60 letters, digits and _.+-, not {name!r}")
    return name


def _choices(name: Any, values: Any) -> tuple[Any, ...]:
    if not (isinstance(name, str) and name.isidentifier()) or name in (*SHAPE, "format", "subgroup_size"):
        raise ValueError(f"a tunable must be named after a specialization constant of the shader, not {name!r}")
    choices = list(values) if isinstance(values, Iterable) else [values]
    if not choices or not all(isinstance(each, Real) for each in choices):
        raise ValueError(f"the tunable {name} must have one number or more, not {values!r}")
    return tuple(dict.fromkeys(np.asarray(each).item() for each in choices))
