"""A real server on a free loopback port, in a thread of the test's process."""

import threading
import time
from contextlib import contextmanager

import requests

from permlm.server.guard import Access
from permlm.server.run import listen, server_of


class Client:
    def __init__(self, port):
        self.port, self.url = port, f"http://127.0.0.1:{port}"

    def get(self, path, **how):
        return requests.get(self.url + path, timeout=60, **how)

    def post(self, path, json=None, **how):
        return requests.post(self.url + path, json=json, timeout=60, **how)

    def results(self, job, texts, **options):
        response = self.post(f"/api/{job}", {"texts": texts, **options})
        assert response.status_code == 200, response.text
        return response.json()["results"]


@contextmanager
def serving(models, access=None):
    with listen("127.0.0.1", 0) as listener:
        server = server_of(models, access or Access())
        (thread := threading.Thread(target=server.run, args=([listener],))).start()
        try:
            yield Client(listener.getsockname()[1])
        finally:
            server.should_exit = True
            thread.join()


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)
