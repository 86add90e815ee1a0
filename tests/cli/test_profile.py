"""`vklab profile` and its timelines."""

import json

import pytest

from tests.helpers import read_shader
from vklab.cli import main

SMALL = ["--experts", "4", "--top-k", "2", "--d-model", "64", "--d-ff", "64"]


def test_a_wrong_point_is_flagged_and_untimed_beside_the_right_one(tmp_path, capsys):
    shader, trace, chart = tmp_path / "mine.comp", tmp_path / "trace.json", tmp_path / "chart.svg"
    shader.write_text(read_shader("matvec/naive.comp").replace("row, sums);", "row, -2 * sums);"))
    options = ["--shader", str(shader), "--from", "naive", "--perfetto", str(trace), "--chart", str(chart)]
    with pytest.warns(UserWarning, match="wrong"):
        assert main(["profile", *SMALL, *options]) == 1

    right, wrong = capsys.readouterr().out.split("\n\n")[1:3]
    assert "time_us" in right and "WRONG" not in right
    assert "mine.comp" in wrong and "WRONG: " in wrong and "time_us" not in wrong
    events = json.loads(trace.read_text())["traceEvents"]
    assert {event["tid"] for event in events if event["ph"] == "X"} == {1}
    assert [event["tid"] for event in events if event["name"].startswith("wrong: ")] == [2]
    assert ">wrong: " in chart.read_text("utf-8")
