"""As much of the Hugging Face Hub's HTTP interface as its client needs to download, on loopback."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

_ROUTE = re.compile(r"(/api/models)?/([^/]+/[^/]+)(?:/(revision|tree|resolve)/([^/]+)/?(.*))?")


def _commit(revision):
    return hashlib.sha1(revision.encode()).hexdigest()


@contextmanager
def serving(repositories):
    """`repositories[name][revision][path]` is a file's bytes.

    The owners `gated` and `busy` act as such. `stale` lists another commit than the one it serves.
    """

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = self.answer()
            self.send_response(status)
            for key, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(key, str(value))
            self.end_headers()
            self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def answer(self):
            route = _ROUTE.fullmatch(urlsplit(self.path).path)
            is_api, name, action, wanted, path = route.groups() if route else [None] * 5
            if name not in repositories:
                return 401, {"X-Error-Code": "RepoNotFound"}, b""
            if name.startswith("busy/"):
                return 418, {}, b""  # the client would wait and retry on the usual codes
            wanted = unquote(wanted or "main")
            revision = next((each for each in repositories[name] if wanted in (each, _commit(each))), None)
            if revision is None:
                return 404, {"X-Error-Code": "RevisionNotFound"}, b""
            files = repositories[name][revision]
            if action == "tree":
                tree = [{"type": "file", "path": p, "size": len(files[p]), "oid": _commit(p)} for p in files]
                return 200, {}, json.dumps(tree).encode()
            if is_api:
                siblings = [{"rfilename": path} for path in files]
                commit = _commit("earlier" if name.startswith("stale/") else revision)
                return 200, {}, json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
            if name.startswith("gated/"):
                return 403, {"X-Error-Code": "GatedRepo"}, b""
            if (data := files.get(unquote(path))) is None:
                return 404, {"X-Error-Code": "EntryNotFound"}, b""
            return 200, {"ETag": hashlib.sha256(data).hexdigest(), "X-Repo-Commit": _commit(revision)}, data

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
