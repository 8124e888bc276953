"""Reading boxes from a detector's outputs, in the forms that exporters write."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from quantcli.evaluate.tasks.evidence import (
    Evidence,
    is_probability,
    log_softmax,
    sigmoid,
    sums_to_one,
)
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array

ULTRALYTICS_TASKS = ("detect", "segment", "pose", "obb")
_FEWEST_ANCHORS = 16
_LEAST_SCORE = 0.25

Pair = tuple[Array, Array]


@dataclass(frozen=True)
class Boxes:
    """One sample's candidates: `corners` is [rows, 4], and `scores` is [rows, classes]."""

    corners: Array
    scores: Array
    # Where the model has chosen already, `scores` has one column and these are the classes.
    classes: Array | None = None


@dataclass(frozen=True)
class Form:
    """How some outputs hold boxes."""

    reason: str
    outputs: tuple[str, ...]
    read: Callable[[Outputs], Iterator[Boxes]]
    threshold: float = _LEAST_SCORE
    # Of two models' output, what stands beside the boxes: keypoints, angles or mask weights.
    rest: Callable[[Array, Array], Pair] | None = None
    # Whether the order of the rows follows from their scores.
    is_picked: bool = False
    # Where the layout is stated.
    source: str | None = None


def form_of(evidence: Evidence) -> Form | None:
    forms = (find(evidence) for find in (_ultralytics, _picked_apart, _picked_rows, _pair, _head))
    return next(filter(None, forms), None)


def _ultralytics(evidence: Evidence) -> Form | None:
    """Their metadata has the task, the classes, and whether the graph picks the boxes."""
    metadata = evidence.model.metadata_props
    name, x = next(iter(evidence.results.items()))
    if metadata.get("task") not in ULTRALYTICS_TASKS or x.ndim != 3 or x.dtype.kind != "f":
        return None
    reason, source = f"{name} holds its boxes", "Their layout is that in Ultralytics' metadata."
    classes, has_nms = len(evidence.classes), "'nms': True" in metadata.get("args", "")
    if metadata.get("end2end") == "True" or has_nms or name in evidence.picked:
        if x.shape[2] < 6:
            return None
        # Each row has a box, its score, its class, and then whatever the task adds.
        read = partial(_rows, name, 0, 4, 5, metadata["task"] != "obb", False)
        rest = _beside_picked_boxes if x.shape[2] > 6 else None
        return Form(reason, (name,), read, rest=rest, is_picked=True, source=source)
    # RT-DETR has a row for each query, where YOLO has a column for each anchor.
    flip = x.shape[2] != 4 + classes
    width = x.shape[1 if flip else 2]
    if (
        not classes
        or width < 4 + classes
        or (metadata["task"] == "detect") != (width == 4 + classes)
    ):
        return None
    read = partial(_anchors, name, flip, 4 + classes, False, False)
    rest = partial(_columns_from, 4 + classes, flip) if width > 4 + classes else None
    return Form(reason, (name,), read, rest=rest, is_picked=not flip, source=source)


def _columns_from(start: int, flip: bool, want: Array, got: Array) -> Pair:
    return (want[:, start:], got[:, start:]) if flip else (want[..., start:], got[..., start:])


def _beside_picked_boxes(want: Array, got: Array) -> Pair:
    """The rows under the threshold only fill the list, and differ from model to model."""
    if want.shape != got.shape:
        return want[..., 6:], got[..., 6:]
    found = want[..., 4] > _LEAST_SCORE
    return want[found][:, 6:], got[found][:, 6:]


def _is_cornered(boxes: Array) -> bool:
    """Whether they are corners, and not a centre and a size."""
    return bool((boxes[..., 2:4] >= boxes[..., :2]).all())


def _corners(boxes: Array, cornered: bool) -> Array:
    half = boxes[..., 2:4] / 2
    return boxes if cornered else np.concatenate([boxes[..., :2] - half, boxes[..., :2] + half], -1)


