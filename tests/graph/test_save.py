import multiprocessing
import os
import resource
import shutil
import signal
import stat
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

from quantcli.graph import save, storage
from quantcli.runtime.session import load
from quantcli.system.errors import InputError, QuantcliError
from quantcli.system.files import write_atomic
from quantcli.system.scratch import working_folder
from tests.graph.files import dense, model_of, nested, output_of, row, weight, write

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(save, "EXTERNAL_FROM_BYTES", 20_000)


def source_of(folder, seed=0, external=True):
    return load(write(dense(seed), folder / f"in{seed}" / "m.onnx", external))


def put(source, destination, model=None):
    with save.staged(model or source.model, destination, source) as result:
        result.commit()
    return result


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.is_file()}


def exit_code_of(action):
    process = multiprocessing.get_context("fork").Process(target=action)
    process.start()
    process.join()
    return process.exitcode


@pytest.mark.parametrize("limit", [save.MAX_FILE_BYTES, 60_000])
@pytest.mark.parametrize("external", [False, True])
def test_the_result_stands_alone_and_has_the_same_bytes_each_time(
    tmp_path, monkeypatch, external, limit
):
    monkeypatch.setattr(save, "MAX_FILE_BYTES", limit)
    path = write(nested(), tmp_path / "in" / "m.onnx", external)
    expected = output_of(load(path).model)
    result = put(load(path), tmp_path / "a" / "new" / "out.onnx")
    put(load(path), tmp_path / "b" / "out.onnx")
    for file in path.parent.iterdir():
        file.unlink()
    written = contents(result.destination.parent)
    assert written == contents(tmp_path / "b")
    assert len(written) == (2 if limit == 60_000 else 1)
    assert result.stored_bytes == sum(map(len, written.values()))
    onnx.checker.check_model(result.destination, full_check=True)
    for optimize in (False, True):
        np.testing.assert_allclose(output_of(result.destination, optimize), expected, 1e-4, 1e-2)


def test_only_a_source_with_external_data_gets_it_below_the_limit(tmp_path, small_limits):
    assert put(source_of(tmp_path, 0, external=True), tmp_path / "a.onnx").data_file
    assert not put(source_of(tmp_path, 1, external=False), tmp_path / "b.onnx").data_file


def test_metadata_survives_once(tmp_path):
    model = dense()
    model.doc_string, model.model_version, model.producer_name = "Tags texts.", 7, "exporter"
    graph = model.graph
    holders = [model, graph, graph.node[0], graph.input[0], *graph.initializer]
    for holder in holders:
        holder.metadata_props.add(key="origin", value="café")
    path = write(model, tmp_path / "m.onnx")
    for turn in range(2):
        source = load(path)
        path = tmp_path / f"{turn}.onnx"
        put(source, path, storage.from_proto(storage.to_proto(source.model)))
    model.ir_version = 8  # the lowest for its opset
    assert onnx.load(path) == model


def test_unknown_operators_keep_their_domain_and_output_type(tmp_path):
    nodes = [
        helper.make_node("QuickGelu", ["x"], ["g"], domain="com.microsoft", alpha=1.5),
        helper.make_node("MatMul", ["g", "w"], ["h"]),
        helper.make_node("Relu", ["h"], ["y"]),
    ]
    model = model_of(nodes, [weight("w")], domains=["com.microsoft"])
    model.graph.value_info.extend([row("g"), row("h")])
    source = load(write(model, tmp_path / "m.onnx"))
    path = put(source, tmp_path / "out.onnx").destination
    assert list(onnx.load(path).graph.value_info) == [row("g")]
    np.testing.assert_array_equal(output_of(path), output_of(source.path))


def test_a_result_that_fails_the_checker_is_not_written(tmp_path):
    source = source_of(tmp_path)
    model = source.model.clone()
    model.graph[2].op_type = "Rellu"
    with pytest.raises(QuantcliError, match="checker"):
        put(source, tmp_path / "out" / "m.onnx", model)
    assert not (tmp_path / "out").exists()


def test_an_uncommitted_result_leaves_nothing(tmp_path, small_limits):
    source = source_of(tmp_path)
    before = sorted(tmp_path.rglob("*"))
    destination = tmp_path / "new" / "folder" / "m.onnx"
    save.check_destination(destination, source)
    with pytest.raises(KeyboardInterrupt), save.staged(source.model, destination, source):
        raise KeyboardInterrupt
    assert sorted(tmp_path.rglob("*")) == before


def test_files_get_the_usual_permissions(tmp_path, small_limits):
    previous = os.umask(0o027)
    try:
        put(source_of(tmp_path), tmp_path / "out" / "m.onnx")
        write_atomic(tmp_path / "out" / "report.json", "{}")
    finally:
        os.umask(previous)
    modes = [stat.S_IMODE(file.stat().st_mode) for file in (tmp_path / "out").iterdir()]
    assert modes == [0o640] * 3


