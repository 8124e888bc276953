"""Detection: the boxes that are kept, lost and new, after the usual threshold and suppression."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Self

import numpy as np

from quantcli.evaluate.bootstrap import Sums
from quantcli.evaluate.record import Answer
from quantcli.evaluate.rows import matched_rows
from quantcli.evaluate.tasks.boxes import ULTRALYTICS_TASKS, Boxes, Form, form_of
from quantcli.evaluate.tasks.evidence import Evidence, picture_in
from quantcli.evaluate.tasks.task import Finding, Loss, Task, Usage, hellinger
from quantcli.model.outputs import Outputs
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch

# Ultralytics' defaults for showing boxes, and the overlap at which Pascal VOC counts a hit.
_SUPPRESSING_IOU, _MATCHING_IOU, _MOST_BOXES = 0.45, 0.5, 300
_ENOUGH_BOXES = 10
_BOXES_SHOWN = 50


class Detection(Task):
    name, needs = "detection", "boxes with scores, raw or after TopK or NonMaxSuppression"
    usage = Usage(channels_compete=True)
    quotes_data = False
    measure = "F1 of the boxes"

    def __init__(self, evidence: Evidence, form: Form) -> None:
        super().__init__(evidence, form.reason, *form.outputs)
        self._form = form
        if form.is_picked or (len(form.outputs) > 1 and evidence.has("TopK")):  # as for queries
            self.unordered = tuple(dict.fromkeys((*form.outputs, *self.unordered)))
        self.partly_read = form.outputs if form.rest else ()
        self.sources += [form.source] if form.source else []

    @classmethod
    def stated_by(cls, evidence: Evidence) -> str | None:
        if reason := evidence.stated.architecture("ForObjectDetection"):
            return reason
        task = evidence.model.metadata_props.get("task")
        return f"its metadata has the task {task}" if task in ULTRALYTICS_TASKS else None

    @classmethod
    def recognise(cls, evidence: Evidence) -> Self | None:
        return cls(evidence, form) if (form := form_of(evidence)) else None

    def unread(self, name: str, want: Array, got: Array) -> tuple[Array, Array] | None:
        if name not in self.outputs:
            return want, got
        return self._form.rest(want, got) if self._form.rest else None

    def _found(self, boxes: Boxes) -> Array:
        """Rows of (corners, score, class), the surest first."""
        scores = boxes.scores.max(1)
        classes = boxes.scores.argmax(1) if boxes.classes is None else boxes.classes
        order = np.argsort(-scores, kind="stable")[: (scores > self._form.threshold).sum()]
        left = np.column_stack([boxes.corners[order], scores[order], classes[order]]).astype(float)
        kept = list[Array]()
        while len(left) and len(kept) < _MOST_BOXES:
            kept.append(left[0])
            left = left[1:][_overlaps(left[:1], left[1:])[0] < _SUPPRESSING_IOU]
        return np.reshape(kept, (-1, 6))

    def findings(self, want: Outputs, got: Outputs, batch: Batch) -> Iterator[Finding]:
        pairs = zip(self._form.read(want), self._form.read(got), strict=False)
        for index, pair in enumerate(pairs):
            a, b = map(self._found, pair)
            overlaps, kept, new = _overlaps(a, b), np.zeros(len(a), bool), np.ones(len(b), bool)
            for row in range(len(a) if len(b) else 0):
                best = (overlaps[row] * new).argmax()
                if new[best] and overlaps[row, best] >= _MATCHING_IOU:
                    kept[row], new[best] = True, False
            by_class = [
                (int(x), int(hit), int(not hit), 0) for x, hit in zip(a[:, 5], kept, strict=True)
            ]
            by_class += [(int(x), 0, 0, 1) for x in b[new, 5]]
            counts = 2 * kept.sum(), len(a) + len(b), (~kept).sum(), new.sum()
            picture = picture_in(batch, index)
            answers = partial(self._answers, a, b, None if picture is None else picture.shape)
            change = float(a[~kept, 4].sum() + b[new, 4].sum())
            yield Finding(counts, change, answers, by_class=by_class)

    def _answers(
        self, want: Array, got: Array, shape: tuple[int, ...] | None
    ) -> tuple[Answer, Answer]:
        in_pixels = np.abs(np.vstack([want, got])[:, :4]).max(initial=0) > 2
        size = np.array(shape[1::-1] * 2 if shape and in_pixels else (1,) * 4)

        def told(rows: Array) -> Answer:
            labels = [f"{self.label(int(row[5]))} {row[4]:.0%}" for row in rows[:_BOXES_SHOWN]]
            corners = (rows[:_BOXES_SHOWN, :4] / size).clip(0, 1).round(4).tolist()
            boxes: Any = tuple((*box, label) for box, label in zip(corners, labels, strict=True))
            more = f" and {len(rows) - 3} more" if len(rows) > 3 else ""
            return Answer(
                text=", ".join(labels[:3]) + more or "nothing", boxes=boxes if shape else ()
            )

        return told(want), told(got)

    def summary(self, sums: Sums, details: Sequence[Any], seed: int) -> dict[str, Any]:
        twice, _, lost, new = (round(total) for total in sums.total)
        found = twice // 2 + lost
        few = {0: "nothing", 1: "only one box"}.get(found, f"only {found} boxes")
        problem = f"the original finds {few} in the data"
        counts = {"kept": twice // 2, "lost": lost, "new": new}
        return counts | {"problem": problem if found < _ENOUGH_BOXES else None}

    def own_loss(self, want: Outputs, got: Outputs, batch: Batch) -> list[Loss]:
        """The scores, and each box's movement for its size, weighted by its score."""
        shaped = matched_rows(want, got, self.unordered)
        if self.unordered and want[self.outputs[0]].ndim == 3:  # matching has joined the samples
            want, got = ({name: x[name][None] for name in self.outputs} for x in shaped)
        elif self.unordered:
            want, got = shaped
        rows = np.zeros((2, 2))
        for a, b in zip(self._form.read(want), self._form.read(got), strict=False):
            if a.scores.shape != b.scores.shape:
                rows += 1
                continue
            weights, sides = a.scores.max(1), np.abs(a.corners[:, 2:] - a.corners[:, :2]).sum(1)
            moved = np.square(a.corners - b.corners).sum(1) / np.maximum(sides, 1e-6) ** 2
            rows[0] += a.scores.sum(), hellinger(a.scores, b.scores)
            rows[1] += weights.sum(), weights @ np.minimum(moved, 1)
        return [(signal, noise) for signal, noise in rows.tolist()]


def _overlaps(first: Array, second: Array) -> Array:
    """The IoU of each pair of boxes; 0 where their classes differ."""
    a, b = first[:, None], second[None]
    shared = (
        (np.minimum(a[..., 2:4], b[..., 2:4]) - np.maximum(a[..., :2], b[..., :2])).clip(0).prod(2)
    )
    areas = [(x[..., 2:4] - x[..., :2]).prod(2) for x in (a, b)]
    equal = (a[..., :4] == b[..., :4]).all(2)  # even if they have no area
    iou = np.where(equal, 1, shared / np.maximum(areas[0] + areas[1] - shared, 1e-30))
    return np.asarray(iou * (a[..., 5] == b[..., 5]))
