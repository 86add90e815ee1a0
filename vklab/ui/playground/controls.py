"""The sliders and the choices. They offer only what can be asked of the model and the device."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import ipywidgets as widgets
import traitlets

from vklab.gpu.adapters import adapters
from vklab.gpu.device import Device, open_device
from vklab.kernels.names import is_user_shader
from vklab.moe.presets import PRESETS
from vklab.ui.palette import colour, colours_of
from vklab.ui.playground import recording
from vklab.ui.playground.meter import kernels, live_origin
from vklab.ui.playground.settings import FIRST_BATCH, FIRST_TICKED, SLIDERS, Cell, View
from vklab.ui.playground.texts import legend_entry, technique
from vklab.ui.view import Shared

CURVES = "curves"
WINNER = "map of the winner"
SPEED_UP = "map of the speed-up"
_FIRST_MODEL = "granite-3b"
_HINTS = {
    "experts": "How many experts the layer has",
    "top_k": "Experts that each token takes",
    "tokens": "Tokens in one call: 1 is decoding, many is reading a prompt",
    "subgroup_size": "Lanes that work in step: 32 on NVIDIA, 32 or 64 on AMD",
}


class Slider(Shared):
    """Steps through `options`. A number that is typed beside it goes to the nearest of them. slider.js draws it."""

    label = traitlets.Unicode().tag(sync=True)
    hint = traitlets.Unicode().tag(sync=True)
    value = traitlets.Int().tag(sync=True)
    options = traitlets.List(traitlets.Int()).tag(sync=True)
    notes = traitlets.List(traitlets.Unicode()).tag(sync=True)  # a word beside each option


def _offer(control: Any, options: list[Any], value: Any) -> None:
    """Take `value` if it is among the options, else the nearest number or the first name."""
    if value not in options:
        value = min(options, key=lambda each: abs(each - value)) if isinstance(value, int) else options[0]
    with control.hold_sync():
        if list(control.options) != options:
            control.options = options
        control.value = value


def _device_options(validate: bool) -> list[tuple[str, int]]:
    """Each usable device's label and index."""
    labels = {index: each.capabilities.label for index, each in enumerate(adapters(validate)) if not each.obstacle}
    if len(set(labels.values())) < len(labels):  # two cards of one make
        return [(f"{index}: {label}", index) for index, label in labels.items()]
    return [(label, index) for index, label in labels.items()]


