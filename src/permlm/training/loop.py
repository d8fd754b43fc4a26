"""The one training loop: resume, then update, evaluate, log and save until the run is done."""

import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from pathlib import Path

import torch

from permlm.engine.devices import explaining_out_of_memory
from permlm.errors import TrainingError
from permlm.formats.folder import write_model
from permlm.kernels.wrappers import wrapped_layers
from permlm.messages import arg, note, say
from permlm.progress import Meter
from permlm.training.checkpoints import (
    Counters,
    newest_sound_checkpoint,
    read_counters,
    rewrite_checkpoint,
    write_checkpoint,
)
from permlm.training.config import TrainingConfig
from permlm.training.footprint import require_room, state_bytes
from permlm.training.job import Job
from permlm.training.metrics_log import MetricsLog
from permlm.training.row_memory import UNENCRYPTED
from permlm.training.run import Run
from permlm.training.state_files import SavedState
from permlm.training.updater import Updater

_SAVE_SECONDS = 60
_SAVE_SHARE = 0.05  # the most of a run's time that default checkpoints take


class Stopped(KeyboardInterrupt):
    """A signal ended the run, after its checkpoint was saved."""

    def __init__(self, signal_number: int) -> None:
        super().__init__()
        self.signal_number = signal_number


def train(job: Job, config: TrainingConfig, run: Run) -> Counters:
    """Train, or go on training, and leave the model in the run's folder."""
    require_room(state_bytes(job.model, job.teachers, config), config, run.world, job.model.network.device)
    if config.shard and run.world.size == 1:
        note(f"With one process, {arg('shard', True)} changes nothing. torchrun starts several")
    helps = (
        f"These help: a smaller {arg('micro_batch')}, {arg('recompute', True)}, {arg('precision', 'bf16')}, "
        f"a shorter {arg('seq_len')} or {arg('mem_len')}, or {arg('shard', True)} under torchrun"
    )
    with ExitStack() as stack:
        stack.enter_context(explaining_out_of_memory(helps))
        stack.enter_context(
            wrapped_layers(job.model.network, job.model.dtype, compile=config.compile, recompute=config.recompute)
        )
        loop = _Loop(job, config, run)
        stack.callback(loop.close)
        run.worth_keeping = True
        if loop.progress >= 1:
            hint = f"More {arg('steps')}, {arg('epochs')} or {arg('minutes')} extend it"
            note(f"{run.folder} is finished, at step {loop.counters.step:,}. {hint}")
        else:
            loop.run()
        return loop.counters


def describe_results(results: dict[str, float]) -> str:
    shown = {name: value for name, value in results.items() if not name.startswith("n_")}
    return ", ".join(f"{name.replace('_', ' ')} {value:.4g}" for name, value in shown.items())


