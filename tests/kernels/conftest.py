from pathlib import Path

import pytest

from vklab.gpu.fragments import PLAIN_ORDER
from vklab.kernels import fragments


@pytest.fixture
def direct(device, monkeypatch):
    """For coopmat_direct and coopmat_stream: emulated fragments, where the device lacks the real ones."""
    if not device.capabilities.matrix_shapes:
        pytest.skip("the device has no f16 arithmetic")
    if not device.capabilities.fragment_order:
        plugs = (("fragments.glsl", str(Path(__file__).with_name("emulated_fragments.glsl"))),)
        monkeypatch.setattr(fragments, "PLUGS", plugs)
    return device.claiming(fragment_order=device.capabilities.fragment_order or PLAIN_ORDER)
