"""`hf upload` of a ladder's folder, to a stand-in hub on the loopback interface."""

import base64
import json
import sys
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

from huggingface_hub import ModelCard

from judges import denforge, run


class Hub(BaseHTTPRequestHandler):
    def reply(self, answer):
        body = json.dumps(answer).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def do_GET(self):
        self.reply({"id": "you/model", "sha": "0" * 40})

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        address = f"http://127.0.0.1:{self.server.server_port}/you/model"
        if "/preupload/" in self.path:
            paths = [file["path"] for file in json.loads(body)["files"]]
            self.reply(
                {"files": [{"path": path, "uploadMode": "regular", "shouldIgnore": False} for path in paths]}
            )
        elif "/commit/" in self.path:
            files = [entry["value"] for entry in map(json.loads, body.splitlines()) if entry["key"] == "file"]
            self.server.files |= {file["path"]: base64.b64decode(file["content"]) for file in files}
            self.reply({"commitUrl": f"{address}/commit/{'1' * 40}", "commitOid": "1" * 40})
        else:
            self.reply({"url": address})


def test_the_folder_arrives_whole_with_a_card_that_the_hub_reads(tiny, tmp_path):
    out = tmp_path / "out"
    flags = ["--type", "q8_0,q4_0", "--method", "fast", "--windows", 1, "--report", out / "README.md"]
    denforge("quantize", tiny(), "-o", out, *flags)
    server = HTTPServer(("127.0.0.1", 0), Hub)
    server.files = {}
    threading.Thread(target=server.serve_forever, daemon=True).start()
    settings = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HOME": tmp_path / "hf"}
    settings |= {"HF_TOKEN": "none", "HF_HUB_DISABLE_XET": 1, "HF_HUB_DISABLE_UPDATE_CHECK": 1}
    settings |= {"HF_HUB_DISABLE_TELEMETRY": 1}
    program = Path(sys.executable).with_name("hf")
    environment = [f"{name}={value}" for name, value in settings.items()]
    run("env", "-i", *environment, program, "upload", "you/model", out, ".", "--exclude", ".denforge-*")
    server.shutdown()
    names = ["README-kld.svg", "README.md", "tiny-Q4_0.gguf", "tiny-Q8_0.gguf", "tiny.reference"]
    assert server.files == {name: (out / name).read_bytes() for name in names}
    assert ModelCard(server.files["README.md"].decode()).data.pipeline_tag == "text-generation"
