"""Stands in for the hosts of data sets and published weights."""

import hashlib
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler


class Server(HTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), partial(_Counting, directory=folder))
        self.folder, self.requests = folder, 0

    def offer(self, name, contents):
        """Its address and its checksum."""
        (self.folder / name).write_bytes(contents)
        return f"http://127.0.0.1:{self.server_port}/{name}", f"sha256:{hashlib.sha256(contents).hexdigest()}"


class _Counting(SimpleHTTPRequestHandler):
    def log_request(self, *arguments):
        self.server.requests += 1

    def log_message(self, *arguments):
        pass


@contextmanager
def serving(folder):
    with Server(folder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()
