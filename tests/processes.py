"""Real training processes, which talk over loopback only. Run as a script, this is `permlm` with a planned death.

KILL_AT=step:N or save:N sends SIGKILL to the last process before step N + 1, or to the first in the middle of writing
the checkpoint of step N. KILL_ONCE names a file that, once made, spares a restarted process. LINGER is the
seconds for which a process outlives its dead peer.
"""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from helpers import REFERENCE, json_rows

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
LOOPBACK["CUDA_VISIBLE_DEVICES"] = ""  # NCCL would need a GPU for each process


def command(corpus, out, *more, steps=8):
    """The paper's recipe, so with memory, reversed rows and dropout."""
    shape = ["--recipe", "paper", "--seq-len", 16, "--batch-size", 6, "--init", REFERENCE / "tf-checkpoint"]
    return ["pretrain", corpus, "--out", out, *shape, "--steps", steps, "--save-every", 2, "--log-every", 1, *more]


def outcome(run):
    """The last checkpoint's bytes (weights, optimiser and memory), the model's, and every logged number but time."""
    rows = [row | {"seconds": 0} for row in json_rows((run / "metrics.jsonl").read_text())]
    state = {path.name: path.read_bytes() for path in max(run.glob("checkpoints/step-*")).glob("*.safetensors")}
    return state, [path.read_bytes() for path in run.glob("*.safetensors")], rows


def losses(run):
    rows = outcome(run)[2]
    return [row["loss"] for row in rows] + [value for name, value in rows[-1].items() if name.startswith("valid_")]


def succeeded(results):
    assert all(status == 0 for status, _ in results), results
    return results[0][1]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, launcher=(), **environment):
    command = [sys.executable, *map(str, launcher), __file__, *map(str, arguments)]
    variables = os.environ | LOOPBACK | {name: str(value) for name, value in environment.items()}
    return subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True)


def finish(processes):
    try:
        return [(process.communicate(timeout=300)[1], process.returncode)[::-1] for process in processes]
    finally:
        for process in processes:
            process.kill()


def launch(arguments, size, **environment):
    """Start the processes as torchrun would. They fork from a server that has done the slow imports."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        ["torch._dynamo", "matplotlib.figure", "pytest", "permlm.api.training", "permlm.cli.main"]
    )
    environment |= LOOPBACK | {"WORLD_SIZE": size, "MASTER_PORT": free_port()}
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(size)]
        processes = [
            context.Process(target=_forked, args=(arguments, environment | {"RANK": rank}, log))
            for rank, log in enumerate(logs)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout=120)
            process.kill()
            process.join()
        return [(process.exitcode, log.read_text()) for process, log in zip(processes, logs, strict=True)]


def _forked(arguments, environment, log):
    os.environ.update({name: str(value) for name, value in environment.items()})
    sys.stderr = log.open("w", buffering=1)
    _run([str(argument) for argument in arguments])


def _arm(moment, number):
    from permlm.training import checkpoints
    from permlm.training.updater import Updater

    def die():
        marker = os.environ.get("KILL_ONCE")
        if not (marker and Path(marker).exists()):
            marker and Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    update, write_json = Updater.update, checkpoints.write_json

    def update_or_die(self, step, rate_factor):
        if (moment, number) == ("step", step) and self.world.rank == self.world.size - 1:
            die()
        return update(self, step, rate_factor)

    def write_or_die(path, content):
        if (moment, number) == ("save", content["counters"]["step"]):
            die()
        write_json(path, content)

    Updater.update, checkpoints.write_json = update_or_die, write_or_die


def _run(arguments):
    from permlm.cli.main import run

    if "KILL_AT" in os.environ:
        moment, number = os.environ["KILL_AT"].split(":")
        _arm(moment, int(number))
    try:
        sys.exit(run(arguments))
    except RuntimeError:
        time.sleep(float(os.environ.get("LINGER", 0)))
        raise


if __name__ == "__main__":
    _run(sys.argv[1:])
