import os
import tracemalloc

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from quantcli.graph import storage
from quantcli.graph.save import staged
from quantcli.runtime.session import load
from quantcli.system.errors import ModelError
from tests.graph.files import WIDTH, dense, model_of, nested, output_of, row, weight, write


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("build", [dense, nested])
def test_a_loaded_model_computes_the_same(tmp_path, build, external):
    expected = output_of(write(build(), tmp_path / "plain.onnx"), optimize=False)
    path = write(build(), tmp_path / "modèle 1" / "m.onnx", external)
    source = load(path)
    for optimize in (False, True):
        np.testing.assert_allclose(output_of(source.model, optimize), expected, 1e-4, 1e-2)
    assert source.stored_bytes == sum(file.stat().st_size for file in path.parent.iterdir())
    assert source.objection is None


def test_loading_and_saving_never_hold_the_weights(tmp_path):
    path = write(dense(width=3072), tmp_path / "m.onnx")
    tracemalloc.start()
    source = load(path)
    with staged(source.model, tmp_path / "out.onnx", source) as result:
        result.commit()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 3
    assert onnx.load(tmp_path / "out.onnx").graph.initializer == onnx.load(path).graph.initializer


def test_typed_and_packed_tensors_survive(tmp_path):
    model = dense()
    values = numpy_helper.to_array(weight("w"))
    model.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, values.shape, values.ravel()))
    int4 = helper.tensor_dtype_to_np_dtype(onnx.TensorProto.INT4)
    nibbles = (np.arange(40_001) % 16 - 8).astype(int4)
    words = np.array(["café", "nul\0"], object)
    model.graph.initializer.append(numpy_helper.from_array(nibbles, "nibbles"))
    model.graph.initializer.append(numpy_helper.from_array(words, "words"))
    found = load(write(model, tmp_path / "m.onnx")).model.graph.initializers
    assert isinstance(found["w"].const_value, storage.StoredTensor)
    np.testing.assert_array_equal(found["w"].const_value.numpy(), values)
    np.testing.assert_array_equal(found["nibbles"].const_value.numpy(), nibbles)
    assert list(found["words"].const_value.string_data()) == ["café".encode(), b"nul\0"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "not an ONNX model"),
        (b"just some text\n", "not an ONNX model"),
        (dense().SerializeToString()[:20_000], "cut short"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"PK\x03\x04" + bytes(40), "Export the model to ONNX"),
    ],
    ids=["empty", "text", "truncated", "lfs", "checkpoint"],
)
def test_other_files_are_named_for_what_they_are(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(ModelError, match=message):
        load(tmp_path / "m.onnx")


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(ModelError, match="No such file"):
        load(tmp_path / "m.onnx")
    with pytest.raises(ModelError, match="not a file"):
        load(tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda graph: graph.node[0].input.__setitem__(1, "nowhere"),
        lambda graph: graph.node[0].input.__setitem__(0, "y"),
        lambda graph: graph.node[1].output.__setitem__(0, "h"),
        lambda graph: graph.initializer[0].dims.__setitem__(0, WIDTH + 1),
        lambda graph: graph.initializer[1].dims.__setitem__(0, -1),
        lambda graph: setattr(graph.initializer[1], "raw_data", b"1234"),
        lambda graph: setattr(graph.node[2], "op_type", "Rellu"),
        lambda graph: graph.input[0].ClearField("type"),
    ],
)
def test_an_inconsistent_graph_is_refused(tmp_path, damage):
    model = dense()
    damage(model.graph)
    with pytest.raises(ModelError, match="not a valid ONNX model"):
        load(write(model, tmp_path / "m.onnx"))


@settings(max_examples=150)
@given(st.data())
def test_a_damaged_file_is_refused_or_can_be_saved(tmp_path, data):
    content = bytearray(data.draw(st.sampled_from(_INTACT)))
    # Most of a file is weights, where no damage shows; the structure is at its two ends.
    for position in data.draw(st.lists(st.integers(-150, 150), min_size=1, max_size=3)):
        content[position] = data.draw(st.integers(0, 255))
    (tmp_path / "m.onnx").write_bytes(content)
    try:
        source = load(tmp_path / "m.onnx")
    except ModelError as error:
        assert "m.onnx" in str(error) and "\n" not in str(error)
    else:
        with staged(source.model, tmp_path / "out.onnx", source) as result:
            assert onnx.load(result.path).graph.output


_INTACT = [model.SerializeToString() for model in (dense(), dense(width=4), nested())]


def test_nodes_out_of_order_are_sorted(tmp_path):
    model = dense()
    expected = output_of(write(model, tmp_path / "sorted.onnx"))
    model.graph.node.reverse()
    source = load(write(model, tmp_path / "m.onnx"))
    assert source.objection is None
    np.testing.assert_array_equal(output_of(source.model.clone()), expected)


