"""A folder's record, and what is left when a commit is cut short."""

import json
import signal
from itertools import count
from pathlib import Path

import pytest

from quantcli.system import files
from quantcli.system.errors import InputError
from quantcli.system.owned_folder import RECORD, OwnedFolder

OLD = {"a.onnx": "old a", "onnx/b.onnx": "old b", "gone.txt": "old"}
NEW = {"a.onnx": "new a", "onnx/b.onnx": "new b", "added.txt": "new"}


def commit(path, content, **options):
    folder = OwnedFolder(path, **options)
    with folder.staging() as staged:
        for name, text in content.items():
            (staged / name).parent.mkdir(exist_ok=True)
            (staged / name).write_text(text)
        folder.commit(staged)


def content_of(folder):
    found = {x.relative_to(folder).as_posix(): x for x in folder.rglob("*") if x.is_file()}
    return {name: x.read_text() for name, x in found.items() if not name.startswith(".quantcli")}


@pytest.fixture
def out(tmp_path):
    commit(tmp_path / "out", OLD)
    return tmp_path / "out"


def test_our_files_are_replaced_or_removed_and_the_users_stay(out):
    (out / "notes.md").write_text("mine")
    (out / "gone.txt").write_text("edited")
    commit(out, NEW)
    assert content_of(out) == NEW | {"notes.md": "mine", "gone.txt": "edited"}
    assert set(json.loads((out / RECORD).read_text())["files"]) == set(NEW)


@pytest.mark.parametrize("name", ["a.onnx", "added.txt"], ids=["edited", "foreign"])
def test_a_file_that_is_not_provably_ours_stops_the_whole_commit(out, name):
    (out / name).write_text("mine")
    with pytest.raises(InputError, match=f"{name} would be replaced"):
        commit(out, NEW)
    assert content_of(out) == OLD | {name: "mine"}


def test_an_input_is_never_ours(out):
    with pytest.raises(InputError, match="would be replaced"):
        commit(out, NEW, inputs=[out / "a.onnx"])
    assert content_of(out) == OLD


def test_nothing_is_written_through_a_link(out, tmp_path):
    (out / "onnx").rename(tmp_path / "elsewhere")
    (out / "onnx").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(InputError, match="onnx would be replaced"):
        commit(out, NEW)
    assert (tmp_path / "elsewhere" / "b.onnx").read_text() == "old b"


def test_a_record_cannot_name_a_file_outside_its_folder(out, tmp_path):
    (outside := tmp_path / "outside.txt").write_text("mine")
    record = json.loads((out / RECORD).read_text())
    record["files"] |= {x: [files.file_hash(outside)] for x in ("../outside.txt", str(outside))}
    (out / RECORD).write_text(json.dumps(record))
    commit(out, NEW)
    assert outside.read_text() == "mine"


@pytest.mark.parametrize(
    ("text", "message"), [("{", "cannot be read"), ('{"version": 2}', "newer quantcli")]
)
def test_a_record_that_is_not_understood_is_refused(out, text, message):
    (out / RECORD).write_text(text)
    with pytest.raises(InputError, match=message):
        commit(out, NEW)


@pytest.mark.parametrize("others", [{}, {"notes.md": "mine"}], ids=["swapped", "in place"])
def test_permissions_are_kept(out, others):
    for name, text in others.items():
        (out / name).write_text(text)
    modes = {out: 0o700, out / "onnx": 0o750, out / "a.onnx": 0o600}
    for path, mode in modes.items():
        path.chmod(mode)
    commit(out, NEW)
    assert {path: path.stat().st_mode & 0o777 for path in modes} == modes


@pytest.mark.parametrize("others", [{}, {"notes.md": "mine"}], ids=["swapped", "in place"])
def test_an_interrupt_after_any_rename_leaves_the_old_or_the_new(tmp_path, monkeypatch, others):
    left = 0

    def interrupting(move):
        def moved(*arguments):
            nonlocal left
            result = move(*arguments)
            if (left := left - 1) == 0:
                signal.raise_signal(signal.SIGINT)
            return result

        return moved

    for name in ("rename", "replace"):
        monkeypatch.setattr(Path, name, interrupting(getattr(Path, name)))
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for renames in count(1):
            commit(out := tmp_path / str(renames), OLD)
            for name, text in others.items():
                (out / name).write_text(text)
            left = renames
            try:
                commit(out, NEW)
            except KeyboardInterrupt:
                assert content_of(out) in (OLD | others, NEW | others)
            else:
                break
    finally:
        signal.signal(signal.SIGINT, previous)
    assert renames > 2


def test_a_commit_that_died_halfway_is_completed_by_the_next(out, monkeypatch):
    (out / "notes.md").write_text("mine")

    def die(self, name):
        raise SystemExit

    with monkeypatch.context() as patched, pytest.raises(SystemExit):
        patched.setattr(OwnedFolder, "_remove", die)
        commit(out, NEW)
    commit(out, {"a.onnx": "third"})
    assert content_of(out) == {"a.onnx": "third", "notes.md": "mine"}