def test_inputs_are_never_outputs(tmp_path):
    source = source_of(tmp_path)
    (tmp_path / "soft").symlink_to(source.path)
    (tmp_path / "folder").symlink_to(source.path.parent)
    os.link(source.path, tmp_path / "hard")
    for name in ("in0/m.onnx", "in0/weights.bin", "soft", "hard", "folder/m.onnx"):
        with pytest.raises(InputError, match="is an input"):
            save.check_destination(tmp_path / name, source)


@pytest.mark.parametrize("name", ["in0", "in0/m.onnx/out.onnx", "n" * 300])
def test_impossible_outputs_are_refused(tmp_path, name):
    with pytest.raises(InputError, match=r"folder|Cannot write"):
        save.check_destination(tmp_path / name, source_of(tmp_path))


def test_a_read_only_folder_is_refused_at_once(tmp_path):
    source = source_of(tmp_path)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder).chmod(0o555)

        def attempt():
            if os.getuid() == 0:
                os.setuid(65534)  # permissions do not bind root
            with pytest.raises(InputError, match="Permission denied"):
                save.check_destination(Path(folder, "sub", "m.onnx"), source)

        assert exit_code_of(attempt) == 0


def test_superseded_data_goes_unless_it_is_an_input(tmp_path, small_limits):
    out = tmp_path / "out" / "m.onnx"
    put(source_of(tmp_path, 0), out)
    second = put(source_of(tmp_path, 1), out)
    assert sorted(contents(out.parent)) == ["m.onnx", second.data_file.name]
    kept = out.rename(out.with_name("kept.onnx"))
    source = load(kept)
    put(source, out, source_of(tmp_path, 2).model)
    np.testing.assert_array_equal(output_of(kept), output_of(tmp_path / "in1" / "m.onnx"))


def test_a_fork_does_not_remove_its_parents_working_folder(tmp_path):
    with ExitStack() as stack:
        folder = stack.enter_context(working_folder(tmp_path))
        assert exit_code_of(stack.close) == 0 and folder.is_dir()
    assert not folder.exists()


@pytest.mark.parametrize("renames", range(4))
def test_a_kill_at_any_step_leaves_one_whole_output(tmp_path, small_limits, renames):
    old, new = source_of(tmp_path, 0), source_of(tmp_path, 1)
    out = put(old, tmp_path / "out" / "m.onnx").destination

    def killed():
        replace, done = Path.replace, []

        def die_when_due():
            if len(done) == renames:
                os.kill(os.getpid(), signal.SIGKILL)

        def counted(path, target):
            die_when_due()
            done.append(replace(path, target))
            die_when_due()
            return done[-1]

        Path.replace = counted
        put(new, out)

    assert exit_code_of(killed) == -signal.SIGKILL
    survivor = new if renames == 3 else old
    np.testing.assert_array_equal(output_of(out), output_of(survivor.path))
    put(new, out)
    # Once its model is gone, nothing shows that the old data is not a renamed model's.
    assert len(list(out.parent.iterdir())) == (3 if survivor is new else 2)


@pytest.mark.parametrize("external", [False, True])
def test_a_full_disk_leaves_the_earlier_output(tmp_path, small_limits, external):
    out = put(source_of(tmp_path, 0, external), tmp_path / "out" / "m.onnx").destination
    before, new = contents(out.parent), source_of(tmp_path, 1, external)

    def attempt():
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        with pytest.raises(QuantcliError, match="free space"):
            put(new, out)
        with pytest.raises(QuantcliError, match="free space"):
            write_atomic(out, bytes(20_000))

    assert exit_code_of(attempt) == 0
    assert contents(out.parent) == before
    assert len(list(out.parent.iterdir())) == len(before)


@pytest.mark.parametrize("other_name", ["m.onnx", "other.onnx"])
def test_two_runs_into_one_folder(tmp_path, small_limits, other_name):
    first, second = source_of(tmp_path, 0), source_of(tmp_path, 1)
    out = tmp_path / "out"
    out.mkdir()
    with save.staged(first.model, out / "m.onnx", first) as slow:
        put(second, out / other_name)
        slow.commit()
    winners = {other_name: second, "m.onnx": first}
    for name, source in winners.items():
        np.testing.assert_array_equal(output_of(out / name), output_of(source.path))
    assert len(list(out.iterdir())) == 2 * len(winners)


@pytest.mark.parametrize("keep", [shutil.move, shutil.copy])
def test_a_renamed_or_copied_result_keeps_its_data(tmp_path, small_limits, keep):
    out, kept = tmp_path / "out" / "m.onnx", tmp_path / "out" / "kept.onnx"
    put(source_of(tmp_path, 0), out)
    keep(out, kept)
    put(source_of(tmp_path, 1), out)
    assert load(kept).data_files != load(out).data_files != ()
    put(source_of(tmp_path, 2), kept)
    assert len(list(out.parent.glob("*.data"))) == 2
