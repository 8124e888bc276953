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

_FEWEST_ANCHORS = 16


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
    threshold: float = 0.25


def form_of(evidence: Evidence) -> Form | None:
    return _picked_apart(evidence) or _picked_rows(evidence) or _pair(evidence) or _head(evidence)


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
        return Form(reason, (name,), partial(_anchors, name, flip, end, objectness, cornered))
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
    if name is None or not (evidence.forced or evidence.has_picture or "box" in boxes.lower()):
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
    return Form(reason, (boxes, name), read, 0.5 if softmax else 0.25)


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
            box, score, kind = _columns(x.reshape(-1, width))
            if _are_boxes(x[..., box : box + 4]):
                cornered = _is_cornered(x[..., box : box + 4])
                return Form(reason, (name,), partial(_rows, name, box, score, kind, cornered))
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
    name: str, box: int, score: int, kind: int | None, cornered: bool, outputs: Outputs
) -> Iterator[Boxes]:
    x = outputs[name]
    for rows in x if x.ndim == 3 else [x]:
        corners = _corners(rows[:, box : box + 4], cornered)
        if rows.shape[1] == 7:  # the samples of a batch, moved so that their boxes cannot meet
            corners = corners + rows[:, :1].astype(np.float64) * 1e6
        classes = np.zeros(len(rows), int) if kind is None else rows[:, kind].astype(int)
        yield Boxes(corners, rows[:, score, None], classes)


def _indices(name: str, outputs: Outputs) -> Iterator[Boxes]:
    """Each index is a box of its own, which overlaps no other."""
    rows = outputs[name]
    places = 2.0 * rows[:, [2, 0]]
    yield Boxes(np.hstack([places, places + 1]), np.ones((len(rows), 1)), rows[:, 1])
