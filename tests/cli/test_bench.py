import pytest

import vklab
from vklab.cli import main
from vklab.gpu.shader import read_shader

SMALL = ["--preset", "granite-3b:q8_0", "--experts", "4", "--top-k", "2", "--d-model", "96", "--d-ff", "96"]


def test_bench_prints_and_saves(capsys, tmp_path):
    arguments = ["--tokens", "1", "2", "--variant", "matvec", "coopmat", "--subgroup-size", "128", "--validate"]
    assert main(["bench", *SMALL, *arguments, "--output", str(tmp_path / "out.csv")]) == 0
    printed, table = capsys.readouterr().out, vklab.load_results(tmp_path / "out.csv")
    assert list(table.status) == ["ok", "unsupported"] * 2
    assert table.device[0] in printed and f"{table.time_us[2]:,.1f}" in printed and table.reason[1] in printed


def test_bench_fails_if_nothing_could_run(capsys):
    assert main(["bench", *SMALL, "--tokens", "1", "--variant", "coopmat", "--subgroup-size", "128"]) == 1
    assert "coopmat cannot run" in capsys.readouterr().out


def test_a_mistake_is_one_line(capsys):
    assert main(["bench", "--preset", "granite"]) == 2
    assert capsys.readouterr().err.startswith("vklab: name must be one of")


def test_tune(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert main(["tune", *SMALL, "--tokens", "2", "--variant", "matvec", "--budget", "0.01"]) == 0
    assert f"Stored in {next(tmp_path.rglob('*.json'))}" in capsys.readouterr().out


@pytest.mark.slow
def test_a_users_file_joins_bench_tune_and_triage(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    (path := tmp_path / "mine.comp").write_text(read_shader("matvec/naive.comp"))
    options = [*SMALL[2:], "--tokens", "1", "--shader", str(path), "--from", "naive"]
    assert main(["bench", *options, "--output", str(tmp_path / "out.csv")]) == 0
    assert list(vklab.load_results(tmp_path / "out.csv").variant) == ["naive", "mine.comp"]
    assert main(["tune", *options, "--budget", "0.01"]) == main(["doctor", *options]) == 0
    assert "mine.comp and fused" in capsys.readouterr().out
    path.write_text(path.read_text().replace("row, sums);", "row, -2 * sums);"))
    assert [main([command, *options]) for command in ("bench", "doctor")] == [1, 1]
    path.write_text(read_shader("formats/q4_0.glsl"))
    assert main(["bench", *options[:-1], "formats/q4_0.glsl"]) == 0
    assert main(["bench", *options[:-1], "formats/q4_0.glsl", "--weights", "f16"]) == 1


def test_an_interrupt_ends_the_tuning_of_all_presets(tmp_path, monkeypatch):
    def interrupt(*_):
        rounds.append(1)
        raise KeyboardInterrupt

    rounds = []
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr("vklab.bench.tune.Search.round", interrupt)
    with pytest.warns(UserWarning, match="resumes"):
        assert main(["tune", *SMALL, "--preset", "granite-1b"]) == 130
    assert rounds == [1]
