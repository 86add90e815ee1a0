"""The switch between this device and the recordings of an H100, and the panels that follow it."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import pandas as pd
from ipywidgets import ToggleButtons, Widget

import vklab
from lessons.drawing import Part
from lessons.verdicts import noise_warning
from vklab.ui import Panel

DATA = Path(__file__).parents[1] / "data"
LIVE = "this device"
RECORDED = "recorded on an H100"
_RECORDED_ON_LAVAPIPE = {"ballot_traces"}  # it has no times, so any device gives the same trace

Draw = Callable[..., Iterable[Part]]


class Experiment:
    """A function from a device to a table. It is small on a CPU, and at a real model's size on a GPU."""

    def __init__(self, function: Callable[[vklab.Device], pd.DataFrame]) -> None:
        self.function = function
        self.name = function.__name__
        self._measured: pd.DataFrame | None = None

    def measured(self, device: vklab.Device) -> pd.DataFrame:
        """Its table on this device. It runs only the first time."""
        if self._measured is None:
            self._measured = self.function(device).reset_index(drop=True)
        return self._measured.copy()

    def recorded(self) -> pd.DataFrame:
        """The table that `vklab record` got from it. Its `device` column says where."""
        device = "llvmpipe" if self.name in _RECORDED_ON_LAVAPIPE else "h100"
        path = DATA / f"{device}-{self.name}.csv"
        if not path.is_file():
            raise vklab.Unsupported(f"**There is no recording of this experiment:** data/{path.name} is missing.")
        return vklab.load_recording(path)


class Lesson:
    """A notebook's device, its experiments, and the switch above their figures.

    Args:
        device: A `vklab.Device`, an index or part of a name. The default is the best that there is.

    Attributes:
        device: None on a machine without Vulkan, where the switch offers only the recordings.
        experiments: By name. `vklab record` finds them here.
    """

    def __init__(self, device: vklab.Device | int | str | None = None) -> None:
        self.device = _open_or_explain(device)
        self.experiments: dict[str, Experiment] = {}
        origins = [LIVE, RECORDED] if self.device else [RECORDED]
        self.switch = ToggleButtons(options=origins, style={"button_width": "13.5em"})
        if os.environ.get("VKLAB_PUBLISH"):  # the figures that are stored in the notebooks show the recordings
            self.switch.value = RECORDED

    def experiment(self, function: Callable[[vklab.Device], pd.DataFrame]) -> Experiment:
        """A decorator. The function runs when a figure first needs its table."""
        self.experiments[function.__name__] = Experiment(function)
        return self.experiments[function.__name__]

    def show(self, draw: Draw, experiment: Experiment, **controls: Widget) -> Panel:
        """Show what `draw(table, **values)` yields, under the switch and the controls."""

        def draw_labelled(origin: str, **values: Any) -> Iterator[Part]:
            if self.device and origin == LIVE:
                table = experiment.measured(self.device)
                yield _live_label(self.device)
            else:
                table = experiment.recorded()
                yield f"Figures: **{table['device'].iloc[0]}**."
            yield from noise_warning(table)
            yield from draw(table, **values)

        return Panel(draw_labelled, origin=self.switch, **controls)

    def live(self, draw: Draw) -> Panel:
        """Show what `draw(device)` yields. This is for a cell that has no recording."""

        def draw_labelled() -> Iterator[Part]:
            if self.device is None:
                yield "This cell needs a Vulkan device."
                return
            yield _live_label(self.device)
            yield from draw(self.device)

        return Panel(draw_labelled)


def _open_or_explain(choice: vklab.Device | int | str | None) -> vklab.Device | None:
    try:
        return vklab.open_device(choice)
    except vklab.Unsupported as reason:
        print(f"There is no Vulkan device here, so this lesson shows the recordings of an H100.\n{reason}")
        return None


def _live_label(device: vklab.Device) -> str:
    label = f"Figures: **{device.capabilities.label}**."
    if device.capabilities.on_cpu:
        return f"{label} A CPU runs small shapes, and its times say nothing about a GPU."
    return label
