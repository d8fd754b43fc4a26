"""`permlm serve` under load. Each server is a process on a free loopback port, and is stopped at the end.

    python benchmarks/serving/load.py score english sst2/dev.tsv
    python benchmarks/serving/load.py embed sentence-transformers/all-MiniLM-L6-v2 sst2/dev.tsv [--infinity COMMAND]
    python benchmarks/serving/load.py mixed MODEL sst2/dev.tsv

The texts are the first column of the table. `embed` needs sentence-transformers. Both sides of a ratio run in turns,
and the median of three rounds counts.
"""

import argparse
import asyncio
import json
import os
import random
import socket
import statistics
import subprocess
import sys
import time
from collections import Counter
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from urllib.request import urlopen

import aiohttp
import numpy as np
import psutil

import permlm
from permlm.messages import collected_notices

CLIENTS, ROUNDS = 16, 3
SPINNING = 0.1  # seconds. One side's threads spin for a moment after their work, which would slow the other side
PLAIN_SERVER = """
import sys, fastapi, uvicorn
from sentence_transformers import SentenceTransformer

app, model = fastapi.FastAPI(), SentenceTransformer(sys.argv[1], device="cpu")
app.get("/health")(lambda: "ok")

def embed(body: dict):
    vectors = model.encode(body["input"]).tolist()
    return fastapi.responses.JSONResponse({"data": [{"embedding": vector} for vector in vectors]})

async def embed_in_turn(body: dict):
    return embed(body)

app.post("/threads")(embed)
app.post("/in-turn")(embed_in_turn)
uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[-1]), access_log=False)
"""


