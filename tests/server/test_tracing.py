"""The access log, and trace propagation from the caller to the replica and a collector."""

import json
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from tests.support.mock_server import in_background
from tests.support.servers import UNCHECKED, running

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"
SECRET = [{"role": "user", "content": "my secret\n\x1b[2J"}]


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            server.received.append((self.path, ExportTraceServiceRequest.FromString(body)))
            self.send_response_only(200)
            self.end_headers()

    with in_background(HTTPServer(("127.0.0.1", 0), Handler)) as server:
        server.received = []
        yield server


def access_lines(capfd):
    return [json.loads(line) for line in capfd.readouterr().err.splitlines() if "span_id" in line]


def test_one_trace_covers_the_line_the_replica_and_the_export(
    collector, fake, tiny, tmp_path, capfd
):
    url = f"http://127.0.0.1:{collector.server_port}"
    with running(tmp_path / "home", llama_server=fake.program, otlp_endpoint=url) as yard:
        yard.client.release(tiny(), name="a", checks=UNCHECKED)
        traced = {"traceparent": f"00-{TRACE}-{PARENT}-01"}
        reply = yard.ask("a", messages=SECRET, extra_headers=traced)
        yard.http.get("/v1/models", headers={"traceparent": "nonsense", "Authorization": "no"})

    *_, served, refused = access_lines(capfd)
    assert {"release": "a:v1", "key": "admin", "completion_tokens": 8}.items() <= served.items()
    assert served["trace_id"] == reply._request_id == TRACE
    assert (refused["status"], refused["outcome"]) == (401, "invalid_api_key")
    assert int(refused["trace_id"], 16) not in (0, int(TRACE, 16))
    assert fake.events("requests")[0]["traceparent"] == f"00-{TRACE}-{served['span_id']}-01"
    path, export = collector.received[0]
    span = export.resource_spans[0].scope_spans[0].spans[0]
    assert (path, span.name) == ("/v1/traces", "POST /v1/chat/completions")
    assert (span.span_id.hex(), span.parent_span_id.hex()) == (served["span_id"], PARENT)
    assert "secret" not in f"{served}{collector.received}"


def test_prompts_are_logged_on_one_line_when_enabled(tmp_path, capfd):
    with running(tmp_path / "home", log_prompts=True) as yard:
        yard.http.post("/v1/chat/completions", json={"model": "a", "messages": SECRET})

    *_, line = access_lines(capfd)
    assert json.loads(line["request"])["messages"] == SECRET


def test_an_unread_log_does_not_block():
    program = """
from modelyard.server.access_log import AccessLog
log = AccessLog()
for _ in range(100):
    log.write({"text": "x" * 10**6})
log.close()
"""
    with subprocess.Popen([sys.executable, "-c", program], stderr=subprocess.PIPE) as process:
        assert process.wait(60) == 0