def _are_boxes(boxes: Array) -> bool:
    return _is_cornered(boxes) or bool((boxes[..., 2:4] >= 0).all())


def _head(evidence: Evidence) -> Form | None:
    """YOLO's: for each anchor a box, perhaps an objectness, the classes, and perhaps more."""
    for name, x in evidence.floats(3):
        flip = x.shape[1] < x.shape[2]
        rows = x.swapaxes(1, 2) if flip else x
        within = (rows.min((0, 1)) >= 0) & (rows.max((0, 1)) <= 1)
        end = 4 + int(np.cumprod(within[4:]).sum())
        joined = evidence.ends_in(name, "Concat", within=2) and evidence.has("Sigmoid")
        likely = joined and evidence.has_picture and rows.shape[1] >= _FEWEST_ANCHORS
        if end == 4 or not (evidence.forced or (likely and _are_boxes(rows))):
            continue
        # Behind an objectness, even the background's anchors are sure of some class.
        best = float(np.median(rows[..., 5:end].max(2))) if end > 5 else 0
        objectness = best > max(0.05, 4 * float(np.median(rows[..., 4])))
        cornered = _is_cornered(rows)
        reason = f"{name} has a box and {end - 4 - objectness} class scores for each anchor"
        rest = partial(_columns_from, end, flip) if end < rows.shape[2] else None
        read = partial(_anchors, name, flip, end, objectness, cornered)
        return Form(reason, (name,), read, rest=rest)
    return None


def _anchors(
    name: str, flip: bool, end: int, objectness: bool, cornered: bool, outputs: Outputs
) -> Iterator[Boxes]:
    for rows in outputs[name].swapaxes(1, 2) if flip else outputs[name]:
        scores = rows[:, 5:end] * rows[:, 4:5] if objectness else rows[:, 4:end]
        yield Boxes(_corners(rows[:, :4], cornered), scores)


def _pair(evidence: Evidence) -> Form | None:
    """DETR's and SSD's: boxes in one output, and each one's class scores in another."""
    every = dict(evidence.floats(3))
    fours = sorted(
        (k for k, x in every.items() if x.shape[2] == 4), key=lambda k: "box" not in k.lower()
    )
    if not fours or not _are_boxes(every[fours[0]]):
        return None
    boxes, shape = fours[0], every[fours[0]].shape[:2]
    name = next((k for k, x in every.items() if k != boxes and x.shape[:2] == shape), None)
    if name is None:
        return None
    has_scores = evidence.has_picture and is_probability(every[name])
    if not (evidence.forced or has_scores or "box" in boxes.lower()):
        return None
    x, cornered = every[name], _is_cornered(every[boxes])
    given, best = is_probability(x), x.argmax(2)
    # The class of "no object" is the first or the last, and wins nearly everywhere.
    empty = next((i for i in (x.shape[2] - 1, 0) if (best == i).mean() > 0.5), None)
    softmax = sums_to_one(x) if given else empty is not None and np.median(x.max(2)) > 0

    def read(outputs: Outputs) -> Iterator[Boxes]:
        for corners, scores in zip(outputs[boxes], outputs[name], strict=True):
            if not given:
                scores = np.exp(log_softmax(scores)) if softmax else sigmoid(scores)
            if softmax and empty is not None:
                scores = scores * (np.arange(scores.shape[1]) != empty)
            yield Boxes(_corners(corners, cornered), scores)

    reason = f"{boxes} holds boxes, and {name} their class scores"
    return Form(reason, (boxes, name), read, 0.5 if softmax else _LEAST_SCORE)