class _Loop:
    def __init__(self, job: Job, config: TrainingConfig, run: Run) -> None:
        folder, world = run.folder, run.world
        self.job, self.config, self.folder, self.world = job, config, folder, world
        self.updater, self.counters = Updater(job, config, world), Counters()
        if checkpoint := world.first(lambda: newest_sound_checkpoint(folder)):
            self.counters = counters = read_counters(checkpoint)
            self.updater.restore(saved := SavedState(checkpoint), counters.step)
            if UNENCRYPTED in saved.whole:
                checkpoint = rewrite_checkpoint(checkpoint, counters, self.updater.state(counters.step), world)
        self.metrics_log = MetricsLog(folder, self.counters.step, config.tensorboard) if world.rank == 0 else None
        self.next_save = self.next_drawing = self.counters.seconds + _SAVE_SECONDS
        if world.first(lambda: run.is_outdated):
            world.first(run.upgrade)
        if checkpoint:  # the run may have been killed between its checkpoint and its model
            world.first(lambda: self._publish(checkpoint))

    @property
    def progress(self) -> float:
        return self.config.progress(self.counters.step, self.counters.seconds)

    def run(self) -> None:
        counters, config = self.counters, self.config
        if counters.step:
            say(f"Resuming {self.folder} from step {counters.step:,}")
        elif self.job.evaluates_at_start:
            counters.before = self.updater.evaluate()
            say(f"Before training, held out: {describe_results(counters.before)}")
        self.job.train()
        with _catching_signals() as caught, Meter("Training") as meter:
            origin = time.perf_counter() - counters.seconds
            while self.progress < 1:
                earlier = self.progress
                update = self.updater.update(counters.step, config.rate_factor(counters.step, counters.seconds))
                # All processes use the first one's clock, so they evaluate, save and stop at the same steps.
                clock = time.perf_counter() - origin if self.world.rank == 0 else 0.0
                counters.seconds, n_signals = self.world.sum(clock, len(caught))
                counters.step += 1
                counters.n_tokens += update.n_tokens
                counters.unlogged_loss += update.loss
                counters.unlogged_steps += 1
                meter.show(self._status(update.loss), self.progress)

                results = self._evaluate() if self._evaluation_is_due(earlier) else {}
                if results or counters.step % config.log_every == 0:
                    self._log(results)
                if n_signals or self._save_is_due():
                    self._save()
                if n_signals and self.progress < 1:
                    say(f"Saved and stopped at step {counters.step:,}. The same command resumes the run")
                    raise Stopped(caught[0] if caught else signal.SIGTERM)

    def _evaluation_is_due(self, earlier_progress: float) -> bool:
        if self.config.eval_every:
            return self.progress >= 1 or self.counters.step % self.config.eval_every == 0
        # A short run is not worth evaluating often.
        count = min(self.config.n_evaluations, max(1, self.config.steps // 10) if self.config.steps else 1000)
        return int(self.progress * count) > int(earlier_progress * count)

    def _save_is_due(self) -> bool:
        counters = self.counters
        if self.progress >= 1 or (self.job.best_by and counters.best_step == counters.step):
            return True
        return (
            counters.step % self.config.save_every == 0
            if self.config.save_every
            else counters.seconds >= self.next_save
        )

    def _evaluate(self) -> dict[str, float]:
        counters, key = self.counters, self.job.best_by or "loss"
        self.job.eval()  # compiled layers have only their mode to switch dropout off
        counters.latest = results = self.updater.evaluate()
        self.job.train()
        if not all(map(math.isfinite, results.values())):
            cause = f"the held-out results are not finite at step {counters.step:,}"
            raise TrainingError(f"{cause}, so it was not saved. Try a lower {arg('lr')}")
        sign = -1 if key == "loss" else 1
        if not counters.best or sign * results[key] >= sign * counters.best[key]:
            counters.best, counters.best_step = results, counters.step
        say(f"Step {counters.step:,}, held out: {describe_results(results)}")
        return results

    def _log(self, results: dict[str, float]) -> None:
        counters = self.counters
        row = {"step": counters.step, "loss": counters.unlogged_loss / counters.unlogged_steps}
        row |= {"n_tokens": counters.n_tokens, "seconds": round(counters.seconds, 3)}
        counters.unlogged_loss, counters.unlogged_steps = 0.0, 0
        if self.metrics_log:
            self.metrics_log.write(row | {f"valid_{name}": value for name, value in results.items()})

    def _save(self) -> None:
        counters, started = self.counters, time.perf_counter()
        checkpoint = write_checkpoint(self.folder, counters, self.updater.state(counters.step), self.world)
        seconds = self.world.first(lambda: time.perf_counter() - started)
        self.next_save = counters.seconds + max(_SAVE_SECONDS, 2 * seconds / _SAVE_SHARE)
        self.world.first(lambda: self._publish(checkpoint))

    def _publish(self, checkpoint: Path) -> None:
        """Write the model into the run's folder. A run that keeps its best model writes only a new best."""
        counters, model = self.counters, self.job.model
        if not self.job.best_by or counters.best_step in (0, counters.step):
            self.job.adopt(counters.latest)
            held_out = {f"valid_{name}": round(value, 4) for name, value in counters.latest.items()}
            model.card["results"] = {"step": counters.step, "n_tokens": counters.n_tokens} | held_out
            write_model(model, self.folder, self.updater.whole_weights(checkpoint))
        if self.metrics_log and (self.progress >= 1 or counters.seconds >= self.next_drawing):
            self.metrics_log.draw(counters.before)
            self.next_drawing = counters.seconds + _SAVE_SECONDS

    def _status(self, loss: float) -> str:
        counters = self.counters
        left = timedelta(seconds=round(counters.seconds * (1 / self.progress - 1)))
        speed = counters.n_tokens / counters.seconds
        return f"step {counters.step:,}, loss {loss:.3f}, {speed:,.0f} tokens/s, {left} left"

    def close(self) -> None:
        self.job.eval()
        self.updater.close()
        if self.metrics_log:
            self.metrics_log.close()


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Note SIGTERM and Ctrl-C, so that the step can end and be saved. A second Ctrl-C stops at once."""
    caught: list[int] = []

    def remember(number: int, _frame: object) -> None:
        # Under torchrun one Ctrl-C arrives twice: from the terminal, and from torchrun.
        if number == signal.SIGINT and caught and not torch.distributed.is_initialized():
            raise KeyboardInterrupt
        caught.append(number)

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, remember) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
