"""Real training processes, which talk over loopback only. Run as a script, this is `permlm` with a planned death.

KILL_AT=step:N or save:N sends SIGKILL to the last process before step N + 1, or to the first in the middle of writing
the checkpoint of step N. KILL_ONCE names a file that, once made, spares a restarted process.
"""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

LOOPBACK = {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}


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
    """Start the processes as torchrun would, without the seconds that its own import takes."""
    world = {"WORLD_SIZE": size, "MASTER_PORT": free_port()}
    return finish([start(arguments, RANK=rank, **world, **environment) for rank in range(size)])


def _arm(moment, number):
    from permlm.training import checkpoints
    from permlm.training.learner import Learner

    def die():
        marker = os.environ.get("KILL_ONCE")
        if not (marker and Path(marker).exists()):
            marker and Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)

    learn, write_json = Learner.learn, checkpoints.write_json

    def learn_or_die(self, step, rate_factor):
        if (moment, number) == ("step", step) and self.world.rank == self.world.size - 1:
            die()
        return learn(self, step, rate_factor)

    def write_or_die(path, content):
        if (moment, number) == ("save", content["counters"]["step"]):
            die()
        write_json(path, content)

    Learner.learn, checkpoints.write_json = learn_or_die, write_or_die


if __name__ == "__main__":
    from permlm.cli.main import main

    if "KILL_AT" in os.environ:
        moment, number = os.environ["KILL_AT"].split(":")
        _arm(moment, int(number))
    main()
