"""A small hub on this machine, for the real hub client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

from huggingface_hub import constants

COMMIT = "c0" * 20


class Hub(BaseHTTPRequestHandler):
    """Serves the server's `commits` as `owner/model`, and as `owner/gated` without access."""

    def do_GET(self):
        path, self.commit = urlsplit(self.path).path, self.server.main
        self.commit = next((commit for commit in self.server.commits if commit in path), self.commit)
        folder = self.server.commits[self.commit]
        if "/owner/" in path:
            self.server.requests.append(path)
        match path.split("/")[1:]:
            case _ if re.search(self.server.forbidden, f"{self.command} {path}"):
                self.reply(403)
            case ["api", "models", "owner", "model" | "gated", *rest] if rest in (
                [],
                ["revision", self.commit],
            ):
                names = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
                info = {
                    "id": "owner/model",
                    "sha": self.commit,
                    "siblings": [{"rfilename": n} for n in names],
                }
                self.reply(200, json.dumps(info).encode())
            case ["api", "models", "owner", "model", "revision", _]:
                self.reply(404, error="RevisionNotFound")
            case ["owner", "model", "resolve", _, *parts]:
                self.reply(200, folder.joinpath(*parts).read_bytes())
            case ["owner", "gated", *_]:
                self.reply(403, error="GatedRepo")
            case _:
                self.reply(404, error="RepoNotFound")

    do_HEAD = do_GET

    def reply(self, status, body=b"", error=""):
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha256(body).hexdigest())
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("X-Error-Code", error)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *args):
        pass


@contextmanager
def serving_hub(tmp_path, monkeypatch):
    """Gives the server, whose `folder` is the repository and whose `requests` are the paths asked for."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.folder, server.requests = tmp_path / "repository", []
        server.commits, server.main, server.forbidden = {COMMIT: server.folder}, COMMIT, "nothing"
        server.folder.mkdir()
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}"
        )
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()
