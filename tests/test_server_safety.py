"""Who may use the server, what it keeps to itself, and how it behaves when many ask at once."""

import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import psutil
import pytest
import torch
from helpers import close, random_lm
from serving import Client, serving, until

import permlm
from permlm.server import scheduler
from permlm.server.guard import Access

BODY = {"texts": ["abc"]}
LONG = "abcde" * 8000


@pytest.fixture
def lm():
    return random_lm()


@pytest.fixture
def lanes(monkeypatch):
    """Those of the next server that starts."""
    found, lane = [], scheduler._Lane
    monkeypatch.setattr(scheduler, "_Lane", lambda *sizes: found.append(lane(*sizes)) or found[-1])
    return found


class Held:
    """Stands in for `lm.score`. A call with a text that starts with "dd" goes on scoring until it is released."""

    def __init__(self, lm):
        self.score, self.batches, lm.score = lm.score, [], self
        self.begun, self.released, self.cancelled = (threading.Event() for _ in range(3))

    def __call__(self, texts, **options):
        self.batches.append(texts)
        try:
            while any(text.startswith("dd") for text in texts) and not self.released.wait(0.01):
                self.begun.set()
                self.score("a")
        except permlm.CancelledError:
            self.cancelled.set()
            raise
        return self.score([text[:20] for text in texts], **options)


@pytest.fixture
def busy(lm, lanes):
    """A server, its held model, and threads to be clients."""
    with serving({"m": lm}) as server, ThreadPoolExecutor(12) as clients:
        yield server, (held := Held(lm)), clients
        held.released.set()


def sent(server, path, body):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    connection.request("POST", path, json.dumps(body), {"Content-Type": "application/json"})
    return connection


