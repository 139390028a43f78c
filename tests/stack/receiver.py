"""An OTLP server that keeps what it is sent, on Python's own HTTP, TLS, gRPC and protobuf."""

import gzip
import ssl
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import grpc
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import (
    ExportTraceServiceRequest,
)

PROTOCOLS = ["http/protobuf", "grpc"]


def attributes(owner):
    def plain(value):
        inner = getattr(value, value.WhichOneof("value"))
        is_list = value.HasField("array_value")
        return [plain(item) for item in inner.values] if is_list else inner

    return {pair.key: plain(pair.value) for pair in owner.attributes}


class Receiver(grpc.GenericRpcHandler):
    """With an `authority` from trustme it speaks TLS, and wants a client's certificate."""

    def __init__(self, authority=None):
        self.spans, self.resources, self.headers = [], [], []
        self.refusal = None
        self.http = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.http.receiver = self
        self.grpc = grpc.server(ThreadPoolExecutor(4), handlers=[self])
        if authority:
            scheme, port = "https", self.secure(authority)
        else:
            scheme, port = "http", self.grpc.add_insecure_port("127.0.0.1:0")
        self.urls = {
            "http/protobuf": f"{scheme}://127.0.0.1:{self.http.server_port}",
            "grpc": f"{scheme}://127.0.0.1:{port}",
        }
        threading.Thread(target=self.http.serve_forever, daemon=True).start()
        self.grpc.start()

    def secure(self, authority):
        own = authority.issue_cert("127.0.0.1")
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.verify_mode = ssl.CERT_REQUIRED
        own.configure_cert(context)
        authority.configure_trust(context)
        self.http.socket = context.wrap_socket(self.http.socket, server_side=True)
        pair = (own.private_key_pem.bytes(), own.cert_chain_pems[0].bytes())
        credentials = grpc.ssl_server_credentials(
            [pair], authority.cert_pem.bytes(), require_client_auth=True
        )
        return self.grpc.add_secure_port("127.0.0.1:0", credentials)

    def close(self):
        self.http.shutdown()
        self.http.server_close()
        self.grpc.stop(None)

    def take(self, path, headers, body):
        self.headers.append({name.lower(): value for name, value in headers})
        if "trace" in path:
            for group in ExportTraceServiceRequest.FromString(body).resource_spans:
                self.resources.append(attributes(group.resource))
                self.spans += [s for scope in group.scope_spans for s in scope.spans]

    def service(self, call):
        def export(body, context):
            if self.refusal:
                # As some gateways do, it repeats the request's headers.
                context.abort(self.refusal, str(call.invocation_metadata))
            self.take(call.method, call.invocation_metadata, body)
            return b""

        return grpc.unary_unary_rpc_method_handler(export)

    def traces(self, run):
        """Each as its step's span and all its spans."""
        spans, by_trace = list(self.spans), {}
        for span in spans:
            by_trace.setdefault(span.trace_id, []).append(span)
        steps = [span for span in spans if not span.parent_span_id]
        return [
            (step, by_trace[step.trace_id])
            for step in steps
            if attributes(step)["candle_meter.run"] == run
        ]


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        self.server.receiver.take(self.path, self.headers.items(), body)
        self.send_response(200)
        self.send_header("Content-Type", "application/x-protobuf")
        self.send_header("Content-Length", "0")
        self.end_headers()

    def log_message(self, *_):
        pass
