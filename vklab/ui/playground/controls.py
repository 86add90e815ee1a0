"""The sliders and the choices. They offer only what can be asked of the model and the device."""

from collections.abc import Callable
from typing import Any

import ipywidgets as widgets

from vklab.gpu.adapters import adapters
from vklab.gpu.capabilities import Capabilities
from vklab.gpu.device import Device, open_device
from vklab.kernels.lanes import choose_lanes, possible_sizes
from vklab.moe.presets import PRESETS
from vklab.moe.routing import PATTERNS
from vklab.ui.playground.settings import Budget, Settings, formats_for

FIRST_MODEL, FIRST_BATCH = "granite-1b", 8
MOST_TOP_K = 16
EXPERT_COUNTS = sorted({2, 4, *(spec.experts for spec in PRESETS.values())})
_SETTINGS = ("model", "weights", "routing", "experts", "top_k", "tokens", "subgroup_size", "with_peer")
_ROUTINGS = {"zipf": "zipf: a few favourites", "hot": "hot: all take expert 0"}


def subgroup_options(capabilities: Capabilities) -> list[tuple[str, int]]:
    return [(f"{size} {choose_lanes(capabilities, size).mode}", size) for size in possible_sizes(capabilities)]


class Controls:
    """Calls `changed` once for each move, however many other controls have to follow it."""

    def __init__(self, device: Device, changed: Callable[[], None]) -> None:
        self._device, self._changed, self._following = device, changed, False

        def make(kind: type, label: str, tooltip: str, **options: Any) -> Any:
            layout, style = {"width": "auto"}, {"description_width": "62px"}
            return kind(description=label, tooltip=tooltip, layout=layout, style=style, **options)

        def slider(label: str, tooltip: str, options: list[int]) -> Any:
            return make(widgets.SelectionSlider, label, tooltip, options=options, continuous_update=False)

        self.experts = slider("experts", "How many experts the layer has", EXPERT_COUNTS)
        self.tokens = slider("batch", "Tokens in one call: 1 is decoding, many is reading a prompt", [FIRST_BATCH])
        self.subgroup_size = slider("subgroup", "Lanes that work in step: 32 on NVIDIA, 32 or 64 on AMD", [0])
        self.top_k = make(widgets.IntSlider, "top k", "Experts that each token takes", min=1, continuous_update=False)
        self.model = make(
            widgets.Dropdown, "model", "Sets the layer's shape", options=PRESETS.keys(), value=FIRST_MODEL
        )
        self.weights = make(widgets.Dropdown, "weights", "The experts' format")
        routings = [(_ROUTINGS.get(name, name), name) for name in PATTERNS]
        self.routing = make(widgets.Dropdown, "routing", "How evenly tokens spread over experts", options=routings)
        found = enumerate(adapters(device.validate))
        devices = [(each.capabilities.label, index) for index, each in found if not each.obstacle]
        self.device = make(widgets.Dropdown, "device", "Where it runs", options=devices, value=device.index)
        self.with_peer = widgets.Checkbox(True, description="llama.cpp", indent=False, layout={"width": "auto"})
        self._follow_device()
        self._follow_model()
        for name in (*_SETTINGS, "device"):
            getattr(self, name).observe(self._moved, "value")

    def settings(self) -> Settings:
        return Settings(self._device, **{name: getattr(self, name).value for name in _SETTINGS})

    def _moved(self, change: Any) -> None:
        if self._following:
            return
        self._following = True
        try:
            if change.owner is self.device:
                self._device = open_device(self.device.value, validate=self._device.validate)
                self._follow_device()
            if change.owner is self.model:
                self._follow_model()
            self.top_k.max = min(MOST_TOP_K, self.experts.value)
        finally:
            self._following = False
        self._changed()

    def _follow_device(self) -> None:
        capabilities, tokens = self._device.capabilities, self.tokens.value
        self.tokens.options = Budget.of(capabilities).batches
        self.tokens.value = min(tokens, self.tokens.options[-1])
        self.subgroup_size.options = subgroup_options(capabilities)
        self.subgroup_size.value = capabilities.subgroup_size

    def _follow_model(self) -> None:
        spec = PRESETS[self.model.value]
        self.weights.options = formats_for(spec.name)
        self.top_k.max = min(MOST_TOP_K, spec.experts)
        self.weights.value, self.experts.value, self.top_k.value = spec.weights, spec.experts, spec.top_k
