"""Tiny decoders with real attention and caches, in the folders that exporters write."""

import json

import numpy as np
import onnx
from onnx.helper import make_graph

from tests.nets import Net, describe, uniform

WIDTH, VOCABULARY = 32, 200
WORDS = [f"w{number}" for number in range(VOCABULARY)]


def gated_language_model(width=192, vocabulary=1024, depth=3):
    """With a tied head. The first block matters most, and few tokens are likely."""
    net = Net("gated")
    net.sizes["batch"] = [16]
    common = net.rng.permutation(vocabulary)[:100]
    ids = net.input("input_ids", ["batch", 12], lambda rng, shape: rng.choice(common, shape), "i8")
    rows = net.rng.normal(0, 0.3, (vocabulary, width))
    rows[:, 0] = np.where(np.isin(np.arange(vocabulary), common), 2.0, 0.0)
    table = net.const(rows, "table")
    x = net.op(
        "Add",
        net.op("Gather", table, ids),
        net.op("Gather", net.random(12, width, scale=0.3), net.const(np.arange(12))),
    )
    for block in range(depth):
        y = net.op("LayerNormalization", x, net.const(np.geomspace(0.1, 3, width)))
        gate, up = (net.project(y, width, 2 * width) for _ in "ab")
        y = net.project(
            net.op("Mul", net.op("Mul", gate, net.op("Relu", gate)), up), 2 * width, width
        )
        x = net.op("Add", x, net.op("Mul", y, net.const(0.03**block)))
    shift = net.const(4.0 * (np.arange(width) == 0))
    x = net.op("LayerNormalization", x, net.const(np.full(width, 0.4)), shift)
    net.output(net.op("MatMul", x, net.op("Transpose", table), out="logits"))
    net.output(net.op("Identity", x, out="present.0.key"))
    net.common = common
    return net


def _weights(net):
    rng = np.random.default_rng(0)
    for name in ("q", "k", "v", "o", "cq", "ck", "cv"):
        net.const(rng.normal(0, WIDTH**-0.5, (WIDTH, WIDTH)), name)
    for name, shape in {
        "table": (VOCABULARY, WIDTH),
        "up": (WIDTH, 64),
        "down": (64, WIDTH),
    }.items():
        net.const(rng.normal(0, 1 if name == "table" else 0.2, shape), name)
    net.const(rng.normal(0, 0.4, (WIDTH, VOCABULARY)), "head")
    net.const(np.geomspace(0.05, 3, WIDTH), "gain")


def _attend(net, query, keys, values, causal=False):
    scores = net.op("MatMul", query, net.op("Transpose", keys, perm=[0, 1, 3, 2]))
    scores = net.op("Mul", scores, net.const(0.2))
    if causal:
        sizes = net.op("Shape", scores, start=2)
        seen = net.op("Sub", *(net.op("Gather", sizes, net.const(axis)) for axis in (1, 0)))
        blocked = net.op("Expand", net.const(-1e4), sizes)
        scores = net.op("Add", scores, net.op("Trilu", blocked, net.op("Add", seen, net.const(1))))
    return net.op("Squeeze", net.op("MatMul", net.op("Softmax", scores), values), net.const([1]))


def _step(net, cached, cross):
    """The names of the logits and the caches."""

    def head(x, weight):
        return net.op("Unsqueeze", net.op("MatMul", x, weight), net.const([1]))

    x = net.op("Gather", "table", "input_ids")
    y = net.op("LayerNormalization", x, "gain")
    own = [head(y, "k"), head(y, "v")]
    if cached:
        own = [net.op("Concat", *x, axis=2) for x in zip(_caches("decoder"), own, strict=True)]
    x = net.op("Add", x, net.op("MatMul", _attend(net, head(y, "q"), *own, causal=True), "o"))
    other = []
    if cross:
        other = (
            _caches("encoder")
            if cached
            else [head("encoder_hidden_states", w) for w in ("ck", "cv")]
        )
        x = net.op("Add", x, net.op("Mul", _attend(net, head(x, "cq"), *other), net.const(3.0)))
    x = net.op("Add", x, net.op("MatMul", net.op("Relu", net.op("MatMul", x, "up")), "down"))
    if cached:  # as optimum leaves them
        other = [net.op("Identity", net.const(np.zeros((0, 1, 1, WIDTH)))) for _ in other]
    return [net.op("MatMul", x, "head"), *own, *other]


def _caches(side, stem="past_key_values"):
    return [f"{stem}.0.{side}.{kind}" for kind in ("key", "value")]


def decoder(form, cross):
    """`form` is first, cached or merged."""
    net = Net(form)
    _weights(net)
    sides = ["decoder", "encoder"][: 1 + cross]
    net.input("input_ids", ["batch", "tokens"], dtype="i8")
    if cross and form != "cached":
        net.input("encoder_hidden_states", ["batch", "source", WIDTH])
    for side in sides if form != "first" else ():
        for name in _caches(side):
            net.input(name, ["batch", 1, f"{side}_length", WIDTH])
    names = ["logits", *(name for side in sides for name in _caches(side, "present"))]
    if form == "merged":
        net.input("use_cache_branch", [1], dtype=bool)
        branches = {}
        for name, cached in (("then_branch", True), ("else_branch", False)):
            results = [onnx.ValueInfoProto(name=x) for x in _step(net, cached, cross)]
            branches[name] = make_graph(net.graph.node, name, [], results)
            del net.graph.node[:]
        net.graph.node.append(onnx.helper.make_node("If", ["use_cache_branch"], names, **branches))
    else:
        names = names[:3] if form == "cached" else names
        for name, result in zip(names, _step(net, form == "cached", cross), strict=False):
            net.op("Identity", result, out=name)
    net.graph.output.append(describe("logits", ["batch", "tokens", VOCABULARY]))
    net.graph.output.extend(describe(name, [None, 1, None, WIDTH]) for name in names[1:])
    return net.model


def encoder():
    net = Net("encoder")
    ids = net.input("input_ids", ["batch", "source"], uniform(0, VOCABULARY), "i8")
    x = net.op("Tanh", net.dense(net.op("Gather", net.random(VOCABULARY, WIDTH), ids), WIDTH, 64))
    net.op("Identity", net.dense(x, 64, WIDTH), out="last_hidden_state")
    net.graph.output.append(describe("last_hidden_state", ["batch", "source", WIDTH]))
    return net.model


FILES = {
    "encoder_model.onnx": lambda cross: encoder(),
    "decoder_model_merged.onnx": lambda cross: decoder("merged", cross),
    "decoder_model.onnx": lambda cross: decoder("first", cross),
    "decoder_with_past_model.onnx": lambda cross: decoder("cached", cross),
    "model.onnx": lambda cross: decoder("cached", cross),
}


def export(folder, *names):
    """The folder, and a file of text beside it."""
    folder.mkdir(parents=True)
    for name in names:
        onnx.save(FILES[name]("encoder_model.onnx" in names), folder / name)
    model = {"type": "WordLevel", "unk_token": "w0", "vocab": {w: i for i, w in enumerate(WORDS)}}
    tokenizer = {"version": "1.0", "pre_tokenizer": {"type": "Whitespace"}, "model": model}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "generation_config.json").write_text(
        '{"decoder_start_token_id": 1, "eos_token_id": 2}'
    )
    rng, text = np.random.default_rng(0), folder.with_name("text.txt")
    text.write_text("".join(" ".join(rng.choice(WORDS, 24)) + "\n" for _ in range(24)))
    return folder, text
