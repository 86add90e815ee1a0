"""The recipe for adding a variant, as docs/architecture.md gives it."""

import re
from pathlib import Path

import numpy as np
import pytest

import vklab
from tests.helpers import relative_error
from vklab.kernels import plan
from vklab.kernels.names import VARIANTS

PAGE = Path(__file__).parents[2] / "docs/architecture.md"
SPEC = vklab.MoESpec(4, 2, 96, 64, "q8_0")


@pytest.fixture
def mine():
    section = PAGE.read_text(encoding="utf-8").partition("## Adding a variant")[2]
    namespace = {"__name__": __name__}
    exec(re.search(r"```python\n(.*?)```", section, re.DOTALL)[1], namespace)
    return namespace["Mine"]()


def test_it_is_checked_and_timed_with_each_of_its_tunables(device, mine):
    table = vklab.sweep(SPEC, 3, variant=mine, tunables={"workgroup": [64, 128]}, quick=True, device=device)
    assert list(table.status) == ["ok", "ok"] and set(table.variant) == {"mine"}


def test_once_it_is_listed_the_plan_picks_it_by_its_pace(device, mine, monkeypatch):
    monkeypatch.setattr(plan, "VARIANTS", {**VARIANTS, mine.name: mine})
    layer = vklab.MoELayer.random(SPEC, device=device)
    x = np.random.default_rng(0).standard_normal((1, 96))
    assert vklab.explain(layer, 1).variant == "mine"
    assert relative_error(layer(x), layer.reference(x)) < 1e-5
