"""A small model for each task, in each form that is recognised."""

import numpy as np

from tests.nets import Net, describe, uniform


def pictures(name, size=16):
    net = Net(name)
    return net, net.op("Relu", net.conv(net.input("x", ["batch", 3, size, size]), 3, 8))


def pooled(name, width):
    net, x = pictures(name)
    return net, net.dense(
        net.op("Flatten", net.op("MaxPool", x, kernel_shape=[8, 8], strides=[8, 8])), 32, width
    )


def finished(net, *outputs):
    net.output(*outputs)
    return net


def denoiser():
    net, x = pictures("denoiser")
    return finished(net, net.op("Sigmoid", net.conv(x, 8, 3)))


def regressor():
    net = Net("regressor")
    return finished(
        net, net.dense(net.op("Relu", net.dense(net.input("x", ["batch", 32]), 32, 32)), 32, 10)
    )


def bounded(width):
    """Coordinates or levels, which a Sigmoid keeps within 0 and 1."""
    net, x = pooled("bounded", width)
    return finished(net, net.op("Sigmoid", x))


def scores(width, last=None, **attributes):
    net = Net("scores")
    y = net.op(
        "Mul", net.dense(net.input("x", ["batch", 32]), 32, width), net.const(4.0), out="logits"
    )
    return finished(net, net.op(last, y, out="probabilities", **attributes) if last else y)


def candidates(net, x, classes, bias=-3.5):
    """Boxes as centre and size, [batch, 4, 256]; and their class logits, [batch, classes, 256]."""

    def rows(count, gain, offset):
        y = net.op("Reshape", net.conv(x, 8, count), net.const([0, count, 256]))
        return net.op("Add", net.op("Mul", y, net.const(gain)), net.const(offset))

    grid = np.vstack([np.indices((16, 16)).reshape(2, -1) * 4.0, np.full((2, 256), 6.0)])
    return rows(4, 0.3, grid), rows(classes, 1.5, bias)


def rows_last(net, x):
    return net.op("Transpose", x, perm=[0, 2, 1])


def yolo():
    net, x = pictures("yolo")
    boxes, logits = candidates(net, x, 3)
    return finished(net, net.op("Concat", boxes, net.op("Sigmoid", logits), axis=1))


def yolo_with_objectness():
    net, x = pictures("yolo5")
    boxes, logits = candidates(net, x, 4, np.array([[-3.0], [1], [1], [1]]))
    parts = (rows_last(net, each) for each in (boxes, net.op("Sigmoid", logits)))
    return finished(net, net.op("Concat", *parts, axis=2))


def detr():
    net, x = pictures("detr")
    boxes, logits = candidates(net, x, 4, np.array([[0.0], [0], [0], [3]]))
    boxes = net.op("Div", rows_last(net, boxes), net.const(64.0), out="pred_boxes")
    return finished(net, net.op("Identity", rows_last(net, logits), out="logits"), boxes)


def top_k():
    net, x = pictures("top k")
    boxes, logits = candidates(net, x, 1, -2.0)
    best = net.op("TopK", net.op("Sigmoid", logits), net.const([20]))
    net.graph.node[-1].output.append("at")
    picked = net.op("GatherElements", boxes, net.op("Tile", "at", net.const([1, 4, 1])), axis=2)
    return finished(net, rows_last(net, net.op("Concat", picked, best, axis=1)))


def suppressed(indices_only=False):
    net, x = pictures("suppressed")
    net.sizes["batch"] = [1]
    boxes, logits = candidates(net, x, 3, -2.5)
    boxes, p = rows_last(net, boxes), net.op("Sigmoid", logits)
    limits = net.const([100]), net.const([0.45]), net.const([0.25])
    rows = net.op("NonMaxSuppression", boxes, p, *limits, center_point_box=1)
    if indices_only:
        return finished(net, rows)
    places = net.op("Gather", rows, net.const([0, 2]), axis=1)
    classes = net.op("Gather", rows, net.const(1), axis=1)
    return finished(net, net.op("GatherND", boxes, places), net.op("GatherND", p, rows), classes)


