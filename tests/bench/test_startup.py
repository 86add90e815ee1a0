import pytest

import vklab
from vklab.bench.child import Child, ChildError
from vklab.gpu.steps import noting_shader_files

SPEC = vklab.MoESpec(4, 2, 64, 64, "q8_0")


def test_every_phase_of_a_cold_start_is_timed_and_the_result_is_checked():
    with noting_shader_files() as files_run:
        table = vklab.profile_startup(SPEC, tokens=4)
    assert "gather/ballot.glsl" in files_run  # though a child process ran it
    assert list(table["phase"]) == ["shader compilation", "pipeline creation", "first run", "second run"]
    assert set(table["status"]) == {"ok"} and (table["time_ms"] > 0).all()


def test_a_hang_is_reported_with_its_phase(monkeypatch):
    def hang_in_the_driver(child, method, phase, timeout_s):
        if phase == "pipeline creation":
            raise ChildError("stopped")
        return 1.0

    monkeypatch.setattr(Child, "call", hang_in_the_driver)
    table = vklab.profile_startup(SPEC)
    assert set(table["status"]) == {"failed"} and set(table["reason"]) == {"in pipeline creation: stopped"}


def test_matrices_that_would_need_padding_are_refused():
    with pytest.raises(ValueError, match="multiples of 64, not 96"):
        vklab.profile_startup(vklab.MoESpec(4, 2, 96, 64, "q8_0"))
