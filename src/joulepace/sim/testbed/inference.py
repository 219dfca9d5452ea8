"""Answers each HTTP request with one inference. Arguments: an ONNX file and a port."""

import http.server
import sys
import threading
from typing import Any

import numpy as np

_DTYPES = {"float": "float32", "double": "float64"}


def open_model(path: str) -> tuple[Any, dict[str, Any]]:
    """The session, and a made-up input for it: only the time that it takes matters."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {}
    for each in session.get_inputs():
        name = each.type.removeprefix("tensor(").removesuffix(")")
        # An open first axis is the batch. Another is the length of a text, or the side of an image.
        open_size = 224 if len(each.shape) == 4 else 128
        shape = [
            size if isinstance(size, int) else open_size if axis else 1
            for axis, size in enumerate(each.shape)
        ]
        inputs[each.name] = np.ones(shape, _DTYPES.get(name, name))
    return session, inputs


def serve(path: str, port: int) -> None:
    try:
        session, inputs = open_model(path)
        session.run(None, inputs)
    except Exception as error:
        sys.exit(f"{path} cannot be run as an ONNX model: {error}")
    one_core = threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            with one_core:
                body = f"{np.argmax(session.run(None, inputs)[0])}\n".encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *words: object) -> None:
            """HAProxy keeps the log."""

    http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
