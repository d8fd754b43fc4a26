"""The record of a run: metrics.jsonl, the loss curve, and TensorBoard if it is asked for."""

import json
from pathlib import Path
from typing import Any

from permlm.errors import StorageError, import_extra
from permlm.storage import staged

_METRICS = "metrics.jsonl"


def read_rows(run: Path) -> list[dict[str, Any]]:
    path, rows = run / _METRICS, []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        try:
            rows.append(json.loads(line))
        except ValueError:  # the line that was being written when the run was killed
            continue
    return rows


class MetricsLog:
    def __init__(self, run: Path, resumed_step: int, tensorboard: bool) -> None:
        self.run, self.path = run, run / _METRICS
        self.board = None
        if tensorboard:
            writer = import_extra("torch.utils.tensorboard", "tensorboard").SummaryWriter
            self.board = writer(run / "tensorboard", purge_step=resumed_step + 1)
        if self.path.exists():
            # Steps after the checkpoint are about to be taken again.
            rows = [row for row in read_rows(self.run) if row["step"] <= resumed_step]
            with staged(self.path) as draft:
                draft.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")

    def write(self, row: dict[str, Any]) -> None:
        try:
            with self.path.open("a", encoding="utf-8") as file:
                file.write(json.dumps(row) + "\n")
        except OSError as error:
            raise StorageError(f"cannot write {self.path}: {error.strerror}") from error
        if self.board:
            for name in row.keys() - {"step"}:
                self.board.add_scalar(name, row[name], row["step"])
            self.board.flush()

    def draw(self, before: dict[str, float]) -> None:
        from matplotlib.figure import Figure

        rows = read_rows(self.run)
        held_out = [(0, before["loss"])] if before else []
        held_out += [(row["step"], row["valid_loss"]) for row in rows if "valid_loss" in row]
        figure = Figure(figsize=(7, 4), layout="constrained")
        axes = figure.add_subplot(xlabel="step", ylabel="loss")
        axes.plot([row["step"] for row in rows], [row["loss"] for row in rows], linewidth=1, label="training")
        if held_out:
            axes.plot(*zip(*held_out, strict=True), marker="o", label="held out")
        if "unigram_loss" in before:
            axes.axhline(before["unigram_loss"], color="grey", linestyle="--", label="unigram")
        axes.grid(alpha=0.3)
        axes.legend()
        with staged(self.run / "loss.png") as draft:
            figure.savefig(draft, format="png", dpi=120)

    def close(self) -> None:
        if self.board:
            self.board.close()
