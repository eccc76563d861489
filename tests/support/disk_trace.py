"""Records what a real server does to its state directory, and makes what a power cut could have left of it.

`record` runs in the server. It only watches: each call goes on to the system.
"""

import os
import threading
from pathlib import Path

import msgspec

SECTOR = 512


def environment(folder, directory):
    """That of a server which writes its trace to `folder`/trace."""
    (folder / "sitecustomize.py").write_text(
        f"from support import disk_trace\ndisk_trace.record({str(directory)!r}, {str(folder / 'trace')!r})\n"
    )
    return os.environ | {"PYTHONPATH": os.pathsep.join([str(folder), str(Path(__file__).parents[1])])}


def record(directory, trace):
    lock, output, opened = threading.Lock(), open(trace, "wb", 0), {}  # noqa: SIM115

    def names():
        found = {}
        for path in Path(directory).glob("*"):
            try:
                file = path.open("rb", 0)
            except FileNotFoundError:
                continue
            found[path.name] = inode = os.fstat(file.fileno()).st_ino
            if opened.setdefault(inode, file) is not file:  # one stays open, so that no later file gets its number
                file.close()
        return found

    def note(*event):
        output.write(len(data := msgspec.msgpack.encode(event)).to_bytes(4, "little") + data)

    def content(inode):
        return os.pread(opened[inode].fileno(), 2**30, 0)

    def watch(name, describe):
        original = getattr(os, name)

        def watched(descriptor, *arguments):
            with lock:
                result, inode, listing = original(descriptor, *arguments), os.fstat(descriptor).st_ino, names()
                if inode in opened:
                    note(listing, inode, *describe(inode, result, *arguments))
                elif inode == os.stat(directory).st_ino:
                    note(listing, 0, "sync", b"")
                return result

        setattr(os, name, watched)

    for inode in (listing := names()).values():
        note(listing, inode, "found", content(inode))
    watch("pwritev", lambda inode, count, buffers, offset: ("write", offset, b"".join(buffers)[:count]))
    watch("pwrite", lambda inode, count, data, offset: ("write", offset, data[:count]))
    watch("ftruncate", lambda inode, _, size: ("cut", size))
    for name in ("fsync", "fdatasync"):
        watch(name, lambda inode, _: ("sync", content(inode)))


def crashes(trace, chance):
    """After each write and sync: the trace's length then, and the files, by name, that a power cut could leave."""
    data, position = trace.read_bytes(), 0
    synced, unsynced, synced_names = {}, {}, {}
    while position < len(data):
        start = position + 4
        position = start + int.from_bytes(data[position:start], "little")
        names, inode, kind, *rest = msgspec.msgpack.decode(data[start:position])
        if kind in ("write", "cut"):
            unsynced.setdefault(inode, []).append((kind, *rest))
        elif inode:
            synced[inode], unsynced[inode] = rest[0], []
        if kind == "found" or not inode:
            synced_names = names
        if kind == "found":
            continue
        for share in (0, 1, 0.5, 0.95):  # of what was not synced, that reached the disk
            files = {}
            for name in sorted(names.keys() | synced_names.keys()):
                if inode := (names if chance.random() < share else synced_names).get(name):
                    files[name] = _torn(synced.get(inode, b""), unsynced.get(inode, ()), share, chance)
            yield position, files


def _torn(content, changes, share, chance):
    content = bytearray(content)
    for kind, offset, *written in changes:
        if kind == "cut":
            if chance.random() < share:
                content = content[:offset].ljust(offset, b"\0")
            continue
        end = offset + len(written[0])
        if chance.random() < share:
            content = content.ljust(end, b"\0")
        for sector in range(offset - offset % SECTOR, min(end, len(content)), SECTOR):
            if chance.random() < share:
                first, last = max(sector, offset), min(sector + SECTOR, end, len(content))
                content[first:last] = written[0][first - offset : last - offset]
    return bytes(content)