def _picked_apart(evidence: Evidence) -> Form | None:
    """Boxes, scores and perhaps classes, each an output, that the graph has picked."""
    every = {k: x for k, x in evidence.results.items() if k in evidence.picked or evidence.forced}
    boxes = next(
        (
            k
            for k, x in every.items()
            if x.ndim in (2, 3) and x.shape[-1] == 4 and x.dtype.kind == "f"
        ),
        None,
    )
    if boxes is None or not _are_boxes(every[boxes]):
        return None
    shape, cornered = every[boxes].shape[:-1], _is_cornered(every[boxes])
    lists = [k for k, x in every.items() if x.shape in (shape, (*shape, 1))]
    ids = next(
        (
            k
            for k in lists
            if every[k].dtype.kind in "iu" or any(w in k.lower() for w in ("class", "label"))
        ),
        None,
    )
    scores = next((k for k in lists if k != ids), None)
    if scores is None and evidence.picked.get(boxes) != "NonMaxSuppression":
        return None

    def read(outputs: Outputs) -> Iterator[Boxes]:
        x = outputs[boxes] if len(shape) == 2 else outputs[boxes][None]
        p = outputs[scores].reshape(x.shape[:2]) if scores else np.ones(x.shape[:2])
        classes = outputs[ids].reshape(x.shape[:2]) if ids else np.zeros(x.shape[:2])
        for index, corners in enumerate(x):
            yield Boxes(
                _corners(corners, cornered),
                p[index, :, None].astype(float),
                classes[index].astype(int),
            )

    names = tuple(filter(None, (boxes, scores, ids)))
    return Form(
        f"{boxes} holds the boxes that {evidence.picked.get(boxes)} has picked", names, read
    )


def _picked_rows(evidence: Evidence) -> Form | None:
    """One row for each picked box; or NonMaxSuppression's own rows of (sample, class, index)."""
    for name, x in evidence.results.items():
        by, width = evidence.picked.get(name), x.shape[-1] if x.ndim in (2, 3) else 0
        reason = f"{name} lists the boxes that {by} has picked"
        if by == "NonMaxSuppression" and width == 3 and x.dtype.kind == "i":
            return Form(reason, (name,), partial(_indices, name))
        listed = by or (evidence.forced and x.ndim == 2)
        if listed and x.dtype.kind == "f" and width in (5, 6, 7):
            rows = x.reshape(-1, width)
            box, score, kind = _columns(rows)
            whole = rows[:, [i for i in (kind, 0 if width == 7 else None) if i is not None]]
            fits = not len(rows) or (is_probability(rows[:, score]) and not (whole % 1).any())
            if (fits or evidence.forced) and _are_boxes(rows[:, box : box + 4]):
                cornered = _is_cornered(rows[:, box : box + 4])
                read = partial(_rows, name, box, score, kind, cornered, width == 7)
                return Form(reason, (name,), read)
    return None


def _columns(rows: Array) -> tuple[int, int, int | None]:
    """Where the box starts, and the columns of the score and the class."""
    whole = (rows % 1 == 0).all(0) & bool(len(rows))
    if rows.shape[1] == 5:
        return 0, 4, None
    if rows.shape[1] == 6:
        leads = whole[0] and not whole[1] and not whole[5] and is_probability(rows[:, 1])
        return (2, 1, 0) if leads else (0, 5, 4) if whole[4] and not whole[5] else (0, 4, 5)
    return (3, 2, 1) if whole[1] and not whole[5] else (1, 6, 5)  # after the sample's number


def _rows(
    name: str,
    box: int,
    score: int,
    kind: int | None,
    cornered: bool,
    numbered: bool,
    outputs: Outputs,
) -> Iterator[Boxes]:
    x = outputs[name]
    for rows in x if x.ndim == 3 else [x]:
        corners = _corners(rows[:, box : box + 4], cornered)
        if numbered:  # the samples of a batch, moved so that their boxes cannot meet
            corners = corners + rows[:, :1].astype(np.float64) * 1e6
        classes = np.zeros(len(rows), int) if kind is None else rows[:, kind].astype(int)
        yield Boxes(corners, rows[:, score, None], classes)


def _indices(name: str, outputs: Outputs) -> Iterator[Boxes]:
    """Each index is a box of its own, which overlaps no other."""
    rows = outputs[name]
    places = 2.0 * rows[:, [2, 0]]
    yield Boxes(np.hstack([places, places + 1]), np.ones((len(rows), 1)), rows[:, 1])
