"""The sliders and the choices. They offer only what can be asked of the model and the device."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import ipywidgets as widgets

from vklab.gpu.adapters import adapters
from vklab.gpu.device import Device, open_device
from vklab.moe.presets import PRESETS
from vklab.ui.playground import recording
from vklab.ui.playground.inputs import Slider
from vklab.ui.playground.meter import kernels, live_source
from vklab.ui.playground.panels import kernel_name, technique
from vklab.ui.playground.settings import PEER, SLIDERS, Cell, View

CURVES, WINNER, SPEED_UP = "curves", "map of the winner", "map of the speed-up"
FIRST_MODEL, FIRST_BATCH, FIRST_TICKED = "granite-3b", 8, (PEER, "matvec", "tiled_sorted")
_HINTS = {
    "experts": "How many experts the layer has",
    "top_k": "Experts that each token takes",
    "tokens": "Tokens in one call: 1 is decoding, many is reading a prompt",
    "subgroup_size": "Lanes that work in step: 32 on NVIDIA, 32 or 64 on AMD",
}


def parts(widget: Any) -> Iterator[Any]:
    """A widget and all that it holds. ipywidgets keeps each alive until it is closed."""
    yield widget
    for part in (*getattr(widget, "children", ()), getattr(widget, "layout", None), getattr(widget, "style", None)):
        if part is not None:
            yield from parts(part)


def _offer(control: Any, options: list[Any], value: Any) -> None:
    """Take `value` if it is among the options, else the nearest number or the first name."""
    if value not in options:
        value = min(options, key=lambda each: abs(each - value)) if isinstance(value, int) else options[0]
    with control.hold_sync():
        if list(control.options) != options:
            control.options = options
        control.value = value


class Controls:
    """Calls `changed` once for each move, however many other controls have to follow it."""

    def __init__(self, device: Device, changed: Callable[[], None]) -> None:
        self._changed, self._following, self._validate = changed, False, device.validate
        self._source, self._attempt = live_source(device), 0
        self.cell: dict[str, Any] = {name: Slider(label=label, hint=_HINTS[name]) for name, label in SLIDERS.items()}
        self.cell |= {name: widgets.Dropdown(description=name) for name in ("model", "weights", "routing")}
        found = enumerate(adapters(device.validate))
        devices = [(each.capabilities.label, index) for index, each in found if not each.obstacle]
        if len(dict(devices)) < len(devices):  # two cards of one make
            devices = [(f"{index}: {label}", index) for label, index in devices]
        options = [*devices, *recording.recordings().items()]
        self.device = widgets.Dropdown(description="device", options=options, value=device.index)
        self.chart = widgets.Dropdown(description="show", options=[CURVES, WINNER, SPEED_UP])
        axes = [(label, name) for name, label in SLIDERS.items()]
        self.x = widgets.Dropdown(description="over", options=axes, value="tokens")
        self.y = widgets.Dropdown(description="and", options=axes, value="experts")
        self.again = widgets.Button(description="Measure again", tooltip="Forget the points, as after a busy spell")
        self.all = widgets.Button(description="all", tooltip="Tick every kernel, or go back to the first three")
        self.ticks: dict[str, Any] = {}
        self.tick_box = widgets.Box(_dom_classes=["vklab-ticks"])
        self.cell["tokens"].value = FIRST_BATCH
        _offer(self.cell["model"], self._source.grid["model"], FIRST_MODEL)
        self._follow(self.device)
        for control in (*self.cell.values(), self.device, self.chart, self.x, self.y):
            control.observe(lambda change: self._moved(change.owner, change.old), "value")
        for button in (self.again, self.all):
            button.on_click(self._moved)

    def view(self) -> View:
        cell = Cell(**{name: control.value for name, control in self.cell.items()})
        ticked = tuple(name for name in self._kernels if self.ticks[name].value)
        y = None if self.chart.value == CURVES else self.y.value
        return View(self._source, cell, self._kernels, ticked, self.x.value, y, self._attempt)

    def _moved(self, control: Any, old: Any = None) -> None:
        if self._following:
            return
        self._following = True
        try:
            self._follow(control, old)
        finally:
            self._following = False
        self._changed()

    def _follow(self, moved: Any, old: Any = None) -> None:
        """A new model brings its own shape and format, and a new device its own subgroup size."""
        values = {name: control.value for name, control in self.cell.items()}
        if moved is self.device:
            if isinstance(self.device.value, Path):
                self._source = recording.load(self.device.value)
            else:
                self._source = live_source(open_device(self.device.value, validate=self._validate))
            values["subgroup_size"] = self._source.native_size
            _offer(self.cell["model"], self._source.grid["model"], values["model"])
        model = PRESETS[self.cell["model"].value]
        if moved is self.cell["model"] or model.name != values["model"] or not values["weights"]:
            values |= {"weights": model.weights, "experts": model.experts, "top_k": model.top_k}
        for name in ("weights", "routing", *SLIDERS):
            options = self._source.options(name, model.name)
            most = self.cell["experts"].value
            _offer(self.cell[name], [each for each in options if name != "top_k" or each <= most], values[name])
        self.cell["subgroup_size"].notes = list(self._source.modes.values())
        if self.x.value == self.y.value:  # the two axes swap
            (self.y if moved is self.x else self.x).value = old
        self.y.layout.display = "none" if self.chart.value == CURVES else None
        self.again.disabled = not self._source.device
        self._attempt += moved is self.again
        self._follow_kernels(moved)

    def _follow_kernels(self, moved: Any) -> None:
        """A user's shader is ticked when it first appears."""
        self._kernels = kernels(self._source)
        for name, variant in self._kernels.items():
            if name not in self.ticks:
                ticked = name in FIRST_TICKED or bool(variant and variant.digest)
                label, hint = kernel_name(name), technique(variant)
                self.ticks[name] = widgets.Checkbox(ticked, description=label, tooltip=hint, indent=False)
                self.ticks[name].observe(lambda change: self._moved(change.owner), "value")
        for name, tick in self.ticks.items():
            tick.layout.display = None if name in self._kernels else "none"
        self.tick_box.children = [*self.ticks.values(), self.all]
        if moved is self.all:
            every = not all(self.ticks[name].value for name in self._kernels)
            for name in self._kernels:
                self.ticks[name].value = every or name in FIRST_TICKED
        if moved is self.chart and self.chart.value == SPEED_UP:
            self.ticks[PEER].value = True