def mask(channels, last, gain=3.0, **attributes):
    net, x = pictures("mask")
    return finished(
        net, net.op(last, net.op("Mul", net.conv(x, 8, channels), net.const(gain)), **attributes)
    )


def encoder():
    net = Net("encoder")
    x = net.op("Gather", net.random(100, 32), net.tokens(100))
    net.input(
        "attention_mask",
        ["batch", 12],
        lambda rng, shape: np.arange(12) < rng.integers(4, 13, (shape[0], 1)),
        "i8",
    )
    return finished(net, net.op("Identity", net.dense(x, 32, 32), out="last_hidden_state"))


def reader(frames_first=False):
    net = Net("reader")
    y = net.dense(net.input("x", ["batch", 12, 16]), 16, 20)
    y = net.op("Add", net.op("Mul", y, net.const(8.0)), net.const(16.0 * (np.arange(20) == 0)))
    y = net.op("Softmax", y)
    return finished(net, net.op("Transpose", y, perm=[1, 0, 2]) if frames_first else y)


def language_model():
    net = Net("language")
    net.sizes |= {"tokens": [12], "past": [0]}
    ids = net.input("input_ids", ["batch", "tokens"], uniform(0, 100), "i8")
    past = net.input("past_key_values.0.value", ["batch", "past", 4])
    x = net.op("Gather", net.random(100, 32), ids)
    logits = net.op("Mul", net.dense(x, 32, 100), net.const(2.0), out="logits")
    # Its channels cancel, so quantization ruins it, as it does the last values of a real cache.
    twin = net.rng.normal(size=(32, 4))
    pair = (
        net.op("MatMul", x, net.const(twin + net.rng.normal(0, 1e-4, twin.shape))) for _ in "ab"
    )
    cache = net.op("Concat", past, net.op("Sub", *pair), axis=1, out="present.0.value")
    return finished(net, logits, cache)


def reranker():
    net = scores(1)
    net.config = {"architectures": ["BertForSequenceClassification"]}
    return net


def voice(samples_a_frame=64):
    """It predicts how many frames each token lasts, and gives a waveform of that length."""
    net = Net("voice")
    net.sizes["batch"] = [1]
    x = net.op("Gather", net.random(100, 32), net.input("ids", [1, 24], uniform(0, 100), "i8"))
    logarithms = net.op("Add", net.op("Mul", net.project(x, 32, 1), net.const(0.2)), net.const(1.5))
    frames = net.op("Reshape", net.op("Ceil", net.op("Exp", logarithms)), net.const([-1]))
    ends = net.op("CumSum", frames, net.const(0))
    time = net.op("Range", net.const(0.0), net.op("ReduceSum", frames, keepdims=0), net.const(1.0))
    passed = net.op("GreaterOrEqual", net.op("Unsqueeze", time, net.const([1])), ends)
    tokens = net.op("ReduceSum", net.op("Cast", passed, to=7), net.const([1]), keepdims=0)
    x = net.op("Relu", net.dense(net.op("Gather", x, tokens, axis=1), 32, 128))
    wave = net.op("Tanh", net.dense(x, 128, samples_a_frame))
    net.op("Reshape", wave, net.const([1, -1]), out="sound")
    net.graph.output.append(describe("sound", [1, "samples"]))
    return net


EXAMPLES = {
    "none": [
        *(denoiser, regressor),
        *(lambda: finished(*pooled("landmarks", 10)), lambda: bounded(1), lambda: bounded(10)),
        lambda: mask(1, "Sigmoid", 1.0),
    ],
    "speech": [voice],
    "ranking": [reranker],
    "classification": [
        lambda: scores(10),
        lambda: scores(10, "Softmax"),
        lambda: scores(1, "Sigmoid"),
        lambda: scores(5, "Sigmoid"),
    ],
    "detection": [yolo, yolo_with_objectness, detr, top_k, suppressed],
    "segmentation": [lambda: mask(1, "Sigmoid", 60.0), lambda: mask(4, "Softmax", axis=1)],
    "embedding": [encoder],
    "ctc": [reader, lambda: reader(frames_first=True)],
    "language-model": [language_model],
}
