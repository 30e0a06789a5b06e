"""An OpenAI-compatible server on loopback, whose answers a test dictates."""

import json
import os
import socket
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch


def completion(*choices):
    choices = [{"message": {"content": text}, "finish_reason": reason} for text, reason in choices]
    return 200, json.dumps({"choices": choices})


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.requests.append(request)
        self.server.heads.append(f"{self.path}\n{self.headers}")
        status, body, *headers = self.server.answer(request["messages"][-1]["content"])
        self.send_response(status)
        self.send_header("Content-Type", "text/html" if body.startswith("<") else "application/json")
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body.encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, *details):
        if not isinstance(sys.exception(), ConnectionError):  # A client that timed out has left.
            super().handle_error(*details)


@contextmanager
def fake_llm(answer):
    """`answer(question)` gives a status, a body and any headers."""
    with Server(("127.0.0.1", 0), Handler) as server, patch.dict(os.environ, no_proxy="127.0.0.1"):
        server.url, server.answer = f"http://127.0.0.1:{server.server_port}/v1", answer
        server.requests, server.heads = [], []
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


def listing(scenes, objects):
    """Always these scenes, and always these objects."""
    return lambda question: completion(*[(scenes if "scenes" in question else objects, "stop")] * 2)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]