@pytest.mark.parametrize(("listed", "inputs"), [(["w", "b"], ["x"]), (["b"], ["x", "b"])])
def test_initializers_are_constants_when_all_are_listed_as_inputs(tmp_path, listed, inputs):
    model = dense()
    model.graph.node.insert(0, helper.make_node("Constant", [], ["spare"], value_int=1))
    for tensor in (each for each in model.graph.initializer if each.name in listed):
        model.graph.input.append(helper.make_tensor_value_info(tensor.name, 1, tensor.dims))
    source = load(write(model, tmp_path / "m.onnx"))
    assert [value.name for value in source.model.graph.inputs] == inputs


@pytest.mark.parametrize("as_node", [False, True])
def test_sparse_tensors_are_refused(tmp_path, as_node):
    values = numpy_helper.from_array(np.ones(1, "f4"), "s")
    sparse = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array([3])), [WIDTH])
    model = model_of([helper.make_node("Add", ["x", "s"], ["y"])])
    if as_node:
        model.graph.node.insert(0, helper.make_node("Constant", [], ["s"], sparse_value=sparse))
    else:
        model.graph.sparse_initializer.append(sparse)
    with pytest.raises(ModelError, match="'s' as a sparse tensor"):
        load(write(model, tmp_path / "m.onnx"))


def pointing_at(path, location):
    model = onnx.load(path, load_external_data=False)
    for entry in (e for t in model.graph.initializer for e in t.external_data):
        if entry.key == "location":
            entry.value = location
    path.write_bytes(model.SerializeToString())
    return path


@pytest.mark.parametrize("way", ["parent", "absolute", "link", "linked folder"])
def test_data_outside_the_folder_is_refused(tmp_path, monkeypatch, way):
    path = write(dense(), tmp_path / "model" / "m.onnx", external=True)
    outside = (path.parent / "weights.bin").rename(tmp_path / "weights.bin")
    (path.parent / "link.bin").symlink_to(outside)
    (path.parent / "up").symlink_to(tmp_path)
    locations = {"parent": "../weights.bin", "absolute": str(outside), "link": "link.bin"}
    pointing_at(path, locations.get(way, "up/weights.bin"))
    monkeypatch.chdir(path.parent)
    with pytest.raises(ModelError, match="outside the model's folder"):
        load(path.relative_to(path.parent))


def hugging_face_cache(root, model):
    repository = root / "hub" / "models--org--name"
    write(model, repository / "blobs" / "1a2b", external=True)
    (repository / "blobs" / "weights.bin").rename(repository / "blobs" / "3c4d")
    folder = repository / "snapshots" / "f00d" / "onnx"
    folder.mkdir(parents=True)
    (folder / "model.onnx").symlink_to("../../../blobs/1a2b")
    (folder / "weights.bin").symlink_to("../../../blobs/3c4d")
    return folder / "model.onnx"


def test_a_hugging_face_cache_loads(tmp_path):
    source = load(hugging_face_cache(tmp_path, dense()))
    assert [file.name for file in source.data_files] == ["3c4d"]
    expected = output_of(write(dense(), tmp_path / "plain.onnx"))
    np.testing.assert_array_equal(output_of(source.model), expected)


def test_a_linked_model_finds_the_data_beside_its_target(tmp_path):
    path = write(dense(), tmp_path / "store" / "m.onnx", external=True)
    os.link(path.parent / "weights.bin", tmp_path / "hard link")
    (tmp_path / "latest.onnx").symlink_to(path)
    assert output_of(load(tmp_path / "latest.onnx").model).shape == (2, WIDTH)


@pytest.mark.parametrize("build", [dense, nested])
def test_missing_or_short_data(tmp_path, build):
    path = write(build(), tmp_path / "m.onnx", external=True)
    data = tmp_path / "weights.bin"
    data.write_bytes(data.read_bytes()[:-1])
    with pytest.raises(ModelError, match=r"weights\.bin is cut short"):
        load(path)
    data.unlink()
    with pytest.raises(ModelError, match=r"'weights\.bin', which is missing"):
        load(path)


def test_scratch_files_go_with_their_last_tensor():
    tensor = storage.store([np.ones((2, 3), "f4")] * 2, storage.ir.DataType.FLOAT, (4, 3))
    path = tensor.path
    assert tensor.numpy().sum() == 12
    del tensor
    assert not os.path.lexists(path)


def test_a_model_that_only_the_runtime_accepts_loads_with_the_objection(tmp_path):
    scale = numpy_helper.from_array(np.ones(WIDTH, "f4"), "s")
    model = model_of([helper.make_node("SimplifiedLayerNormalization", ["x", "s"], ["y"])], [scale])
    model.graph.value_info.append(row("y"))
    source = load(write(model, tmp_path / "m.onnx"))
    with staged(source.model, tmp_path / "out.onnx", source) as result:
        assert "SimplifiedLayerNormalization" in source.objection and not result.warnings
        np.testing.assert_array_equal(output_of(result.path), output_of(source.path))
