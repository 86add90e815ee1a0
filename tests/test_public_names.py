"""The package's names: each public call documents its arguments, and no two classes can be taken for each other."""

import ast
import inspect
import re
from collections import defaultdict
from pathlib import Path

import pytest

import vklab
from vklab import policies, ui
from vklab.ui import charts, timeline, workbench

# These classes also have methods for vklab's own use, so their public calls are listed. Of any other, all are public.
PUBLIC_PARTS = {
    vklab.Device: [vklab.Device.array, vklab.Device.empty, vklab.Device.dispatch],
    vklab.Ggml: [vklab.Ggml],
    vklab.MoESpec: [vklab.MoESpec, vklab.MoESpec.flops],
    vklab.Variant: [vklab.Variant],
}


def calls_of_class(kind):
    if kind in PUBLIC_PARTS:
        return PUBLIC_PARTS[kind]
    if issubclass(kind, Exception):
        return []
    members = [getattr(kind, name) for name in vars(kind) if name == "__call__" or not name.startswith("_")]
    return [kind, *filter(inspect.isroutine, members)]


def public_calls():
    calls = [timeline.chart, timeline.perfetto]
    for module in (vklab, policies, ui, charts, workbench):
        for name in module.__all__:
            value = getattr(module, name)
            if inspect.isclass(value):
                calls += calls_of_class(value)
            elif callable(value):
                calls.append(value)
    return calls


def documented_arguments(call):
    """The names in the docstring's section "Args", or in a dataclass's "Attributes". One line may have several."""
    section = re.search(r"^(?:Args|Attributes):\n((?: .*\n|\n)*)", f"{inspect.getdoc(call)}\n", re.MULTILINE)
    if not section:
        return []
    entries = re.findall(r"^    ([*\w][*\w, ]*): \S", section[1], re.MULTILINE)
    return re.findall(r"\w+", " ".join(entries))


@pytest.mark.parametrize("call", public_calls(), ids=lambda call: call.__qualname__)
def test_every_argument_is_documented(call):
    arguments = [name for name in inspect.signature(call).parameters if name != "self"]
    assert documented_arguments(call) == arguments


def test_no_two_classes_share_a_name():
    files_by_name = defaultdict(list)
    for file in Path(vklab.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_bytes())):
            if isinstance(node, ast.ClassDef):
                files_by_name[node.name.lstrip("_")].append(file.name)
    assert "Device" in files_by_name
    assert {name: files for name, files in files_by_name.items() if len(files) > 1} == {}
