import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import vklab
from vklab.bench.measure import Bench
from vklab.results.files import parse_table
from vklab.results.journal import Journal
from vklab.results.row import Row
from vklab.results.table import to_table

VERSION_1 = Path(__file__).parent / "data" / "results-v1.csv"  # must open in every release: never write it again
SHAPE = {"model": "m", "experts": 4, "top_k": 2, "d_model": 32, "d_ff": 32, "tokens": 1, "status": "ok", "time_us": 1.5}


def assert_same(table, expected):
    pd.testing.assert_frame_equal(table, expected, check_exact=True)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "results.csv"


def test_a_version_1_file_opens():
    table = vklab.load_results(VERSION_1)
    assert list(table.model) == ["NA", "NA"]
    assert list(table.status) == ["ok", "unsupported"]
    assert table.time_us[0] == 615.213 and np.isnan(table.time_us[1])
    assert table.error[0] == 1.5444748040869817e-06
    assert (table.top_k[1], table.samples[0], table.fuse_glu[0]) == (5, 9, True)
    assert table.device[0].startswith("lavapipe, on the CPU")
    assert list(table.note) == ['=1+1\n"x", µ', ""]
    assert table.when[0] == pd.Timestamp("2026-01-01 10:00Z")


def test_loading_needs_no_vulkan():
    code = "import sys; sys.modules['vulkan'] = None; import vklab; print(len(vklab.load_results(sys.argv[1])))"
    assert subprocess.check_output([sys.executable, "-c", code, VERSION_1], text=True) == "2\n"


def test_further_columns_keep_their_values_and_types(path):
    table = to_table([SHAPE] * 3).assign(
        text=["007", "", None],
        count=[1, -2, 2**62 + 1],
        gaps=pd.array([2**62 + 1, None, 3], "Int64"),
        narrow=np.float32([0.1, np.inf, np.nan]),
        flag=[True, False, True],
        when=pd.to_datetime(["2026-01-02 03:04:05.678", None, "2026-02-01 00:00:00.000"]),
        took=pd.to_timedelta([1.5, None, -2], unit="s"),
        nothing=None,
        **{"=odd, name ": 1.0},
    )
    vklab.save_results(table, path)
    assert_same(vklab.load_results(path), table)
    bare = pd.read_csv(path)
    assert list(bare.format_version) == [1, 1, 1] and list(bare.time_us) == [1.5] * 3


@settings(max_examples=30, deadline=None)
@given(st.lists(st.tuples(st.text("=+-@'\\\"nr0,; \t\r\n\0\x85\ufeffµNA"), st.floats()), min_size=1, max_size=20))
def test_any_text_and_any_float_come_back(tmp_path_factory, values):
    table = to_table([SHAPE | {"model": text, "note": text, "time_us": number} for text, number in values])
    path = tmp_path_factory.getbasetemp() / "any text.csv"
    vklab.save_results(table, path)
    assert path.read_bytes().count(b"\n") == len(table) + 1
    assert_same(vklab.load_results(path), table)


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1"])
def test_text_is_never_a_formula(path, text):
    vklab.save_results(pd.DataFrame([SHAPE | {"model": text, text: text}]), path)
    bare = pd.read_csv(path)
    assert bare.model[0] == bare[f"'{text}"][0] == f"'{text}"


def test_a_row_an_empty_table_and_an_indexed_table_save(path):
    table = to_table([SHAPE])
    for saved, expected in [(table.iloc[0], table), (table[:0], table[:0]), (table.set_index("tokens"), table)]:
        vklab.save_results(saved, path)
        assert_same(vklab.load_results(path), expected)


def test_files_from_several_machines_combine(path):
    vklab.save_results(pd.DataFrame([SHAPE | {"device": "other"}]), path)
    table = vklab.load_results(path, str(VERSION_1))
    assert list(table.index) == [0, 1, 2] and list(table.time_us[:2]) == [1.5, 615.213]
    assert table.device[0] == "other" and pd.isna(table.note[0])


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\n" + data.replace(b"\n", b"\n \n,,,\n"),
        lambda data: data.rstrip(),
        lambda data: data.replace(b",ok,", b", ok ,").replace(b",note,", b", note ,").replace(b',"', b', "'),
        lambda data: data.replace(b"True", b"TRUE"),
        lambda data: b"My results\n" + data,
    ],
)
def test_the_way_a_file_was_saved_changes_nothing(path, change):
    path.write_bytes(change(VERSION_1.read_bytes()))
    assert_same(vklab.load_results(path), vklab.load_results(VERSION_1))


def test_every_cut_within_a_line_is_noticed():
    data = VERSION_1.read_bytes()
    header_bytes = data.index(b"\n") + 1
    for length in [*range(0, header_bytes, 50), *range(header_bytes, len(data))]:
        if b"\n" not in data[max(length - 1, 0) : length + 1]:
            with pytest.raises(ValueError, match="truncated"):
                parse_table(data[:length], Path("x"))


