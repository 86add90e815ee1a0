import shutil
from pathlib import Path

import nbformat
import pytest
from nbformat.v4 import new_code_cell, new_notebook

from tests.helpers import NOTEBOOKS, SHADERS
from vklab.cli import working_copy
from vklab.cli.working_copy import LEDGER, update


def write(path, *sources, count=None):
    nbformat.write(new_notebook(cells=[new_code_cell(source, execution_count=count) for source in sources]), path)


def texts(folder):
    return {path.name: nbformat.read(path, 4).cells[0].source for path in folder.glob("*.ipynb")}


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Installs a version of one lesson, and updates the folder "lab" to it."""
    monkeypatch.setattr(working_copy, "originals", lambda: {Path("a.ipynb"): tmp_path / "original.ipynb"})

    def install(version):
        write(tmp_path / "original.ipynb", version)
        return {path.name: outcome for path, outcome in update(tmp_path / "lab")}

    return install


def test_a_working_copy_has_the_notebooks_their_data_and_the_shaders(tmp_path):
    folder = tmp_path / "my class" / "lab"
    added = {path.relative_to(folder).as_posix() for path, _ in update(folder)}
    assert added >= {"playground.ipynb", "data/routing-granite-1b.npy", "course.ipynb", "glossary.ipynb"}
    assert "08_exercises.ipynb" in added and not (folder / "solutions").exists()
    assert added >= {"lessons/__init__.py", "lessons/router.py", "lessons/trace_ballot.comp"}
    assert added | {LEDGER} == {path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()}
    assert (folder / "01_router.ipynb").read_bytes() == (NOTEBOOKS / "01_router.ipynb").read_bytes()
    assert (folder / "shaders/matvec/plain.comp").read_bytes() == (SHADERS / "matvec/plain.comp").read_bytes()
    assert list(update(folder)) == []


def test_a_solution_that_is_already_there_gets_its_new_version(tmp_path):
    (tmp_path / "solutions").mkdir()
    (tmp_path / "solutions/ballot.comp").write_text("from long ago")
    list(update(tmp_path))
    assert {path.name for path in (tmp_path / "solutions").iterdir()} == {"ballot.comp", "ballot.new.comp"}


def test_an_unedited_notebook_is_brought_up_to_date_and_a_run_of_it_is_kept(tmp_path, release):
    release("one")
    assert release("two") == {"a.ipynb": "brought up to date"} and texts(tmp_path / "lab") == {"a.ipynb": "two"}
    write(tmp_path / "lab/a.ipynb", "two", "", count=1)  # Shift+Enter in the last cell adds an empty one
    assert release("two") == {}
    assert "a.old.ipynb" in release("three")["a.ipynb"]
    assert texts(tmp_path / "lab") == {"a.ipynb": "three", "a.old.ipynb": "two"}


def test_an_edited_notebook_stays_and_gets_each_new_version_beside_it_once(tmp_path, release):
    release("one")
    write(tmp_path / "lab/a.ipynb", "mine")
    assert release("one") == {}
    assert "edited" in release("two")["a.new.ipynb"]
    release("three")
    assert texts(tmp_path / "lab") == {"a.ipynb": "mine", "a.new.ipynb": "three"}
    write(tmp_path / "lab/a.new.ipynb", "mine too")
    release("four")
    assert texts(tmp_path / "lab") == {"a.ipynb": "mine", "a.new.ipynb": "mine too", "a.new2.ipynb": "four"}
    (tmp_path / "lab/a.new2.ipynb").unlink()
    assert release("four") == {}
    (tmp_path / "lab/a.ipynb").unlink()
    assert release("four") == {"a.ipynb": "added"}


@pytest.mark.parametrize("content", [b"", b"my notes", b"[]", b'{"cells": [1]}', b"\xff\xfe{", None])
def test_a_broken_file_or_a_link_counts_as_edited(tmp_path, release, content):
    (copy := tmp_path / "lab/a.ipynb").parent.mkdir()
    copy.symlink_to(tmp_path / "elsewhere") if content is None else copy.write_bytes(content)
    assert [*release("one")] == ["a.new.ipynb"]
    assert not copy.exists() if content is None else copy.read_bytes() == content


def test_a_folder_without_a_ledger_loses_nothing(tmp_path, release):
    (tmp_path / "lab").mkdir()
    write(tmp_path / "lab/a.ipynb", "from long ago")
    release("one")
    assert texts(tmp_path / "lab") == {"a.ipynb": "from long ago", "a.new.ipynb": "one"}


@pytest.fixture
def release_with_a_helper(tmp_path, monkeypatch):
    """Like `release`, with a helper that only the same version of the notebook can use."""
    files = {Path("a.ipynb"): tmp_path / "original.ipynb", Path("lessons/b.py"): tmp_path / "original.py"}
    monkeypatch.setattr(working_copy, "originals", lambda: files)

    def install(version):
        write(tmp_path / "original.ipynb", version)
        (tmp_path / "original.py").write_text(version)
        return {path.name: outcome for path, outcome in update(tmp_path / "lab")}

    return install


def test_unedited_notebooks_and_helpers_are_brought_up_to_date_together(tmp_path, release_with_a_helper):
    release_with_a_helper("one")
    release_with_a_helper("two")
    assert texts(tmp_path / "lab") == {"a.ipynb": "two"} and (tmp_path / "lab/lessons/b.py").read_text() == "two"


@pytest.mark.parametrize("own", ["a.ipynb", "my notes.ipynb", "lessons/b.py"])
def test_the_users_own_code_keeps_the_helpers_that_it_was_written_for(tmp_path, release_with_a_helper, own):
    folder = tmp_path / "lab"
    release_with_a_helper("one")
    write(folder / own, "mine")
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    assert release_with_a_helper("one") == {}
    for version in ("two", "three"):
        assert "new version" in release_with_a_helper(version)["new"]
        assert {path: path.read_bytes() for path in before} == before
        assert texts(folder / "new") == {"a.ipynb": version} and (folder / "new/lessons/b.py").read_text() == version


def test_a_renamed_notebook_keeps_its_edits_and_leaves_no_twin(tmp_path, monkeypatch):
    folder = tmp_path / "lab"

    def install(version, *stems):
        write(tmp_path / "original.ipynb", version)
        files = {Path(f"{stem}.ipynb"): tmp_path / "original.ipynb" for stem in stems}
        monkeypatch.setattr(working_copy, "originals", lambda: files)
        return {path.name: outcome for path, outcome in update(folder)}

    old_names = ("00_playground", "08_workbench", "10_exercises")
    with monkeypatch.context() as earlier_releases:
        earlier_releases.setattr(working_copy, "_RENAMED", {})
        install("one", *old_names)
        write(folder / "10_exercises.ipynb", "my answers")
        write(folder / "08_workbench.ipynb", "my shader")
        write(folder / "10_workbench.ipynb", "in the way")
        install("two", *old_names)
    outcomes = install("three", "playground", "10_workbench", "08_exercises")
    assert "08_exercises.ipynb" in outcomes["10_exercises.ipynb"]
    assert texts(folder) == {
        "playground.ipynb": "three",
        "08_exercises.ipynb": "my answers",
        "08_exercises.new.ipynb": "three",
        "08_workbench.ipynb": "my shader",
        "10_workbench.ipynb": "in the way",
        "10_workbench.new.ipynb": "three",
    }


def test_a_copy_that_fails_leaves_no_half_file(tmp_path, monkeypatch):
    def fill_the_disk(original, copy):
        copy.write_text("half")
        raise OSError("No space left on device")

    monkeypatch.setattr(shutil, "copyfile", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        list(update(tmp_path))
    assert list(tmp_path.iterdir()) == []
