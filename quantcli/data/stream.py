"""The states of a streaming model, recorded by running the original over each clip."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from quantcli.data.piece import Piece, Reading, Rows, converted
from quantcli.graph import storage
from quantcli.numerics.arrays import Array
from quantcli.runtime.samples import Batch
from quantcli.runtime.seeding import seeded
from quantcli.runtime.session import Session
from quantcli.runtime.states import state_pairs
from quantcli.system.errors import DataError
from quantcli.system.progress import track

MAX_STATE_BYTES = 8 << 30


def carried_states(reading: Reading) -> dict[str, str]:
    """Each state's input, with the output that is its next value."""
    source = reading.companions.source
    return {fed: made for made, fed in state_pairs(source.model).items()} if source else {}


def with_states(piece: Piece, states: dict[str, str], reading: Reading) -> Piece:
    """`piece`, whose rows are single runs, with their states. A clip starts from zeros."""
    assert reading.companions.source and piece.clips is not None and piece.row_names
    specs, clips = {spec.name: spec for spec in reading.inputs}, piece.clips
    zeros = {
        name: np.zeros([x if isinstance(x, int) else 1 for x in spec.shape or ()], spec.dtype)
        for name, spec in specs.items()
        if name in states
    }
    size = sum(x.nbytes for x in zeros.values())
    if size * len(clips) > MAX_STATE_BYTES:
        raise DataError(
            f"The states for {piece.source} would take over {MAX_STATE_BYTES >> 30} GiB. "
            "Set `max_samples`."
        )
    session = Session(seeded(reading.companions.source.model), reading.runtime)
    scratch, now = storage.ScratchFile(), zeros
    with scratch.open() as file:
        for row, source in enumerate(track(piece.row_names, "Following the model's state")):
            now = now if row and clips[row] == clips[row - 1] else zeros
            if any(now[name].shape != x.shape for name, x in zeros.items()):
                raise DataError(
                    f"The model's state changes its shape at {source}, so it cannot start from "
                    "zeros. Record the feeds in .npz files."
                )
            file.writelines(now[name].tobytes() for name in zeros)
            given = piece.read(list(piece.shapes), np.array([row]))
            feeds = {name: converted(x[0, ...], specs[name], source) for name, x in given.items()}
            made = session.run(Batch(feeds | now, 1, source, remedy=piece.remedy))
            now = {name: made[states[name]] for name in zeros}
    stored = storage.StoredTensor(scratch.path, 0, ir.DataType.UINT8, (len(clips), size))
    layout = np.dtype([(name, x.dtype, x.shape) for name, x in zeros.items()])

    def read(names: Sequence[str], rows: Rows) -> dict[str, Array]:
        records = np.array(stored.numpy()[rows]).view(layout)[:, 0]
        return {**piece.read(names, rows), **{name: np.array(records[name]) for name in zeros}}

    pairs = ", ".join(f"{made} to {fed}" for fed, made in states.items())
    reading.remarks.append(f"Each model is fed its own state, from {pairs}.")
    shapes = {name: (len(clips), *x.shape) for name, x in zeros.items()}
    return replace(piece, shapes={**piece.shapes, **shapes}, read=read)
