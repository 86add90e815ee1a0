"""`vklab.compare`: find out what kind its two sides are, have them compared, and present the outcome.

bench/compare.py times live sides, results/ pairs and judges rows, and an engine brings whole models and the output of
its own benchmarks.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pandas as pd

from vklab.arguments import check_int
from vklab.bench.compare import LiveSide, compare_live, find_live_side, make_cases, make_fair
from vklab.bench.engine import ENGINES, Engine, is_engine
from vklab.files import FilePath, check_path
from vklab.gpu.device import DeviceChoice, open_device
from vklab.kernels.layer import MoELayer
from vklab.kernels.names import named
from vklab.kernels.variant import BaseVariant
from vklab.moe.spec import MoESpec
from vklab.results.comparison import compare_measurements
from vklab.results.files import is_results_file, load_results
from vklab.results.markdown import to_markdown
from vklab.results.pairing import SavedSide
from vklab.results.saved import saved_measurements
from vklab.results.table import check_table

if TYPE_CHECKING:
    import altair as alt

ROUNDS = 12
FEW_ROUNDS = 6  # for a whole model and for edited shaders, whose rounds are slow

SideChoice = FilePath | pd.DataFrame | BaseVariant | Engine


@dataclass(frozen=True, repr=False, eq=False)
class Comparison:
    """What `compare` returns. It prints as its Markdown, and a notebook shows that and the chart.

    Attributes:
        table: A row for each case. `speedup` is `before_us` ÷ `after_us`, so above 1 is faster.
        names: Of the two sides.
        rounds: None for saved results.
    """

    table: pd.DataFrame
    names: tuple[str, str]
    rounds: int | None = None

    @property
    def markdown(self) -> str:
        """Ready to paste into a pull request."""
        return to_markdown(self.table, self.names, self.rounds)

    def chart(self) -> "alt.LayerChart":
        """Each speed-up with its interval, as an altair chart. A row without one shows only its verdict."""
        from vklab.ui.comparison.chart import speedups  # altair is slow to load, and the table does without it

        return speedups(self.table, self.names)

    def __repr__(self) -> str:
        return self.markdown

    def _ipython_display_(self) -> None:
        from IPython.display import Markdown, display

        from vklab.ui.charts import show

        display(Markdown(self.markdown), show(self.chart()))


def compare(
    before: SideChoice,
    after: SideChoice | None = None,
    presets: str | MoESpec | MoELayer | Iterable[str | MoESpec | MoELayer] | None = None,
    tokens: int | Iterable[int] | None = None,
    *,
    rounds: int | None = None,
    model: FilePath | MoESpec | None = None,
    llama_bench: str | Sequence[str] | None = None,
    progress: bool = True,
    device: DeviceChoice = None,
    **settings: Any,
) -> Comparison:
    """Is `after` faster than `before`?

    Live sides are checked and timed in turns; one that crashes or is wrong becomes a row that says so. Saved sides
    need no device, and take no further argument.

    Args:
        before: A live side: a `Ggml`, a folder with a build of it, "ggml" for the installed one, a variant or a router
            or its name, or "vklab" for the plan's choice. Or a saved one: a file or a table of results, or
            llama-bench's output as a file, as text or from `read_bench`.
        after: The other side, of the same kind. None if `before` is output of llama-bench that has both sides.
        presets: The layers to run, as names, specs or layers. The default suits the device.
        tokens: The batch sizes. The default suits the device.
        rounds: How often each side is timed, from 3 to 1,000. By default 12, or 6 for a model or edited shaders.
        model: A GGUF file, or a preset or a spec to write a stand-in for. Two builds of llama.cpp then run their own
            llama-bench on it, in place of single layers.
        llama_bench: With `model`, llama-bench's own options, such as "-fa 1 -p 2048".
        progress: Whether to show a progress bar.
        device: A `Device`, an index or part of a name. By default the best GPU, else lavapipe.
        **settings: Those of `sweep` that do not choose a kernel, such as `op`, `weights`, `routing` or `clock`.

    Returns:
        An outcome with `table`, `markdown` and `chart()`.

    Raises:
        ValueError: Among other things, if it is ambiguous which saved rows go together.
    """
    if model is None and llama_bench is not None:
        raise ValueError("llama_bench needs a model")
    first, second = _find_sides(before, after)
    names = (first.name, second.name)
    for_layers = {"presets": presets, "tokens": tokens, **settings}

    if isinstance(first, SavedSide) and isinstance(second, SavedSide):
        for_live_sides = {**for_layers, "rounds": rounds, "device": device, "model": model}
        _refuse(for_live_sides, "is for live sides; saved ones are compared whole")
        return Comparison(compare_measurements(first.measurements, second.measurements), names)
    if isinstance(first, SavedSide) or isinstance(second, SavedSide):
        raise ValueError("before and after must both be saved results, or neither: save a sweep of the other side")

    has_edits = first.engine.has_edits or second.engine.has_edits
    if rounds is None:
        rounds = FEW_ROUNDS if has_edits or model is not None else ROUNDS
    rounds = check_int("rounds", rounds, 3, 1000)
    first, second = make_fair(first, second)
    device = open_device(device)

    if model is not None:
        _refuse(for_layers, "is for a single layer. For a model, give llama-bench's own options")
        table = first.engine.compare_models(second.engine, model, llama_bench or (), rounds, device, progress)
    else:
        timing = {name: value for name, value in settings.items() if name in ("cache", "clock") and value}
        axes = {name: value for name, value in settings.items() if name not in ("cache", "clock")}
        cases = make_cases(presets, tokens, axes, device.capabilities, "edit" if has_edits else "compare")
        table = compare_live([first, second], cases, rounds, device, progress, timing)
    return Comparison(table, names, rounds)


def _refuse(arguments: Mapping[str, Any], reason: str) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"{name} {reason}")


def _find_sides(before: Any, after: Any) -> Sequence[LiveSide | SavedSide]:
    if after is not None:
        return [*_find("before", before, count=1), *_find("after", after, count=1)]
    sides = _find("before", before, count=2)
    if len(sides) != 2:
        raise ValueError("after is missing; only llama-bench's output can hold both sides")
    return sides


def _find(role: str, given: Any, count: int) -> Sequence[LiveSide | SavedSide]:
    """What an argument stands for. A benchmark's output gives `count` sides, and anything else one."""
    if isinstance(given, pd.DataFrame):
        return _read_output(given, count) or [_from_table(role, "a table", given)]
    if isinstance(given, str) and "\n" in given:
        pasted = _read_output(given, count)
        if pasted:
            return pasted
    names = [*ENGINES, *named()]
    if not isinstance(given, BaseVariant | Engine) and given not in names:  # a name is looked up before a path
        path = check_path(role, given)
        if path.is_file():
            return _from_file(role, given, count)
        may_be_a_build = given != "" and (isinstance(given, str) or path.is_dir())
        if not (may_be_a_build and is_engine(given)):
            raise ValueError(
                f"{role} must be a folder with a build, a file of results, or one of {', '.join(names)}; "
                f"{os.fspath(given)!r} is none of these"
            )
    return [find_live_side(role, given)]


def _from_table(role: str, name: str, table: pd.DataFrame) -> SavedSide:
    return SavedSide(name, saved_measurements(role, check_table(role, table)))


def _from_file(role: str, path: FilePath, count: int) -> list[SavedSide]:
    if not is_results_file(check_path(role, path)):
        sides = _read_output(path, count)
        if sides:
            return sides
    return [_from_table(role, os.fspath(path), load_results(path))]


def _read_output(given: FilePath | pd.DataFrame, count: int) -> list[SavedSide]:
    for engine in ENGINES.values():
        sides = engine.read_output(given, count)
        if sides:
            return sides
    return []
