"""A mock HTTP server on loopback."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace


@contextmanager
def in_background(server):
    """Serve on a thread. It must stop before the socket closes, or else it spins for ever."""
    with server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextmanager
def mock_server(answer):
    """Yield a URL and the requests it receives. `answer` returns each one's status and JSON."""
    sent = []

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *arguments):
            pass

        def do_POST(self):
            raw = self.rfile.read(int(self.headers["Content-Length"] or 0))
            sent.append(
                request := SimpleNamespace(
                    path=self.path, headers=self.headers, raw=raw, body=json.loads(raw or "{}")
                )
            )
            status, body = answer(request)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

        do_GET = do_HEAD = do_POST

    with in_background(ThreadingHTTPServer(("127.0.0.1", 0), Handler)) as server:
        yield f"http://127.0.0.1:{server.server_port}", sent


def plain_chat(request):
    """Answer as a minimal server does: no extra request keys, streaming, usage or logprobs."""
    if not request.path.endswith("/v1/chat/completions"):
        return 404, {"error": {"message": "No such route"}}
    allowed = {"model", "messages", "max_tokens", "temperature", "top_p", "stream", "logprobs"}
    if extra := set(request.body) - allowed:
        return 400, {"error": {"message": f"Unknown keys: {extra}"}}
    if len(str(request.body["messages"])) > 2500:
        return 400, {"error": {"message": "Too long"}}
    return 200, {
        "choices": [
            {"index": 0, "message": {"content": "Yes, of course."}, "finish_reason": "stop"}
        ]
    }
