"""`tf.summary`'s file writer."""

import pytest

from support.restarts import StoringServer

tensorflow = pytest.importorskip("tensorflow")
tf = tensorflow.compat.v1


def events_in(folder):
    (path,) = folder.glob("events.out.tfevents.*.v2")
    first, *events = tf.train.summary_iterator(str(path))
    assert first.file_version == "brain.Event:2"
    for event in events:
        assert event.wall_time > 0
        event.ClearField("wall_time")
    return events


def test_the_events_are_tensorflows(local, remote, folder):
    logdir, step = tf.placeholder(tf.string, []), tf.placeholder(tf.int64, [])
    writer = tf.raw_ops.SummaryWriter(shared_name="writer")
    create = tf.raw_ops.CreateSummaryFileWriter(
        writer=writer, logdir=logdir, max_queue=10, flush_millis=1000, filename_suffix=".v2"
    )
    at = {"writer": writer, "step": step}
    metadata = tf.SummaryMetadata(display_name="shown").SerializeToString()
    writes = [
        tf.raw_ops.WriteSummary(**at, tensor=[[1.0, 2.0]], tag="numbers", summary_metadata=metadata),
        tf.raw_ops.WriteSummary(**at, tensor="words", tag="text", summary_metadata=metadata),
        tf.raw_ops.WriteScalarSummary(**at, tag="loss", value=0.25),
        tf.raw_ops.WriteHistogramSummary(**at, tag="weights", values=[1.0, -2.0, 4.0]),
        tf.raw_ops.WriteRawProtoSummary(**at, tensor=[tf.summary.scalar("a", 1), tf.summary.scalar("b", 2)]),
        tf.raw_ops.WriteGraphSummary(**at, tensor=tf.GraphDef(node=[{"name": "a"}]).SerializeToString()),
        tf.raw_ops.ImportEvent(writer=writer, event=tf.Event(step=9, wall_time=5).SerializeToString()),
    ]
    for name, session in [("local", local), ("remote", remote)]:
        with pytest.raises(tf.errors.NotFoundError):
            session.run(writes[0], {step: 0})
        for _ in range(2):
            session.run(create, {logdir: str(folder / name)})
        for number, write in enumerate(writes):
            session.run(write, {step: 1000 * number - 1})
        session.run(tf.raw_ops.FlushSummaryWriter(writer=writer))
        session.run(tf.raw_ops.CloseSummaryWriter(writer=writer))

    assert events_in(folder / "remote") == events_in(folder / "local") and len(events_in(folder / "local")) == 7


def test_a_writer_goes_on_after_a_restart(tmp_path):
    server = StoringServer(tmp_path / "state", "--files-dir", tmp_path / "files")
    writer = tensorflow.summary.create_file_writer(str(tmp_path / "files" / "logs"))
    with writer.as_default():
        write = tensorflow.summary.write("loss", 0.5, step=3)
    try:
        with tf.Session(f"grpc://{server.target}") as session:
            session.run(writer.init())
            session.run(write)
        server.restart("--files-dir", tmp_path / "files")
        with tf.Session(f"grpc://{server.target}") as session:
            session.run(write)
    finally:
        server.stop()

    assert [event.step for event in events_in(tmp_path / "files" / "logs")] == [3, 3]
