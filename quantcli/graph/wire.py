"""Reading and writing a model file without holding its weights.

protobuf handles only whole messages, at two to three times their size in memory. So the frames
around large fields (a key, then a length: protobuf.dev/programming-guides/encoding) are walked
here, and everything inside and between them is left to the library.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, Message

from quantcli.graph import storage

_VARINT, _FIXED_64, _FRAME, _FIXED_32 = 0, 1, 2, 5
_MAX_DEPTH = 100  # the library's own limit


def read_model(file: BinaryIO, size: int, scratch: storage.ScratchFile) -> onnx.ModelProto:
    """Parse `file`. Large raw tensors move to `scratch` and become references to it."""
    model = onnx.ModelProto()
    with scratch.open() as weights:
        _merge(model, file, size, weights, depth=0)
    return model


def _merge(message: Message, file: BinaryIO, end: int, weights: BinaryIO, depth: int) -> None:
    fields = message.DESCRIPTOR.fields_by_number
    moved = None
    while (start := file.tell()) < end:
        number, length = _read_header(file)
        stop = file.tell() + length
        if stop > end or depth > _MAX_DEPTH:
            raise DecodeError("a field overruns its message")
        field = fields.get(number) if length >= storage.STORED_FROM_BYTES else None
        if field is not None and field.message_type is not None:
            held = getattr(message, field.name)
            child = held if isinstance(held, Message) else held.add()
            _merge(child, file, stop, weights, depth + 1)
        elif field is not None and field.full_name == "onnx.TensorProto.raw_data":
            offset = storage.append_aligned(weights, _read_chunks(file, length))
            moved = {"location": weights.name, "offset": offset, "length": length}
        else:
            file.seek(start)
            message.MergeFromString(file.read(stop - start))
    if moved and isinstance(message, onnx.TensorProto):
        message.data_location = onnx.TensorProto.EXTERNAL
        del message.external_data[:]
        for key, value in moved.items():
            message.external_data.add(key=key, value=str(value))


def _read_header(file: BinaryIO) -> tuple[int, int]:
    """The next field's number, and how many of its bytes are still unread."""
    number, kind = divmod(_read_varint(file), 8)
    if kind in (_FRAME, _VARINT):
        value = _read_varint(file)
        return number, value if kind == _FRAME else 0
    if kind in (_FIXED_32, _FIXED_64):
        return number, 4 if kind == _FIXED_32 else 8
    raise DecodeError("unknown wire type")


def _read_varint(file: BinaryIO) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = file.read(1)
        if not byte:
            break
        value |= (byte[0] & 0x7F) << shift
        if byte[0] < 0x80:
            return value
    raise DecodeError("unfinished number")


def _read_chunks(file: BinaryIO, length: int) -> Iterator[bytes]:
    for start in range(0, length, storage.CHUNK_BYTES):
        yield file.read(min(storage.CHUNK_BYTES, length - start))


Part = bytes | storage.StoredTensor


def model_parts(model: onnx.ModelProto, weights: dict[str, storage.StoredTensor]) -> list[Part]:
    """The file's content, with `weights` as the raw data of the main graph's initializers.

    `model` loses its graph.
    """
    graph: list[Part] = []
    for tensor in model.graph.initializer:
        data: list[Part] = []
        if tensor.name in weights:
            tensor.ClearField("data_location")
            tensor.ClearField("external_data")
            data = _frame(onnx.TensorProto.RAW_DATA_FIELD_NUMBER, [weights[tensor.name]])
        graph += _frame(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, [_encode(tensor), *data])
    model.graph.ClearField("initializer")
    graph.insert(0, _encode(model.graph))
    model.ClearField("graph")
    return [_encode(model), *_frame(onnx.ModelProto.GRAPH_FIELD_NUMBER, graph)]


def size(parts: Iterable[Part]) -> int:
    return sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)


def write(file: BinaryIO, parts: Iterable[Part]) -> None:
    for part in parts:
        file.writelines([part] if isinstance(part, bytes) else part.chunks())


def _frame(number: int, parts: Sequence[Part]) -> list[Part]:
    return [_varint(number * 8 + _FRAME) + _varint(size(parts)), *parts]


def _varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])


def _encode(message: Message) -> bytes:
    return message.SerializeToString(deterministic=True)
