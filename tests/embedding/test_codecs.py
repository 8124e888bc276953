"""The contract that every codec in the registry inherits, and the choice among them."""

import numpy as np
import pytest

from quantcli.quantize.embedding.codecs import CODECS
from quantcli.system.errors import ModelError
from tests.embedding.tables import compress, gaussian, largest_float, lookup, round_trip
from tests.nets import Net, run, sqnr_db

FLOOR_DB = {8: 28, 4: 11}


@pytest.fixture(params=[(c, b) for c in CODECS for b in (8, 4)], ids=lambda p: f"{p[0]}{p[1]}")
def settings(request):
    return {"codec": request.param[0], "bits": request.param[1]}


@pytest.mark.parametrize("shape", [(120, 64), (90, 37), (60, 3, 8), (2501,), (2500, 1)], ids=str)
def test_the_record_tells_what_the_runtime_gives(settings, shape):
    table = gaussian(*shape)
    decoded, record = round_trip(table, **settings)
    assert record.sqnr_db == pytest.approx(sqnr_db([table], [decoded]), abs=0.01)
    assert record.sqnr_db > FLOOR_DB[settings["bits"]]
    assert record.bytes_before == table.nbytes
    codebook_bits = 8 * 1024 / table.size
    assert 0 < record.bits_per_weight - settings["bits"] < 1 + codebook_bits
    if shape == (120, 64):
        cosines = (
            np.vecdot(table, decoded) / np.hypot.reduce(table, 1) / np.hypot.reduce(decoded, 1)
        )
        assert record.worst_row_cosine == pytest.approx(cosines.min(), abs=1e-5)
        assert cosines[record.worst_row] == pytest.approx(cosines.min(), abs=1e-5)


def test_zero_rows_stay_zero_beside_offset_columns(settings):
    table = gaussian(400, 64) + np.linspace(-0.4, 0.4, 64, dtype=np.float32)
    table[[0, 7]] = 0
    decoded, _ = round_trip(table, **settings)
    assert not decoded[[0, 7]].any()
    assert decoded[1:7].any(axis=1).all()


def test_a_table_of_zeros_stays_so(settings):
    decoded, record = round_trip(np.zeros((40, 32), np.float32), **settings)
    assert not decoded.any()
    assert (record.sqnr_db, record.worst_row_cosine) == (200, 1)


def test_threshold_clips(settings):
    table = gaussian(100, 64, scale=1)
    decoded, record = round_trip(table, threshold=0.5, **settings)
    assert np.abs(decoded).max() < 0.5 * 1.25
    assert sqnr_db([table.clip(-0.5, 0.5)], [decoded]) > FLOOR_DB[settings["bits"]]
    assert (record.threshold, record.clipped) == (0.5, np.mean(np.abs(table) > 0.5))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_size_of_the_values_does_not_matter(settings, scale):
    table = gaussian(40, 64, scale=scale)
    decoded, _ = round_trip(table, **settings)
    assert sqnr_db([table / scale], [decoded / scale]) > FLOOR_DB[settings["bits"]]


@pytest.mark.parametrize("shape", [(51, 32), (2051,)], ids=str)
def test_ids_at_the_ends_work_and_beyond_them_fail(settings, shape):
    model, _ = compress(lookup(gaussian(*shape)), **settings)
    count = shape[0]
    ids = [[0, count - 1], [-count, -1], []]
    ends, wrapped, empty = run(model, [{"ids": np.array(i, np.int64)} for i in ids], optimize=True)
    np.testing.assert_array_equal(ends["rows"], wrapped["rows"])
    assert empty["rows"].shape == (0, *shape[1:])
    for bad in (count, -count - 1):
        with pytest.raises(Exception, match=f"out of data bounds, idx={bad}"):
            run(model, [{"ids": np.array([bad])}], optimize=True)


