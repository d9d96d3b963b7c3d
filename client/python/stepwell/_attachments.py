"""Attachments on their way to the server and back. tensor.proto says what they are."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from stepwell._arrays import Array
from stepwell._call import Call, Wait
from stepwell._errors import Error
from stepwell._frames import FRAME_BYTES, parse_slices, with_data
from stepwell._receiver import read_frame
from stepwell.v1 import service_pb2, tensor_pb2

#: Receives an attachment and its contents, as an array of bytes that it may keep.
Take = Callable[[tensor_pb2.Attachment, Array], None]


@dataclass(frozen=True, slots=True)
class Outgoing:
    """An attachment to send. `contents` is called only when the frames that hold it are made."""

    spec: tensor_pb2.Attachment
    contents: Callable[[], Array] | None = None  # As bytes.


def is_framed(spec: tensor_pb2.Attachment) -> bool:
    """Whether the contents travel in frames, rather than in `spec.data` or not at all."""
    return spec.size > 0 and not spec.HasField("data") and not spec.digest_only


def content_frames(attachments: Sequence[Outgoing]) -> Iterator[bytes]:
    """Yields the messages that carry the framed contents, for a call that lists `attachments`."""
    message, parts, size = service_pb2.UploadRequest(), [], 0
    for index, attachment in enumerate(attachments):
        if attachment.contents is None:
            continue
        contents, offset = attachment.contents(), 0
        while offset < len(contents):
            part = contents[offset : offset + FRAME_BYTES - size]
            message.slices.add(
                index=index, offset=offset, count=len(part), dtype=tensor_pb2.DTYPE_BYTES
            )
            parts.append(part)
            offset, size = offset + len(part), size + len(part)
            if size == FRAME_BYTES:
                yield with_data(message.SerializeToString(), parts, size)
                message, parts, size = service_pb2.UploadRequest(), [], 0
    if parts:
        yield with_data(message.SerializeToString(), parts, size)


def receive_contents(call: Call, wait: Wait, take: Take) -> None:
    """Reads the answer to a Pull of attachments, and gives each to `take` once it is complete."""
    frame, at, message = read_frame(call, wait)
    listed = message.header.attachments
    take_inline((spec for spec in listed if not is_framed(spec)), take)
    contents = np.empty(0, np.uint8)
    while True:
        slices, at = parse_slices(frame, at)
        for part in slices:
            if part.index >= len(listed) or part.offset + part.count > listed[part.index].size:
                raise Error("the server sent contents that it has not described")
            spec = listed[part.index]
            if part.offset == 0:
                contents = np.empty(spec.size, np.uint8)
            end = part.offset + part.count
            contents[part.offset : end] = np.frombuffer(frame, np.uint8, part.count, at)
            at += part.count
            if end == spec.size:
                take(spec, contents)
        if message.last:
            return
        frame, at, message = read_frame(call, wait)


def take_inline(specs: Iterable[tensor_pb2.Attachment], take: Take) -> None:
    for spec in specs:
        if not spec.removed and not spec.digest_only:
            take(spec, np.frombuffer(bytearray(spec.data), np.uint8))
