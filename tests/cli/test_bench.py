import re

import pytest

import vklab
from tests.helpers import read_shader
from vklab.bench.measure import Bench
from vklab.cli import main
from vklab.kernels.names import VARIANTS
from vklab.results.journal import Journal
from vklab.results.row import Row, Status

SMALL = ["--preset", "granite-3b:q8_0", "--experts", "4", "--top-k", "2", "--d-model", "96", "--d-ff", "96"]


def test_bench_prints_and_saves(capsys, tmp_path):
    arguments = ["--tokens", "1", "2", "--variant", "matvec", "coopmat", "--subgroup-size", "128", "--validate"]
    assert main(["bench", *SMALL, *arguments, "--output", str(tmp_path / "out.csv")]) == 0
    printed, table = capsys.readouterr().out, vklab.load_results(tmp_path / "out.csv")
    assert list(table.status) == ["ok", "unsupported"] * 2
    assert table.device[0] in printed and f"{table.time_us[2]:,.1f}" in printed and table.reason[1] in printed


@pytest.mark.parametrize(("preset", "label"), [([], "custom"), (SMALL[:2], "granite-3b (modified)")])
def test_a_shape_of_ones_own_bears_only_a_name_that_one_gave(preset, label, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    shape = [*preset, *SMALL[2:], "--tokens", "1", "--variant", "matvec"]
    assert main(["bench", *shape, "--output", str(tmp_path / "out.csv")]) == 0
    assert list(vklab.load_results(tmp_path / "out.csv").model) == [label]
    capsys.readouterr()
    assert main(["tune", *shape, "--budget", "0.01"]) == 0
    assert f"\n{label} q8_0: " in capsys.readouterr().out


def test_bench_fails_if_nothing_could_run(capsys):
    assert main(["bench", *SMALL, "--tokens", "1", "--variant", "coopmat", "--subgroup-size", "128"]) == 1
    assert "coopmat cannot run" in capsys.readouterr().out


def test_a_mistake_is_one_line(capsys):
    assert main(["bench", "--preset", "granite"]) == 2
    assert re.match(r"vklab: name .*granite-1b.*'granite'", capsys.readouterr().err)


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


QUICK = ["bench", *SMALL, "--op", "topk_moe", "--tokens", "1", "2"]


def test_an_output_never_replaces_an_input_and_an_earlier_file_is_kept(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    (shader := tmp_path / "mine.comp").write_text(source := read_shader("matvec/naive.comp"))
    assert main([*QUICK, "--shader", "~/mine.comp", "--from", "naive", "--output", str(shader)]) == 2
    assert re.search(r"mine\.comp .*input", capsys.readouterr().err) and shader.read_text() == source
    (tmp_path / "out.csv").write_text("first")
    assert main([*QUICK, "--output", "~/out.csv"]) == main([*QUICK, "3", "--output", "~/out.csv"]) == 0
    assert (tmp_path / "out.old.csv").read_text() == "first" and "out.old2.csv" in capsys.readouterr().err
    assert [len(vklab.load_results(tmp_path / name)) for name in ("out.old2.csv", "out.csv")] == [2, 3]


def test_rows_are_saved_as_they_come_and_shown_even_on_a_full_disk(tmp_path, monkeypatch, capsys):
    def fill_the_disk(journal, row):
        if row.tokens == 2:
            raise OSError("No space left on device")
        append(journal, row)

    append = Journal.append
    monkeypatch.setattr(Journal, "append", fill_the_disk)
    assert main([*QUICK, "--output", str(tmp_path / "out.csv")]) == 1
    printed = capsys.readouterr()
    assert printed.out.count(" ok ") == 2 and "[2/2]" in printed.err and "No space left" in printed.err
    assert list(vklab.load_results(tmp_path / "out.csv").tokens) == [1]


@pytest.mark.parametrize("command", ["tune", "doctor"])
def test_a_variant_that_cannot_run_gives_the_exit_code_1(command, capsys, monkeypatch):
    def refuse(*_):
        raise vklab.Unsupported("not here")

    monkeypatch.setattr(type(VARIANTS["naive"]), "launch", refuse)
    assert main([command, *SMALL[2:], "--variant", "naive"]) == 1 and "not here" in capsys.readouterr().out


def test_tune_fails_if_a_trial_was_wrong(tmp_path, monkeypatch):
    def measure(bench, points):
        return [Row(status=Status.OK, time_us=1.0), *(Row(status=Status.WRONG) for _ in points[1:])]

    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(Bench, "measure", measure)
    assert main(["tune", *SMALL, "--tokens", "2", "--variant", "matvec", "--budget", "0.01"]) == 1