@pytest.mark.parametrize("padding", [b"", b"\0" * 100], ids=["kill", "power loss"])
def test_the_rows_before_a_cut_open_with_a_warning(path, padding):
    *whole, last = VERSION_1.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(whole))
    expected = vklab.load_results(path)
    for length in (1, len(last) // 2, len(last) - 3):
        data = b"".join(whole) + last[:length] + padding
        path.write_bytes(data)
        with pytest.warns(UserWarning, match=f"{path.name}: line {len(whole) + 1} "):
            assert_same(vklab.load_results(path), expected)
        assert path.read_bytes() == data


def test_a_cut_row_that_others_follow_is_refused(path):
    header, first, *_ = VERSION_1.read_bytes().splitlines(keepends=True)
    path.write_bytes(header + first[:10] + b"\n" + first + first[:10])
    with pytest.raises(ValueError, match="line 2 "):
        vklab.load_results(path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data.replace(b",1\n", b",2\n"), "format_version is 2.*update vklab"),
        (lambda data: b"model,t/s\nm,3\n", r"no format_version column"),
        (lambda data: b"a,format_version\n3,1\n", "lacks model"),
        (lambda data: data.decode().encode("utf-16"), "not UTF-8"),
        (lambda data: data.replace(b"615.213", b'"615,213"'), "line 2: time_us .*'615,213'.*decimal point"),
        (lambda data: data.replace(b"best_us", b"time_us"), r"two columns.*'time_us'"),
        (lambda data: data.replace(b"int64", b"nonsense"), r"column_types .*damaged"),
    ],
)
def test_other_files_are_refused_by_name(path, change, message):
    path.write_bytes(change(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=f"results.csv.*{message}"):
        vklab.load_results(path)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ([SHAPE], r"^table .*DataFrame.*list"),
        (pd.DataFrame({"model": ["m"]}), "lacks tokens"),
        (pd.DataFrame([SHAPE | {"tokens": 1.5}]), r"'tokens' .*int64"),
        (pd.DataFrame([SHAPE | {"mine": [1]}]), "'mine' must hold"),
        (pd.DataFrame([SHAPE | {"mine": 1}, SHAPE | {"mine": "1"}]), "'mine' must hold"),
    ],
)
def test_a_bad_table_leaves_the_file_alone(path, table, message):
    path.write_text("before")
    with pytest.raises((TypeError, ValueError), match=message):
        vklab.save_results(table, path)
    assert path.read_text() == "before"


def test_a_full_disk_leaves_the_file_alone(path, monkeypatch):
    def fail(descriptor):
        raise OSError("No space left on device")

    path.write_text("before")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space"):
        vklab.save_results(pd.DataFrame([SHAPE]), path)
    assert path.read_text() == "before" and list(path.parent.iterdir()) == [path]


SPEC = vklab.MoESpec(4, 2, 32, 32, name="größe")


@pytest.fixture
def measured(monkeypatch):
    """The tokens of each point that is measured. A point's time is its place in this list, and 13 tokens crash."""
    calls = []

    def measure(bench, points):
        for point in points:
            calls.append(point.tokens)
            outcome = {"status": "failed"} if point.tokens == 13 else {"status": "ok", "time_us": float(len(calls))}
            yield bench.row_for(point).with_columns(outcome)

    monkeypatch.setattr(Bench, "measure", lambda bench, points: list(measure(bench, points)))
    return calls


@pytest.fixture
def sweep(device, path):
    return lambda tokens=(1, 2, 3), spec=SPEC, **more: vklab.sweep(spec, tokens, path=path, device=device, **more)


def test_a_killed_sweep_resumes(path, sweep, measured):
    code = f"""if True:
        import os, sys, vklab
        from vklab import MoESpec
        from vklab.bench.measure import Bench
        measure = Bench.measure
        Bench.measure = lambda bench, some: measure(bench, some) if some[0].tokens < 3 else os.kill(os.getpid(), 9)
        vklab.sweep({SPEC!r}, [1, 2, 3], path=sys.argv[1])"""
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == -signal.SIGKILL
    before = vklab.load_results(path)
    table = sweep()
    assert measured == [3] and list(before.status) == ["ok", "ok"]
    assert_same(table[:2], before)
    assert_same(table, vklab.load_results(path))


@pytest.mark.filterwarnings("ignore:.*Dropped")
def test_a_cut_anywhere_loses_only_that_row(path, sweep, measured):
    sweep()
    whole = path.read_bytes()
    header, first, second, _ = (index for index, byte in enumerate(whole) if byte == ord("\n"))
    cuts = {0: [1, 2, 3], 40: [1, 2, 3], header + 1: [1, 2, 3], first: [2, 3], first + 4: [2, 3]}  # half of ö
    cuts |= {whole.index(b"point_id", second) + 3: [3], len(whole) - 2: [3], len(whole) - 1: [], len(whole): []}
    for length, lost in cuts.items():
        path.write_bytes(whole[:length])
        measured.clear()
        table = sweep()
        assert measured == lost
        assert path.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, length) + 1])
        assert_same(table, vklab.load_results(path))


