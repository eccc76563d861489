"""A TCP proxy on loopback that cuts, delays and swallows what passes through it."""

import contextlib
import socket
import threading
import time


class Proxy:
    """With the address of a server's `direct` port, it stands before that too, on another loopback address."""

    def __init__(self, upstream, port=0, direct=None):
        self.upstream = upstream  # may be changed, for a server that comes back on another port
        self.delay = 0.0  # seconds, for each read
        self.swallow_replies = False
        self.refuse = False
        self.cut_after_request_bytes = None
        self._lock = threading.Lock()
        self._sockets = set()
        self._listeners = []
        self._host = "127.0.0.2" if direct else "127.0.0.1"
        self.target = f"{self._host}:{self._listen(port, lambda: self.upstream)}"
        if direct:
            self.add_direct(direct)

    def add_direct(self, direct):
        self._listen(int(direct.rpartition(":")[2]), lambda: direct)

    def _listen(self, port, upstream):
        self._listeners.append(listener := socket.create_server((self._host, port)))
        threading.Thread(target=self._accept, args=(listener, upstream), daemon=True).start()
        return listener.getsockname()[1]

    def cut(self):
        """Ends every connection. New ones carry replies again."""
        with self._lock:
            sockets, self._sockets = self._sockets, set()
            for each in sockets:
                _shut_down(each)
            self.swallow_replies = False

    def close(self):
        for listener in self._listeners:
            _shut_down(listener)
            listener.close()
        self.cut()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _accept(self, listener, upstream):
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self._carry, args=(listener.accept()[0], upstream), daemon=True).start()

    def _carry(self, client, upstream):
        host, port = upstream().rsplit(":", 1)
        with contextlib.suppress(OSError), client:
            if self.refuse:
                return
            with socket.create_connection((host, int(port))) as server:
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                with self._lock:
                    self._sockets |= {client, server}
                replies = threading.Thread(target=self._pump, args=(server, client, True), daemon=True)
                replies.start()
                self._pump(client, server, False)
                replies.join()
                with self._lock:
                    self._sockets -= {client, server}

    def _pump(self, source, sink, replies):
        with contextlib.suppress(OSError):
            while data := source.recv(1 << 18):
                if self.delay:
                    time.sleep(self.delay)
                if not replies and self.cut_after_request_bytes is not None:
                    self.cut_after_request_bytes -= len(data)
                    if self.cut_after_request_bytes <= 0:
                        self.cut_after_request_bytes = None
                        self.cut()
                if not (replies and self.swallow_replies):
                    sink.sendall(data)
        _shut_down(source)
        _shut_down(sink)


def _shut_down(connection):
    with contextlib.suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
