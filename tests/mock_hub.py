"""A Hugging Face hub on the loopback interface, which serves folders and can be made to fail."""

import hashlib
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import huggingface_hub.constants
import pytest

HANG, CUT = "hang", "cut"  # no answer at all; and a download that is refused after the file was said to exist


class MockHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # for each model, its folders by commit. The last is the main branch
        self.failures = {}  # by a file's name or "*": HANG, CUT, or a status and an error code
        self.is_mirror = False  # then it has the main branch alone, and does not say what it did not find
        self.asked, self.sent = [], []
        self.closing = threading.Event()

    def publish(self, name, folder, commit=None):
        commit = commit or hashlib.sha1(f"{name}{len(self.commits.get(name, []))}".encode()).hexdigest()
        self.commits.setdefault(name, {})[commit] = folder
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, (name, _, rest) = self.server, self.path[1:].partition("/resolve/")
        revision, _, file = rest.partition("/")
        if not file:
            return self.answer(404)
        hub.asked.append(file)
        failure, commits = hub.failures.get(file, hub.failures.get("*")), hub.commits.get(name, {})
        if failure == HANG:
            return hub.closing.wait(60)
        if isinstance(failure, tuple):
            return self.answer(failure[0], {"X-Error-Code": failure[1]})
        commit = [*commits][-1] if commits and revision == "main" else None if hub.is_mirror else revision
        path = commits[commit] / file if commit in commits else None
        if path and path.is_file():
            if failure == CUT and self.command == "GET":
                return self.answer(410)
            hub.sent += [file] if self.command == "GET" else []
            content = path.read_bytes()
            return self.answer(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(content).hexdigest()}, content)
        if hub.is_mirror:
            return self.answer(404)
        if path:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        return self.answer(404 if commits else 401, {"X-Error-Code": "RevisionNotFound" if commits else "RepoNotFound"})

    do_HEAD = do_GET

    def answer(self, status, headers=(), content=b""):
        self.send_response(status)
        for name, value in (dict(headers) | {"Content-Length": len(content)}).items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content if self.command == "GET" else b"")

    def log_message(self, *_):
        pass


@contextmanager
def serving(cache):
    """Point the client at an empty hub and at `cache`. Its timeouts are days long, and it retries without a pause."""
    with MockHub() as hub, pytest.MonkeyPatch.context() as patch:
        address = f"http://127.0.0.1:{hub.server_port}"
        settings = {"ENDPOINT": address, "HF_HUB_CACHE": str(cache), "HF_HUB_OFFLINE": False}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = address + "/{repo_id}/resolve/{revision}/{filename}"
        settings |= {"HF_HUB_ETAG_TIMEOUT": 10**6, "HF_HUB_DOWNLOAD_TIMEOUT": 10**6}
        settings |= {"HF_HUB_DISABLE_IMPLICIT_TOKEN": True, "HF_HUB_DISABLE_TELEMETRY": True}
        for name, value in settings.items():
            patch.setattr(huggingface_hub.constants, name, value)
        patch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda _: None))
        threading.Thread(target=hub.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield hub
        finally:
            hub.closing.set()
            hub.shutdown()
