"""This program answers each HTTP request with one inference. It takes an ONNX file and a port."""

import http.server
import sys
import threading
from typing import Any

import numpy as np

_DTYPES = {"float": "float32", "double": "float64"}


def open_model(path: str) -> tuple[Any, dict[str, Any]]:
    """Return the model's session and made-up inputs for it, since only its time matters."""
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    inputs = {}
    for tensor in session.get_inputs():
        type_name = tensor.type.removeprefix("tensor(").removesuffix(")")
        # A dynamic first axis is the batch. Any other is an image's side or a text's length.
        dynamic_size = 224 if len(tensor.shape) == 4 else 128
        shape = []
        for axis, size in enumerate(tensor.shape):
            if isinstance(size, int):
                shape.append(size)
            else:
                shape.append(1 if axis == 0 else dynamic_size)
        inputs[tensor.name] = np.ones(shape, _DTYPES.get(type_name, type_name))
    return session, inputs


def serve(path: str, port: int) -> None:
    """Serve on a loopback port for ever, with one inference at a time."""
    try:
        session, inputs = open_model(path)
        session.run(None, inputs)
    except Exception as error:
        sys.exit(f"{path} cannot be run as an ONNX model: {error}")
    one_core = threading.Lock()

    class Handler(http.server.BaseHTTPRequestHandler):
        """This handler answers every GET with the index of the model's largest output."""

        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self) -> None:
            with one_core:
                body = f"{np.argmax(session.run(None, inputs)[0])}\n".encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *args: object) -> None:
            """Log nothing, since HAProxy keeps the log."""

    http.server.ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
