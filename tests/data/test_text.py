import json
import sys
import tracemalloc

import pytest

from quantcli.config.data import Data
from quantcli.data.open import open_data
from quantcli.system.errors import DataError
from tests.data.specs import labels_in, opened, spec

WORDS = ["[UNK]", "good", "film", "café", ",", '"', "no", "[PAD]"]
IDS, MASK = (spec(name, "batch", "tokens", dtype="i8") for name in ("input_ids", "attention_mask"))


@pytest.fixture
def folder(tmp_path):
    model = {
        "type": "WordLevel",
        "unk_token": "[UNK]",
        "vocab": {w: i for i, w in enumerate(WORDS)},
    }
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "a.txt").write_text("good film , café\nno\n", "utf-8")
    return tmp_path


def fed(batches, name="input_ids"):
    return [batch.feeds[name].tolist() for batch in batches]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_line_is_a_sample_without_padding(folder, encoding):
    (folder / "a.txt").write_bytes("good film, café\r\n\r\nno \r\n".encode(encoding))
    batches = opened(folder, IDS, MASK)
    assert fed(batches) == [[[1, 2, 4, 3]], [[6]]]
    assert batches[1].source.endswith("a.txt:3")


def test_lines_are_cut_and_padded_to_a_fixed_length(folder):
    batches = opened(folder / "a.txt", *(spec(s.name, 2, 3, dtype="i4") for s in (IDS, MASK)))
    assert fed(batches) == [[[1, 2, 4], [6, 7, 7]]]
    assert fed(batches, MASK.name) == [[[1, 1, 1], [1, 0, 0]]]


def test_the_length_and_the_batch_size_can_be_set(folder):
    assert fed(opened(folder, IDS, batch_size=2, text={"max_length": 2})) == [[[1, 2], [6, 7]]]


def test_a_decoder_gets_positions_and_an_empty_cache(folder):
    past = spec("past_key_values.0.key", "batch", 2, "past", 8)
    batch = opened(folder, IDS, spec("position_ids", "batch", "tokens", dtype="i8"), past)[0]
    assert batch.feeds["position_ids"].tolist() == [[0, 1, 2, 3]]
    assert batch.feeds[past.name].shape == (1, 2, 0, 8)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", 'text,label\n"good, ""film",1\nno,0\n'),
        ("t.csv", 'Reviews;\n;\nLabel;Sentence\n1;"good, ""film"\n;\n0;no\n'),
        ("t.tsv", 'sentence\tlabel\ngood, "film\t1\nno\t0\n'),
        ("t.tsv", 'sentence\tlabel\n"good, ""film"\t1\nno\t0\n'),
    ],
)
def test_a_table_gives_text_and_labels(folder, name, content):
    (folder / name).write_text(content)
    batches = opened(folder / name, IDS)
    assert (fed(batches), labels_in(batches)) == ([[[1, 4, 5, 2]], [[6]]], [1, 0])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.csv", "sentence1,sentence2\ngood film,no\n"),
        ("t.tsv", "Passage\tQuery\nno\tgood film\n"),
        ("t.jsonl", '{"query": "good film", "passage": "no"}'),
    ],
)
def test_pairs_are_read_and_reported(folder, name, content):
    (folder / name).write_text(content)
    batches = opened(folder / name, IDS)
    assert fed(batches) == [[[1, 2, 6]]] and "as a pair" in batches.remarks[0]


def amend(folder, config, **keys):
    saved = json.loads((folder / "tokenizer.json").read_text())
    (folder / "tokenizer.json").write_text(json.dumps(saved | keys))
    (folder / "tokenizer_config.json").write_text(json.dumps(config), "utf-8-sig")


def test_a_length_that_was_left_in_the_tokenizer_does_not_cut_the_text(folder):
    left = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    amend(folder, {"model_max_length": 3}, truncation=left)
    assert fed(opened(folder, IDS))[0] == [[1, 2, 4]]


def test_each_window_of_a_chat_or_a_text_starts_as_it_does(folder):
    pieces = [{"SpecialToken": {"id": "no", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    first = {"no": {"id": "no", "ids": [6], "tokens": ["no"]}}
    opening = {"type": "TemplateProcessing", "single": pieces, "pair": pieces}
    template = "no {% for turn in messages %}{{ turn.content }} , {% endfor %}"
    amend(folder, {"chat_template": template}, post_processor=opening | {"special_tokens": first})
    turns = [{"role": "user", "content": "good"}, {"role": "assistant", "content": "film"}]
    (folder / "t.jsonl").write_text(json.dumps({"messages": turns}) + '\n"good , film ,"')
    past = spec("past_key_values.0.key", "batch", 2, "past", 8)
    batches = opened(folder / "t.jsonl", IDS, past, text={"max_length": 3})
    assert fed(batches) == [[[6, 1, 4]], [[6, 2, 4]]] * 2
    assert "chat template" in batches.remarks[0]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.txt", b"good\ncaf\xe9", r"a\.txt:2: this is not UTF-8"),
        ("a.txt", b"\n\n", "no samples"),
        ("t.csv", b"1,2,3", "no column headed `text`"),
        ("t.csv", b"text,label\ngood, film,1", r"t\.csv:2: more cells"),
        ("t.csv", b'text,label\n"good,1\nno,0', r"t\.csv:2: not valid CSV"),
        ("t.csv", b"text,label\n,1", r"t\.csv:2: the text is empty"),
        ("t.csv", b"text,label\nno,1\nTotal,1", "row of totals"),
        ("t.csv", b"text,label\nno,3.8", "remove or rename"),
        ("0.jsonl", b'{"messages": [{"role": "user"}]}', "no chat template"),
        ("tokenizer.json", b"[]", "is not a tokenizer"),
    ],
)
def test_bad_text_is_explained(folder, name, content, words):
    (folder / name).write_bytes(content)
    with pytest.raises(DataError, match=words):
        opened(folder, IDS)


def test_what_text_needs_is_named(folder, monkeypatch):
    with pytest.raises(DataError, match="cannot feed the input 'pixels'"):
        opened(folder, IDS, spec("pixels", "batch", 3))
    with pytest.raises(DataError, match="needs a tokenizer"):
        opened(folder, IDS, text={"tokenizer": folder / "none.json"})
    monkeypatch.setitem(sys.modules, "transformers", None)
    with pytest.raises(DataError, match=r"\.\[text\]"):
        opened(folder, IDS)


def test_accents_that_are_stored_apart_from_their_letters(folder):
    (folder / "a.txt").write_text("good cafe\N{COMBINING ACUTE ACCENT}", "utf-8")
    assert fed(opened(folder, IDS)) == [[[1, 3]]]


@pytest.mark.parametrize(("name", "head"), [("b.txt", ""), ("b.csv", "text\n")])
def test_lines_that_max_samples_skips_are_not_kept(folder, name, head):
    (folder / name).write_text(head + "good film\n" * 20_000 + "no no no\n" * 20_000)
    tracemalloc.start()
    batches = open_data(folder / name, [IDS], Data(), max_samples=40)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000 and len(batches) == 40
    assert {len(ids[0]) for ids in fed(batches)} == {2, 3}
