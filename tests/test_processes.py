"""Runs in real processes: killed, stopped, resumed and spread out."""

import random
import signal
import sys
import time

import pytest
from helpers import REFERENCE, close
from processes import command, finish, free_port, launch, losses, outcome, start, succeeded

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")


@pytest.mark.parametrize("size", [1, 2, 4])
def test_killed_run_ends_with_the_weights_of_an_unbroken_run(tmp_path, corpus, size):
    rng, options = random.Random(size), ["--optimizer", "muon"] * (size == 1)
    succeeded(launch(command(corpus, tmp_path / "whole", *options), size))
    for moment in (f"step:{rng.choice([3, 4, 5])}", f"save:{rng.choice([6, 8])}"):
        results = launch(command(corpus, tmp_path / "broken", *options), size, KILL_AT=moment)
        assert -signal.SIGKILL in [status for status, _ in results]
    assert "Resuming" in succeeded(launch(command(corpus, tmp_path / "broken", *options), size))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert [row["step"] for row in outcome(tmp_path / "broken")[2]] == list(range(1, 9))


def test_the_loss_curve_is_the_same_however_the_rows_are_spread(tmp_path, corpus, cli):
    """Whole-word spans leave the rows with unequal numbers of targets."""
    options = ["--dropout", 0, "--predict-fraction", 0.4]
    assert cli(*command(corpus, tmp_path / "one", *options))[0] == 0
    assert cli(*command(corpus, tmp_path / "micro", *options, "--micro-batch", 4, "--recompute"))[0] == 0
    close(losses(tmp_path / "micro"), losses(tmp_path / "one"), 1e-4)
    moved = command(corpus, tmp_path / "moved", *options)
    launch([*moved, "--micro-batch", 2], 2, KILL_AT="step:3")
    launch(moved, 1, KILL_AT="step:5")
    assert "from step 4" in succeeded(launch(moved, 4))
    close(losses(tmp_path / "moved"), losses(tmp_path / "one"), 1e-4)


def test_fine_tuning_resumes_exactly_on_two_processes_and_counts_each_example_once(tmp_path):
    (data := tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"{'a b ' * (i % 7)}{i},{i % 2}\n" for i in range(50))
    )
    flags = ["--task", "classify", "--steps", 8, "--batch-size", 5, "--save-every", 2, "--eval-every", 3, "--out"]
    arguments = ["finetune", REFERENCE / "tf-checkpoint", data, *flags]
    succeeded(launch([*arguments, tmp_path / "whole"], 2))
    launch([*arguments, tmp_path / "broken"], 2, KILL_AT="step:5")
    assert "Resuming" in succeeded(launch([*arguments, tmp_path / "broken"], 2))
    assert outcome(tmp_path / "broken") == outcome(tmp_path / "whole")
    assert outcome(tmp_path / "whole")[2][-1]["valid_n_examples"] == 5


def test_two_torchrun_nodes_train_one_model_and_survive_a_killed_worker(tmp_path, corpus):
    """The other worker lingers, as under NCCL. Its node then restarts it without counting a restart."""
    succeeded(launch(command(corpus, tmp_path / "whole"), 2))
    torchrun = ["-m", "torch.distributed.run", "--nnodes", 2, "--nproc-per-node", 1, "--max-restarts", 3]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--local-addr", "127.0.0.1"]
    kill = {"KILL_AT": "step:5", "KILL_ONCE": tmp_path / "killed", "LINGER": 600}
    succeeded(finish([start(command(corpus, tmp_path / "nodes"), torchrun, **kill) for _ in range(2)]))
    assert (tmp_path / "killed").exists() and outcome(tmp_path / "nodes") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_and_stops_and_meanwhile_a_second_run_is_refused(tmp_path, corpus, cli, number):
    arguments = [*command(corpus, tmp_path / "run", steps=10**6)[:-4], "--log-every", 1]
    process = start(arguments)
    try:
        while not (tmp_path / "run" / "metrics.jsonl").exists() and process.poll() is None:
            time.sleep(0.1)
        status, _, messages = cli(*arguments)
        assert status == 2 and "another run is using" in messages
    finally:
        process.send_signal(number)
        [(status, messages)] = finish([process])
    step = outcome(tmp_path / "run")[2][-1]["step"]
    assert status == 128 + number and f"Saved and stopped at step {step:,}" in messages and "Traceback" not in messages
    assert (tmp_path / "run" / "checkpoints" / f"step-{step:08d}").is_dir()
