"""The model that a run starts from, the adapters that it may train in place of the weights, and the model it leaves."""

from pathlib import Path

import torch

from permlm.engine.model import Model
from permlm.engine.weights import rebuilt
from permlm.formats.adapters import Unmerged
from permlm.formats.bases import keep_base
from permlm.formats.loading import load_model, load_unmerged
from permlm.model.adapters import add_adapters
from permlm.settings import FinetuneOptions, PretrainOptions
from permlm.training.run import Run


def open_start(start: str | Model, options: PretrainOptions | FinetuneOptions, run: Run) -> Unmerged:
    """The model that a run starts from."""
    if isinstance(start, Model):
        weights = {name: weight.to("cpu", copy=True) for name, weight in start.weights().items()}
        model = rebuilt(start, start.network.config, weights)
        return Unmerged(model, frozen=weights, base_pretraining=model.pretraining)
    if options.lora:
        found = load_unmerged(start, options.revision, options.lora, run.folder, run.stored("base model"))
        run.world.first(lambda: None if run.started else keep_base(found, run.folder))
        return found
    model = load_model(start, options.revision)
    return Unmerged(model, base_pretraining=model.pretraining)


def model_of_run(out: Path, options: PretrainOptions | FinetuneOptions, device: torch.device) -> Model:
    """After a sharded run it may not fit on one device, so its weights are read only if it is used."""
    return load_model(str(out.resolve())).place(device, options.precision, reads=not options.shard)


def adapt(model: Model, start: Unmerged | None, rank: int) -> None:
    """Freeze the base's weights and add adapters. Weights that the base lacks, such as a new head, stay trainable."""
    frozen = model.weights() if start is None else start.frozen
    for name, weight in model.network.named_parameters(prefix="network"):
        weight.requires_grad_(name not in frozen or not weight.is_set_to(frozen[name]))
    add_adapters(model.network, rank)
    if start is not None:
        model.base, weights = start.base, model.weights()
        for name, factor in start.adapters.items():
            weights[name].copy_(factor)
