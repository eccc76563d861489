"""The frame parser's one property, for a seeded test and for `scripts/fuzz`."""

import contextlib
import pathlib
import sys

if __name__ == "__main__":
    import atheris

with atheris.instrument_imports(include=["tensorsession"]) if __name__ == "__main__" else contextlib.nullcontext():
    import numpy as np

    from tensorsession import errors
    from tensorsession._items import item_to_send
    from tensorsession._protocol import frames
    from tensorsession._protocol import messages as m
    from tensorsession._protocol.codec import Receiver
    from tensorsession._protocol.methods import METHOD_OF
    from tensorsession.v1.graph_pb2 import GraphDef

LIMIT = 200_000


class Recorder(Receiver):
    """Decodes as a server does, and notes what came of each call."""

    writable = False

    def __init__(self):
        super().__init__()
        self.events, self._codec = [], frames.FrameCodec()

    def on_message(self, number, method, envelope, body, size):
        def arrived(payloads):
            try:
                request = self._codec.decode(method.request, body, payloads)
            except errors.InvalidArgument as error:
                self.on_error(number, error)
            else:
                self.events.append((number, method.name, m.tensor_bytes(request), [bytes(each) for each in payloads]))

        if not envelope.payload_sizes:
            arrived(())
        elif all(envelope.payload_sizes) and sum(envelope.payload_sizes) < LIMIT:
            self.expect(number, envelope.payload_sizes, arrived)

    def on_error(self, number, error):
        self._arriving.pop(number, None)
        self.events.append((number, error.reason))

    def on_cancel(self, number):
        self.events.append((number, "cancel"))


def events_of(data, read_size):
    recorder = Recorder()
    parser, position = frames.FrameParser(recorder, LIMIT), 0
    with contextlib.suppress(frames.FrameError):
        while position < len(data):
            piece = data[position : position + min(read_size, len(parser.space or data))]
            position += len(piece)
            if parser.space is None:
                parser.feed(piece)
            else:
                parser.space[: len(piece)] = piece
                parser.advance(len(piece))
    return recorder.events


def check(data, read_size=7):
    """Any bytes give calls, errors or a FrameError, and the same ones however the reads cut them."""
    events = events_of(data, frames.READ_BYTES)
    assert events_of(data, read_size if len(data) < 4000 else 100 * read_size) == events
    return events


def valid_streams():
    ref, codec = m.MapRef("jobs", capacity=3), frames.FrameCodec()
    small = {"a": np.ones((2, 2), np.float32), "b": np.array([True]), "c": np.zeros(0)}
    requests = [
        m.MapPut(ref, item_to_send(1, small)),
        m.MapPutMany(ref, [item_to_send(None, {**small, "text": ["x", "yz"]})]),
        m.MapPut(ref, item_to_send(None, (np.ones(20_001, np.uint8), np.ones(2000)))),
        m.MapPutMany(ref, [item_to_send(None, np.ones(3000))] * 3),
        m.Run([m.Feed("x", m.Reference(m.HANDLE, "h"))], ("y",), graph=GraphDef(node=[{"name": "y"}])),
        m.TensorArrayCreate(1, 2, False, None, (None, 2), False),
    ]
    for number, request in enumerate(requests):
        envelope = m.Envelope("session", 1.5, m.CallId("client", 1))
        message, payloads = codec.request(number, METHOD_OF[type(request)], envelope, request)
        chunks = [buffer for frame in codec.pieces(number, payloads.parts) for buffer in frame.buffers]
        yield b"".join([message, codec.cancellation(9), *chunks, codec.error(8, errors.Aborted("no"))])


if __name__ == "__main__":
    for number, stream in enumerate(valid_streams()):
        pathlib.Path(f"build/fuzz/seed-{number}").write_bytes(stream)
    atheris.Setup(sys.argv, check)
    atheris.Fuzz()