def test_only_its_own_host_and_origin_and_those_allowed_are_answered(lm):
    with serving({"m": lm}, Access(origins=["https://Editor.example/"])) as server:
        own = f"localhost:{server.port}"
        for headers, status in [
            ({"Host": own, "Origin": f"http://{own}"}, 200),
            ({"Host": f"[::1]:{server.port}"}, 200),
            ({"Host": "editor.example"}, 200),
            ({"Origin": "https://editor.example"}, 200),
            ({"Origin": "moz-extension://0a1b-2c"}, 200),
            ({"Host": "other.example", "Origin": "http://other.example"}, 403),
            ({"Host": "localhost.other.example"}, 403),
            ({"Host": "127.0.0.1@other.example"}, 403),
            ({"Origin": "https://editor.example.other.example"}, 403),
            ({"Origin": "http://127.0.0.1:1"}, 403),
            ({"Origin": "null"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
        ]:
            for response in (
                server.post("/api/score", BODY, headers=headers),
                server.get("/v2/check?language=en&text=abc", headers=headers),
            ):
                assert response.status_code == status, headers
                assert "default-src 'none'" in response.headers["content-security-policy"]
                if "Host" not in headers:
                    allowed = headers.get("Origin") if status == 200 else None
                    assert response.headers.get("access-control-allow-origin") == allowed


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", "lm.example", ""])
def test_another_address_needs_a_key_before_anything_listens(cli, monkeypatch, host):
    monkeypatch.delenv("PERMLM_API_KEY", raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it listened"))
    status, _, messages = cli("serve", "--host", host)
    assert status == 2 and "PERMLM_API_KEY" in messages


def test_a_taken_port_and_a_wildcard_origin_are_refused_before_loading(cli):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "give another --port" in cli("serve", "missing", "--port", taken.getsockname()[1])[2]
    assert "must name one site" in cli("serve", "missing", "--allow-origin", "*")[2]


def test_with_a_key_all_work_needs_it(lm):
    # The rules are those of a public address, though the server listens on loopback.
    with serving({"m": lm}, Access("lm.example", key="sésame")) as server:
        form, right = (
            {"language": "en", "text": "abc"},
            {"Authorization": "Bearer sésame".encode(), "Host": "lm.example"},
        )
        assert server.post("/api/score", BODY, headers=right).status_code == 200
        assert server.post("/v2/check", data=form | {"apiKey": "sésame"}).status_code == 200
        assert server.get("/health").status_code == 200
        for path, methods in server.get("/openapi.json").json()["paths"].items():
            if path not in ("/health", "/v2/languages", "/v2/maxtextlength"):
                for headers in ({}, {"Authorization": "Bearer wrong"}):
                    ask = server.post if "post" in methods else server.get
                    assert ask(path, data=form | {"apiKey": "wrong"}, headers=headers).status_code == 401, path


def test_a_large_body_is_refused_before_it_is_read(lm):
    with serving({"m": lm}) as server, closing(HTTPConnection("127.0.0.1", server.port, timeout=20)) as connection:
        connection.request("POST", "/api/score", headers={"Content-Length": str(10**10)})
        assert connection.getresponse().status == 413
        assert server.post("/api/score", data=iter([b" " * 2**20] * 2 + [b" "])).status_code == 413


def test_waiting_requests_share_a_batch(busy, lanes):
    (server, held, clients), texts = busy, ["a", "ab", "abc", "abce", "e"]
    clients.submit(server.results, "score", ["dd"])
    held.begun.wait(30)
    answers = [clients.submit(server.results, "score", [text, "c"]) for text in texts]
    other = clients.submit(server.results, "score", ["abc"], method="backward")
    until(lambda: len(lanes[0].waiting) == 6)
    held.released.set()
    close([x.result()[0]["log_prob"] for x in answers], [x.log_prob for x in held.score(texts)])
    assert other.result()[0]["method"] == "backward" and sorted(map(len, held.batches)) == [1, 1, 10]


@pytest.mark.parametrize("odd, word", [("a§", "§"), ("a\ud800", "surrogate")])
def test_one_clients_notice_or_error_never_reaches_another(busy, lanes, capfd, odd, word):
    server, held, clients = busy
    clients.submit(server.results, "score", ["dd"])
    held.begun.wait(30)
    plain, own = (clients.submit(server.post, "/api/score", {"texts": [text]}) for text in ("ab", odd))
    until(lambda: len(lanes[0].waiting) == 2)
    held.released.set()
    assert list(plain.result().json()) == ["results"] and word in str(own.result().json().popitem())
    assert capfd.readouterr() == ("", "")


def test_a_failure_is_logged_without_its_text(busy, capfd):
    server, held, _ = busy
    held.score = lambda texts, **_: int(texts[0])
    response = server.post("/api/score", {"texts": ["secret"]})
    assert response.status_code == 500 and "secret" not in response.text
    assert server.results("embed", ["a"])
    log = capfd.readouterr().err
    assert "ValueError" in log and "secret" not in log


def test_long_requests_fill_their_queue_and_short_ones_pass(busy, lanes):
    server, held, clients = busy
    lanes[2].most_waiting = 2
    longs = [clients.submit(server.results, "score", ["dd" + LONG])]
    held.begun.wait(30)
    longs += [clients.submit(server.results, "score", [LONG]) for _ in range(2)]
    until(lambda: len(lanes[2].waiting) == 2)
    refused = server.post("/api/score", {"texts": [LONG]})
    assert refused.status_code == 503 and int(refused.headers["Retry-After"]) > 0
    assert server.results("score", ["abc"]) and server.results("score", ["abc" * 1000])
    assert not any(answer.done() for answer in longs)
    held.released.set()
    assert all(answer.result() for answer in longs)


def test_work_stops_when_its_client_leaves(busy, lanes):
    server, held, _ = busy
    with closing(sent(server, "/api/score", {"texts": ["dd"]})):
        held.begun.wait(30)
        with closing(sent(server, "/api/score", {"texts": ["e"]})):
            until(lambda: lanes[0].waiting)
        until(lambda: not lanes[0].waiting)
    assert held.cancelled.wait(30) and server.results("score", ["a"]) and held.batches == [["dd"], ["a"]]


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have another OpenMP")
def test_an_idle_lane_keeps_no_helper_threads(lm):
    score, helpers = lm.score, set()

    def threads():
        return {thread.id for thread in psutil.Process().threads()}

    def on_three_threads(*texts, **options):
        before = threads()
        torch.set_num_threads(3)
        torch.ones(10**6).exp()
        torch.set_num_threads(1)
        helpers.update(threads() - before)
        return score(*texts, **options)

    lm.score = on_three_threads
    with serving({"m": lm}) as server:
        assert server.results("score", ["a"]) and helpers
        until(lambda: helpers.isdisjoint(threads()))


def test_a_stream_lets_others_in_and_stops_when_its_client_leaves(lm):
    closed = threading.Event()

    def endless(*_, **__):
        try:
            while not time.sleep(0.005):
                yield "a"
        finally:
            closed.set()

    lm.stream = endless
    with serving({"m": lm}) as server:
        connection = sent(server, "/v1/completions", {"prompt": "a", "stream": True})
        with closing(connection), connection.getresponse() as response:
            assert response.readline().startswith(b"data: ") and server.results("score", ["a"])
        until(lambda: gc.collect() >= 0 and closed.is_set())


@pytest.mark.skipif(os.name == "nt", reason="Windows has no SIGTERM")
def test_the_command_prints_its_address_logs_no_text_and_finishes_its_work_after_sigterm(run):
    command = [sys.executable, "-m", "permlm", "serve", run, "--port", "0", "--device", "cpu"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            server = Client(int(process.stdout.readline().removeprefix("http://127.0.0.1:")))
            assert "`top` must be" in server.post("/api/fill", {"texts": ["<mask>"], "top": 0}).text
            assert server.get("/v2/check?language=en&text=secret§").status_code == 200
            assert "§" in server.post("/api/embed", {"texts": ["secret§"]}).json()["notices"][0]
            body = {"prompt": "The", "stream": True, "max_tokens": 40, "temperature": 0, "n": 8}
            with closing(sent(server, "/v1/completions", body)) as connection:
                response = connection.getresponse()
                process.send_signal(signal.SIGTERM)
                events = response.read().decode()
            assert '"index":7' in events and events.endswith("[DONE]\n\n") and "error" not in events
            output, log = process.communicate(timeout=60)
        finally:
            process.kill()
    assert process.returncode == 0 and not output and log.count("\n") == 1 and log.startswith("Serving")