@contextmanager
def started(*command):
    """The server's address and its process. The command's last argument is followed by the port."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": os.environ | {"DO_NOT_TRACK": "1"}}
    with subprocess.Popen([*command, str(port)], **quiet) as process:
        try:
            for _ in range(600):
                assert process.poll() is None, f"{command[0]} did not start"
                with suppress(OSError), urlopen(f"http://127.0.0.1:{port}/health", timeout=300):
                    break
                time.sleep(0.5)
            yield f"http://127.0.0.1:{port}", psutil.Process(process.pid)
        finally:
            process.terminate()


def ours(model):
    return started(sys.executable, "-m", "permlm", "serve", model, "--device", "cpu", "--port")


async def in_parallel(ask, items, n_clients=CLIENTS):
    """Each client asks again as soon as it has its answer."""
    answers, waiting = {}, enumerate(items)

    async def client(session):
        for number, item in waiting:
            answers[number] = await ask(session, item)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(n_clients)))
    return [answers[number] for number in sorted(answers)]


def post_all(url, bodies, n_clients=CLIENTS):
    async def ask(session, body):
        async with session.post(url, json=body, raise_for_status=True) as response:
            return await response.read()

    return asyncio.run(in_parallel(ask, bodies, n_clients))


def timed(work, *arguments):
    start = time.perf_counter()
    return work(*arguments), time.perf_counter() - start


def spread(values, form):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def score(model, texts, arguments):
    lm, texts = permlm.load(model, device="cpu"), texts[: arguments.count or 128]
    bodies, shares = [{"texts": [text]} for text in texts], []

    async def both(session, text):
        call = timed(lm.score, text)[1]
        await asyncio.sleep(SPINNING)
        start = time.perf_counter()
        async with session.post(f"{url}/api/score", json={"texts": [text]}, raise_for_status=True) as response:
            await response.read()
        served = time.perf_counter() - start
        await asyncio.sleep(SPINNING)
        return call, served

    with ours(model) as (url, _):
        lm.score(texts[:CLIENTS]), post_all(f"{url}/api/score", bodies[:CLIENTS])
        for _ in range(ROUNDS):
            (expected, alone), (answers, served) = timed(lm.score, texts), timed(post_all, f"{url}/api/score", bodies)
            shares.append(alone / served)
        times = asyncio.run(in_parallel(both, texts[:40], 1))
    difference = max(
        abs(json.loads(x)["results"][0]["log_prob"] - y.log_prob) for x, y in zip(answers, expected, strict=True)
    )
    print(f"{CLIENTS} clients: {len(texts) / served:.1f} texts a second, {spread(shares, '.0%')} of one list's")
    print(f"Largest difference over {len(texts)} texts: {difference:.1e}")
    call, added = statistics.median(x for x, _ in times), statistics.median(y - x for x, y in times)
    print(f"One client: {1000 * added:.1f} ms added to a call of {1000 * call:.1f} ms, or {added / call:.1%}")


def embed(model, texts, arguments):
    bodies = [{"input": [text], "model": model} for text in texts[: arguments.count or 400]]
    with ExitStack() as stack:
        plain = stack.enter_context(started(sys.executable, "-c", PLAIN_SERVER, model))[0]
        urls = {"permlm": stack.enter_context(ours(model))[0] + "/v1/embeddings"}
        urls |= {"plain, in threads": f"{plain}/threads", "plain, in turn": f"{plain}/in-turn"}
        if arguments.infinity:
            command = [arguments.infinity, "v2", "--model-id", model, "--engine", "torch", "--device", "cpu"]
            command += ["--no-bettertransformer", "--log-level", "error", "--host", "127.0.0.1", "--port"]
            urls["infinity"] = stack.enter_context(started(*command))[0] + "/embeddings"
        seconds, vectors = {name: [] for name in urls}, {}
        for url in urls.values():
            post_all(url, bodies[: 2 * CLIENTS])
        for name in [*urls] * ROUNDS:
            answers, taken = timed(post_all, urls[name], bodies)
            vectors[name] = np.array([json.loads(answer)["data"][0]["embedding"] for answer in answers])
            seconds[name].append(taken)
    for name, own in seconds.items():
        ratios, difference = np.divide(own, seconds["permlm"]), np.abs(vectors[name] - vectors["permlm"]).max()
        print(f"{name}: {len(bodies) / statistics.median(own):.0f} texts a second", end="")
        print("" if name == "permlm" else f"; permlm {spread(ratios, '.2f')}×; largest difference {difference:.1e}")


def is_alike(found, expected):
    """A float can differ in its last digits with its batch."""
    if isinstance(expected, dict):
        return all(is_alike(found.get(name), value) for name, value in expected.items())
    if isinstance(expected, list):
        return len(found) == len(expected) and all(map(is_alike, found, expected))
    return abs(found - expected) < 1e-3 if isinstance(expected, float) else found == expected


def cases(lm, text):
    """Each is a path, its request, and what the reply must hold."""
    gap, written = text.rsplit(" ", 1)[0] + " <mask>", lm.generate(text, 4, temperature=1, seed=1)
    return [
        ("/api/score", {"texts": [text]}, {"results": [asdict(lm.score(text))]}),
        ("/api/score", {"texts": [text], "per_word": True}, {"results": [asdict(lm.score(text, per_word=True))]}),
        ("/api/fill", {"texts": [gap], "top": 2}, {"results": [list(map(asdict, lm.fill(gap, 2)))]}),
        ("/api/correct", {"texts": [text]}, {"results": [asdict(lm.correct(text))]}),
        ("/api/embed", {"texts": [text]}, {"results": lm.embed([text]).tolist()}),
        ("/v1/embeddings", {"input": text}, {"data": [{"embedding": lm.embed(text).tolist()}]}),
        ("/v1/completions", {"prompt": text, "max_tokens": 4, "seed": 1}, {"choices": [{"text": written}]}),
    ]


def mixed(model, texts, arguments):
    lm, rng, count = permlm.load(model, device="cpu"), random.Random(0), arguments.count or 5000
    with collected_notices():
        sound = [case for text in texts[:60] for case in cases(lm, text)]
    values = [None, True, -1, 10**400, 0.5, "", "\ud800", [], [[]], ["\ud800"], {"a": 1}, "a" * 300_000]
    fields = ["texts", "model", "top", "seed", "prompt", "input", "method", "context", "max_tokens", "unknown"]

    async def ask(session, _):
        (path, body, expected), chance = rng.choice(sound), rng.random()
        if chance < 0.05:
            patience = aiohttp.ClientTimeout(total=rng.uniform(0.001, 0.03))
            with suppress(TimeoutError):
                await session.post(
                    f"{url}/api/generate", json={"texts": texts[:8], "max_tokens": 500}, timeout=patience
                )
            return "abandoned"
        data = json.dumps(body | {rng.choice(fields): rng.choice(values)} if chance < 0.1 else body)
        data = data[: rng.randrange(len(data))] if chance < 0.06 else data
        async with session.post(url + path, data=data, headers={"Content-Type": "application/json"}) as response:
            found = await response.json()
        if chance < 0.1:
            return f"damaged, status {response.status}"
        return "equal" if response.status == 200 and is_alike(found, expected) else f"WRONG, status {response.status}"

    with ours(model) as (url, process):
        outcomes, megabytes = Counter(), []
        for _ in range(5):
            outcomes.update(asyncio.run(in_parallel(ask, range(count // 5))))
            megabytes.append(round(process.memory_info().rss / 1e6))
    print(dict(outcomes))
    print(f"Resident memory after each fifth, in MB: {megabytes}")
    sys.exit(any("WRONG" in outcome or "status 5" in outcome for outcome in outcomes))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["score", "embed", "mixed"])
    parser.add_argument("model")
    parser.add_argument("table", type=Path)
    parser.add_argument("--count", type=int, help="Of requests.")
    parser.add_argument("--infinity", help="The command infinity_emb, from an environment of its own.")
    given = parser.parse_args()
    rows = given.table.read_text(encoding="utf-8").splitlines()[1:]
    globals()[given.what](given.model, [row.split("\t")[0].strip() for row in rows], given)
