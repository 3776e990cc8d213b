import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest


@pytest.mark.parametrize(
    ("status", "code", "ending"),
    [
        (403, "GatedRepo", "is gated; accept its terms on the Hub, then run `hf auth login`."),
        (404, "RepoNotFound", "no such model on the Hub; if it is private, run `hf auth login`."),
        (403, "", "the Hub did not give it: 403 Forbidden."),
    ],
)
def test_the_hubs_refusal_is_one_line(tmp_path, status, code, ending):
    class Refusing(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Refusing) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        environment |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": "cache", "NO_PROXY": "*"}
        command = [sys.executable, "-m", "roleq_cli", "quantize", "acme/tiny"]
        ran = subprocess.run(command, env=environment, capture_output=True, text=True)
        hub.shutdown()
    (line,) = ran.stderr.splitlines()
    assert ran.returncode == 2 and line.startswith("error: acme/tiny: ") and line.endswith(ending)
    assert not list(tmp_path.glob("tiny*"))
