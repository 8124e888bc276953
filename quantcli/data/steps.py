"""A decoder's calibration data: what it is fed while the float model generates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from quantcli.data.batches import Batches, Group, Part
from quantcli.data.fit import Fitted
from quantcli.data.generation import Generation, OneByOne
from quantcli.data.piece import Rows, array_piece
from quantcli.graph import storage
from quantcli.numerics.arrays import Array
from quantcli.runtime.decoding import CACHED_DECODER, DECODER, ENCODER, Generator, State
from quantcli.runtime.samples import Batch
from quantcli.system.errors import DataError
from quantcli.system.progress import step

MAX_BYTES = 16 << 30
# A merged decoder sees every token in one run, so its branch for the cache needs few more.
_MERGED_STEPS, _SPLIT_STEPS = 2, 16


@dataclass(frozen=True)
class _Kept:
    """An array on disk. All steps of a sample share the encoder's output and its keys."""

    tensor: ir.TensorProtocol

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.shape.numpy())

    def __getitem__(self, rows: Rows) -> Array:
        return self.tensor.numpy()


def record_steps(
    generator: Generator, generation: Generation, batches: Batches
) -> dict[str, Batches]:
    """The batches of each of the generator's graphs."""
    groups: dict[str, list[Group]] = {DECODER: [], CACHED_DECODER: []}
    total = 0
    with step("Following the float model's decoding", batches.samples) as advance:
        for batch in OneByOne(batches):
            kept: dict[int, _Kept] = {}
            runs = [
                (generator.part_for(bool(state.tokens)), generator.feeds(ids, state))
                for ids, state in _runs(generator, generation, batch)
            ]
            for part, feeds in runs:
                kept |= {id(x): _keep(x) for x in feeds.values() if id(x) not in kept}
                piece = array_piece(batch.source, {k: kept[id(x)] for k, x in feeds.items()})
                fed = [spec for spec in generator.graphs[part].inputs if spec.name in feeds]
                groups[part].append((Part(Fitted(piece, fed, "feed"), np.arange(1)),))
            if (total := total + sum(x.tensor.nbytes for x in kept.values())) > MAX_BYTES:
                raise DataError(
                    f"The decoder's caches for this data would take over {MAX_BYTES >> 30} GiB. "
                    "Set `max_samples`."
                )
            advance(1)
    found = {part: Batches(groups[part]) for part in generator.graphs if part != ENCODER}
    return {ENCODER: batches, **found}


def _runs(
    generator: Generator, generation: Generation, batch: Batch
) -> list[tuple[Sequence[int], State]]:
    """All tokens at once from an empty cache, and some single steps spread over the sequence."""
    first = generator.begin(batch)
    prompt, forced = generation.script(generator, batch, first)
    later = [x[1:] for x in generator.steps(first, prompt, forced, generation.ends)]
    whole = later[-1][1].tokens
    most = _SPLIT_STEPS if CACHED_DECODER in generator.graphs else _MERGED_STEPS
    later = later[:-1] or later
    picked = np.unique(np.linspace(0, len(later) - 1, most).round().astype(int))
    singles = [([later[i][0]], later[i][1]) for i in picked] if generator.has_cache else []
    return [(whole, replace(first, tokens=())), *singles]


def _keep(x: Array) -> _Kept:
    if x.nbytes < storage.STORED_FROM_BYTES:
        return _Kept(ir.Tensor(x))
    return _Kept(storage.store([x], ir.DataType.from_numpy(x.dtype), x.shape))