def test_two_writers_that_add_columns_lose_no_row(path):
    def write(name):
        journal = Journal(path)  # each has its own descriptors and lock, as another process would
        for tokens in range(12):
            journal.append(Row.from_columns(SHAPE | {"model": name, "tokens": tokens, f"{name}{tokens // 3}": tokens}))

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(write, "ab"))
    rows = vklab.load_results(path).to_dict("records")
    assert sorted((row["model"], row["tokens"]) for row in rows) == [(name, n) for name in "ab" for n in range(12)]
    assert all(row[f"{row['model']}{row['tokens'] // 3}"] == row["tokens"] for row in rows)
    assert list(path.parent.iterdir()) == [path]


def test_a_write_that_fails_half_way_leaves_whole_rows(path, sweep, measured):
    resource = pytest.importorskip("resource")
    sweep(1)
    whole = path.read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) + 20, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            sweep(progress=False)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert path.read_bytes() == whole
    assert list(sweep().tokens) == list(vklab.load_results(path).tokens) == [1, 2, 3]


def test_what_is_dropped_is_reported(path, sweep, measured):
    path.write_bytes(VERSION_1.read_bytes() + b"NA,f16,4")
    with pytest.warns(UserWarning, match="Dropped.*NA,f16,4"):
        sweep(1)
    assert len(vklab.load_results(path)) == 3


@pytest.mark.parametrize(
    "change",
    [
        {"spec": replace(SPEC, gating="sigmoid")},
        {"seed": 1},
        {"cache": "warm"},
        {"clock": "wall"},
        {"variant": "naive"},
        {"routing": np.array([[0, 1]])},
        "name",
        "driver",
        "shader_hash",
    ],
    ids=str,
)
def test_rows_of_another_sweep_are_kept_and_not_used(path, sweep, measured, device, monkeypatch, change):
    sweep(1)
    before = vklab.load_results(path)
    if change == "shader_hash":
        monkeypatch.setattr("vklab.bench.measure.shader_hash", lambda: "other")
    elif isinstance(change, str):
        monkeypatch.setattr(device, "capabilities", replace(device.capabilities, **{change: "other"}))
    assert list(sweep(1, **({} if isinstance(change, str) else change)).time_us) == [2]
    after = vklab.load_results(path)
    assert list(after.time_us) == [1, 2]
    assert_same(after.loc[:0, before.columns], before)


def test_a_rebuilt_ggml_is_measured_again(sweep, measured, tmp_path, monkeypatch):
    monkeypatch.setenv("VKLAB_GGML_DIR", str(tmp_path))
    (tmp_path / "libggml-base.so").touch()
    for build, time_us in [("old", 1), ("old", 1), ("new", 2)]:
        (tmp_path / "libggml-vulkan.so").write_text(build)
        assert list(sweep(1, engine="ggml").time_us) == [time_us]


def test_only_new_points_and_crashes_are_measured(path, sweep, measured):
    sweep([2, 13], top_k=[2, 5])
    table = sweep([1, 2, 13], top_k=[2, 5], variant=[None, None])
    assert measured == [2, 13, 1, 13]
    assert list(table.status) == ["ok", "ok", "failed", *["unsupported"] * 3]
    assert len(vklab.load_results(path)) == 7


def test_a_file_of_ones_own_keeps_everything(path, sweep, measured):
    path.write_bytes(b"My notes\r\n" + VERSION_1.read_bytes().replace(b"\n", b"\r\n"))
    sweep()
    sweep()
    table, old = vklab.load_results(path), vklab.load_results(VERSION_1)
    assert measured == [1, 2, 3] and len(table) == 5 and path.read_bytes().startswith(b"My notes")
    assert_same(table.loc[:1, old.columns].astype({"n": "int64"}), old)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: b"a shopping list",
        lambda data: data[:-2] + b"2",
        lambda data: data.replace(b",1\n", b"\n", 1),
        lambda data: data[:-3] + b"\n",
    ],
)
def test_a_sweep_leaves_a_file_that_it_cannot_read_alone(path, sweep, measured, change):
    path.write_bytes(data := change(VERSION_1.read_bytes()))
    with pytest.raises(ValueError, match=r"results\.csv"):
        sweep()
    assert path.read_bytes() == data and not measured


def test_a_point_that_could_not_run_is_tried_again(path, sweep, monkeypatch):
    with monkeypatch.context() as patch:
        refusal = {"status": "unsupported", "reason": "no memory"}
        patch.setattr(Bench, "measure", lambda bench, points: [bench.row_for(points[0]).with_columns(refusal)])
        assert [sweep(1).status[0] for _ in range(2)] == ["unsupported"] * 2
    assert list(sweep(1).status) == ["ok"] and list(vklab.load_results(path).status) == ["unsupported", "ok"]


def test_a_notebook_shows_the_columns_that_matter_of_a_wide_table():
    with pd.option_context("display.max_columns", 20):  # a notebook's default
        page = vklab.load_results(Path(__file__).parent / "data/results-v1.csv")._repr_html_()
    assert all(f"<th>{name}</th>" in page for name in ("...", "variant", "status", "time_us", "reason"))