class Controls:
    """Calls `changed` once for each move, however many other controls have to follow it.

    With no `device`, only the recordings are offered.
    """

    def __init__(self, device: Device | None, changed: Callable[[], None]) -> None:
        self._changed = changed
        self._validate = bool(device and device.validate)
        self._attempt = 0
        self._is_following = False

        self.cell: dict[str, Any] = {name: Slider(label=label, hint=_HINTS[name]) for name, label in SLIDERS.items()}
        self.cell |= {name: widgets.Dropdown(description=name) for name in ("model", "weights", "routing")}
        recordings = recording.recordings()
        devices = _device_options(self._validate) if device else []
        first = device.index if device else recordings[recording.H100]
        self.device = widgets.Dropdown(description="device", options=[*devices, *recordings.items()], value=first)
        self.chart = widgets.Dropdown(description="show")
        axes = [(label, name) for name, label in SLIDERS.items()]
        self.x = widgets.Dropdown(description="over", options=axes, value="tokens")
        self.y = widgets.Dropdown(description="and", options=axes, value="experts")
        self.again = widgets.Button(description="Measure again", tooltip="Forget the points, as after a busy spell")
        self.all = widgets.Button(description="all", tooltip="Tick every kernel, or go back to the first few")
        self.ticks: dict[str, Any] = {}
        self.tick_box = widgets.Box(_dom_classes=["vklab-ticks"])

        self.cell["tokens"].value = FIRST_BATCH
        self._follow(self.device)
        for control in (*self.cell.values(), self.device, self.chart, self.x, self.y):
            self._listen_to(control)
        for button in (self.again, self.all):
            button.on_click(self._moved)

    def view(self) -> View:
        cell = Cell(**{name: control.value for name, control in self.cell.items()})
        ticked = tuple(name for name in self._kernels if self.ticks[name].value)
        y = None if self.chart.value == CURVES else self.y.value
        return View(self._origin, cell, self._kernels, ticked, self.x.value, y, self._attempt)

    def _listen_to(self, control: Any) -> None:
        control.observe(lambda change: self._moved(change.owner, change.old), "value")

    def _moved(self, control: Any, old_value: Any = None) -> None:
        if self._is_following:
            return
        self._is_following = True
        try:
            self._follow(control, old_value)
        finally:
            self._is_following = False
        self._changed()

    def _follow(self, moved: Any, old_value: Any = None) -> None:
        """Bring the other controls into line with the one that has moved."""
        if moved is self.device:
            self._change_origin()
        if moved is self.again:
            self._attempt += 1
        self._follow_cell(moved)
        self._follow_axes(moved, old_value)
        self._follow_kernels(moved)
        self._label_ticks()

    def _change_origin(self) -> None:
        if isinstance(self.device.value, Path):
            self._origin = recording.load(self.device.value)
        else:
            self._origin = live_origin(open_device(self.device.value, validate=self._validate))
        self.again.disabled = not self._origin.device
        _offer(self.chart, [CURVES, WINNER, SPEED_UP] if self._origin.peers else [CURVES, WINNER], self.chart.value)

    def _follow_cell(self, moved: Any) -> None:
        """A new model brings its own shape and format, and a new device its own subgroup size."""
        values = {name: control.value for name, control in self.cell.items()}
        if moved is self.device:
            values["subgroup_size"] = self._origin.native_size
            _offer(self.cell["model"], self._origin.grid["model"], values["model"] or _FIRST_MODEL)
        model = PRESETS[self.cell["model"].value]
        if moved is self.cell["model"] or model.name != values["model"]:
            values |= {"weights": model.weights, "experts": model.experts, "top_k": model.top_k}
        for name in ("weights", "routing", *SLIDERS):
            options = self._origin.options(name, model.name)
            if name == "top_k":
                options = [top_k for top_k in options if top_k <= self.cell["experts"].value]
            _offer(self.cell[name], options, values[name])
        self.cell["subgroup_size"].notes = list(self._origin.modes.values())

    def _follow_axes(self, moved: Any, old_value: Any) -> None:
        if self.x.value == self.y.value:  # the two axes swap
            other = self.y if moved is self.x else self.x
            other.value = old_value
        self.y.layout.display = "none" if self.chart.value == CURVES else None

    def _follow_kernels(self, moved: Any) -> None:
        """A user's shader is ticked when it first appears."""
        self._kernels = kernels(self._origin)
        first_ticked = (*self._origin.peers, *FIRST_TICKED)
        for name, variant in self._kernels.items():
            if name not in self.ticks:
                is_ticked = name in first_ticked or (variant is not None and is_user_shader(variant))
                hint = technique(name, variant)
                self.ticks[name] = widgets.Checkbox(is_ticked, tooltip=hint, indent=False, description_allow_html=True)
                self._listen_to(self.ticks[name])
        for name, tick in self.ticks.items():
            tick.layout.display = None if name in self._kernels else "none"
        self.tick_box.children = [*self.ticks.values(), self.all]
        if moved is self.all:
            were_all_ticked = all(self.ticks[name].value for name in self._kernels)
            to_tick = first_ticked if were_all_ticked else self._kernels
            for name in self._kernels:
                self.ticks[name].value = name in to_tick
        if moved is self.chart and self.chart.value == SPEED_UP:
            self.ticks[self._origin.peers[0]].value = True

    def _label_ticks(self) -> None:
        """A user's shader takes a spare colour, which depends on the others on show."""
        colours = colours_of(self.view().shown)
        for name, tick in self.ticks.items():
            tick.description = legend_entry(name, colours.get(name, colour(name)))