@pytest.mark.parametrize("opset", [11, 21])
@pytest.mark.parametrize("shape", [(64, 64), (2051,)], ids=str)
def test_ids_may_be_empty_along_any_axis(shape, opset):
    net = Net()
    net.versions(opset, 10)
    net.output(
        net.op("Gather", net.random(*shape), net.input("ids", ["a", "b"], dtype="i8"), out="y")
    )
    model, _ = compress(net, bits=4, codec="codebook")
    for ids in ((3, 0), (0, 3), (0, 0), (2, 2)):
        (outputs,) = run(model, [{"ids": np.zeros(ids, np.int64)}], optimize=True)
        assert outputs["y"].shape == (*ids, *shape[1:])


def test_only_looked_up_rows_are_decoded(settings):
    table = gaussian(200, 64)
    model, _ = compress(lookup(table), **settings)
    assert largest_float(model) <= table.size / 16
    readers = model.graph.initializers["table_codes"].consumers()
    assert [node.op_type for node in readers] == ["Gather"]
    assert {node.domain for node in model.graph} == {""}


def uneven(rows: int, width: int) -> np.ndarray:
    """Heavy tails, and rows and columns of different sizes, as trained tables have."""
    rng = np.random.default_rng(0)
    table = rng.standard_t(6, (rows, width)) * rng.uniform(0.3, 1, (rows, 1))
    return (0.05 * table * rng.uniform(0.5, 1.5, width)).astype(np.float32)


@pytest.mark.parametrize(("bits", "wanted_db"), [(8, 43), (4, 21)])
def test_auto_is_the_most_accurate_within_the_budget(bits, wanted_db):
    table = uneven(600, 128)
    auto = compress(lookup(table), bits=bits)[1].tables[0]
    others = [compress(lookup(table), bits=bits, codec=c)[1].tables[0].sqnr_db for c in CODECS]
    assert auto.sqnr_db >= max(max(others) - 1.5 * (bits == 8), wanted_db)
    assert auto.bits_per_weight <= bits + 0.6


def test_columns_are_standardised_where_that_pays():
    table = gaussian(400, 128)
    assert not compress(lookup(table))[1].tables[0].standardised
    table[:, ::16] += 3
    record = compress(lookup(table))[1].tables[0]
    assert record.standardised
    assert record.sqnr_db > 55


@pytest.mark.parametrize("bits", [8, 4])
def test_quiet_rows_keep_their_own_precision(bits):
    table = gaussian(200, 64) * np.logspace(-12, 3, 200, dtype=np.float32)[:, None]
    _, record = round_trip(table, bits=bits)
    assert record.worst_row_cosine > {8: 0.9999, 4: 0.98}[bits]
    assert record.scales.max / record.scales.min > 1e14


@pytest.mark.parametrize("codec", ["auto", "block", "codebook"])
def test_block_size_need_not_divide_a_row(codec):
    _, record = round_trip(gaussian(100, 40), block_size=16, codec=codec)
    assert (record.block_size, record.scales.count) == (16, 300)
    assert record.sqnr_db > 44


def test_neighbours_survive_better_with_more_bits():
    recalls = [
        compress(lookup(gaussian(500, 32)), **settings)[1].tables[0].neighbour_recall
        for settings in ({}, {"bits": 4}, {"bits": 4, "codec": "abs_max", "threshold": 0.001})
    ]
    assert 1 >= recalls[0] > 0.97 > recalls[1] > 0.8 > recalls[2]


def test_float16_at_the_end_of_its_range_stays_finite():
    table = gaussian(64, 32, scale=1e5).clip(-65504, 65504).astype(np.float16)
    decoded, _ = round_trip(table, bits=4)
    assert np.isfinite(decoded).all()


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_a_value_that_is_not_finite_is_an_error(value):
    table = gaussian(5000, 32)
    table[4321, 5] = value
    with pytest.raises(ModelError, match="'table' holds NaN or infinity in row 4321"):
        compress(lookup(table), threshold=1.0)
