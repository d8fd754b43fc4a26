"""The public interface: strings in, answers out."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import repeat
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from permlm.errors import require
from permlm.formats.export import Format, export_model
from permlm.formats.folder import write_model
from permlm.formats.loading import load_model
from permlm.formats.model import Model
from permlm.inference.embed import Pooling, TokenVectors, embed, embed_tokens
from permlm.inference.fill import Filler, Filling, Ranking
from permlm.inference.generate import Generator
from permlm.inference.questions import Question, all_log_probs
from permlm.inference.reading import longest_pass
from permlm.inference.sampling import Sampling
from permlm.inference.score import Method, Score, Scorer
from permlm.model.batch import Batch
from permlm.model.memory import Memory
from permlm.model.network import NO_HEAD, Network
from permlm.pretraining import prepare as preparing
from permlm.pretraining import pretrain as pretraining
from permlm.pretraining.evaluate import evaluate_text
from permlm.settings import (
    EvaluateOptions,
    FinetuneOptions,
    LoadOptions,
    PrepareOptions,
    PretrainOptions,
    TaskName,
    require_known,
)
from permlm.storage import require_unused, staged
from permlm.tasks import finetune as finetuning
from permlm.tasks.catalogue import evaluate_task, task_of
from permlm.tasks.task import Prediction
from permlm.text.tokenizer import Tokenizer, checked_ids, whole_numbers
from permlm.training.devices import find_device, place
from permlm.training.plan import read_options

__all__ = ["Batch", "LanguageModel", "Memory", "finetune", "load", "prepare", "pretrain"]

PathLike = str | os.PathLike[str]


class LanguageModel:
    """What `load`, `pretrain` and `finetune` return. Given one string where it takes many, it gives one result."""

    def __init__(self, model: Model) -> None:
        self._model = model

    def __repr__(self) -> str:
        config, head = self.network.config, self._model.head
        purpose = head.config.task if head else self._model.pretraining.objective if config.lm_head else "encoder"
        return (
            f"<permlm {purpose} model: {config.n_layers} layers of width {config.width}, {config.vocab_size:,} tokens>"
        )

    @property
    def tokenizer(self) -> Tokenizer:
        return self._model.tokenizer

    @property
    def network(self) -> Network:
        """The torch.nn.Module, for your own training loop. It takes a `Batch`."""
        return self._model.network

    def log_probs(self, ids: Iterable[int], targets: Iterable[int]) -> Tensor:
        """[targets, vocabulary]: row t is log p(token at targets[t] | all non-targets, and targets[:t])."""
        require(self.network.config.lm_head, NO_HEAD)
        tokens, order = self._one_pass(ids), whole_numbers(targets, "targets")
        seen: set[int] = set()
        for target in order:
            require(0 <= target < len(tokens), f"target {target} is out of range: there are {len(tokens)} ids, from 0")
            require(target not in seen, f"target {target} is repeated")
            seen.add(target)
        return all_log_probs(self._model, Question(np.array(tokens), np.array(order, dtype=np.int64)))

    def hidden_states(self, ids: Iterable[int], segments: Iterable[int] | None = None) -> Tensor:
        """[ids, width]: the content stream, with every token seeing every other."""
        tokens, config = self._one_pass(ids), self.network.config
        labels = None if segments is None else whole_numbers(segments, "segments")
        if labels is not None:
            require(len(labels) == len(tokens), f"there are {len(tokens)} ids, but {len(labels)} segments")
            known = config.relative or not config.n_segments or all(0 <= n < config.n_segments for n in labels)
            require(known, f"this model's segments run from 0 to {config.n_segments - 1}")
        if not tokens:
            return torch.zeros(0, config.width, device=self.network.device)
        batch = Batch(torch.tensor([tokens]), segments=None if labels is None else torch.tensor([labels]))
        with self._model.evaluating():
            states_TD = self.network(batch.to(self.network.device)).content[0]
        return states_TD.to(torch.float32, copy=True)

    def _one_pass(self, ids: Iterable[int]) -> list[int]:
        tokens, limit = checked_ids(ids, self.network.config.vocab_size), longest_pass(self._model)
        require(
            len(tokens) <= limit,
            f"{len(tokens):,} ids are more than this model's limit of {limit:,} for one pass; "
            "score, fill, generate and embed take text of any length",
        )
        return tokens

    def score(
        self,
        texts: str | Iterable[str],
        method: Method = "forward",
        *,
        context: str | Iterable[str] = "",
        orders: int = 4,
        seed: int = 0,
        per_token: bool = False,
    ) -> Score | list[Score]:
        """The log-likelihood of each text, after a `context` (one for all, or one each) that is not itself scored."""
        many = _listed(texts)
        contexts = list(repeat(context, len(many)) if isinstance(context, str) else context)
        require(len(contexts) == len(many), f"there are {len(many)} texts, but {len(contexts)} contexts")
        scores = list(Scorer(self._model, method, orders, seed, per_token)(zip(many, contexts, strict=True)))
        return scores[0] if isinstance(texts, str) else scores

    def fill(
        self,
        text: str | Iterable[str],
        top: int = 5,
        *,
        beam: int | None = None,
        rank: Ranking = "total",
        candidates: Iterable[str | Sequence[str]] | None = None,
    ) -> list[Filling] | list[list[Filling]]:
        """The best fillings of the gaps, or else all `candidates` (for several gaps, a tuple each), best first."""
        filler = Filler(self._model, top, beam, rank)
        given = None if candidates is None else [_listed(candidate) for candidate in _listed(candidates)]
        found = [filler.search(one) if given is None else filler.ranked(one, given) for one in _listed(text)]
        return found[0] if isinstance(text, str) else found

    def generate(self, prompt: str | Iterable[str], max_tokens: int = 32, **options: Any) -> str | list[str]:
        """The text that follows the prompt, without the prompt.

        Options: temperature, top_k, top_p, seed, repetition_penalty, min_tokens, suffix, reencode_every.
        """
        texts = self._generator(max_tokens, options)(_listed(prompt))
        return texts[0] if isinstance(prompt, str) else texts

    def stream(self, prompt: str, max_tokens: int = 32, **options: Any) -> Iterator[str]:
        """`generate` for one prompt, in pieces as they are written."""
        return self._generator(max_tokens, options).stream(prompt)

    def _generator(self, max_tokens: int, options: dict[str, Any]) -> Generator:
        sampling = ("temperature", "top_k", "top_p", "seed", "repetition_penalty")
        require_known(options, [*sampling, "min_tokens", "suffix", "reencode_every"])
        chance = Sampling(**{name: value for name, value in options.items() if name in sampling})
        return Generator(self._model, chance, max_tokens, **{k: v for k, v in options.items() if k not in sampling})

    def embed(self, texts: str | Iterable[str], pooling: Pooling = "mean") -> np.ndarray:
        """[texts, width]: one vector for each text."""
        vectors = embed(self._model, _listed(texts), pooling)
        return vectors[0] if isinstance(texts, str) else vectors

    def embed_tokens(self, texts: str | Iterable[str]) -> TokenVectors:
        """One vector for each token, with its text's index and its characters."""
        return embed_tokens(self._model, _listed(texts))

    def predict(self, texts: Any) -> Prediction | list[Prediction]:
        """A fine-tuned model's prediction for each input: a string, a pair of strings, or a dict of fields."""
        task, single = task_of(self._model), isinstance(texts, str | Mapping)
        predictions = task.predict([task.example(value) for value in ([texts] if single else _listed(texts))])
        task.announce_cuts()
        return predictions[0] if single else predictions

    def evaluate(self, data: PathLike | Iterable[PathLike], **options: Any) -> dict[str, float]:
        """Loss and perplexity on a corpus; for a fine-tuned model, its task's metrics on labelled data."""
        evaluate = evaluate_text if self._model.head is None else evaluate_task
        return evaluate(self._model, _paths(data), EvaluateOptions.of(options))

    def save(self, path: PathLike) -> None:
        """Write a permlm folder, in a new or empty place."""
        require_unused(Path(path))
        with staged(Path(path)) as draft:
            write_model(self._model, draft)

    def export(self, path: PathLike, format: Format) -> None:
        """Write the model for transformers or for ONNX Runtime, in a new or empty place."""
        device = self.network.device
        try:
            self._model.modules().cpu()
            export_model(self._model, format, Path(path))
        finally:
            self._model.modules().to(device)


def load(
    model: PathLike, *, device: str = "auto", precision: str = "fp32", revision: str | None = None
) -> LanguageModel:
    """Open a permlm or transformers folder, a Hugging Face name, or the authors' TensorFlow folder or zip."""
    options = LoadOptions.of({"device": device, "precision": precision, "revision": revision})
    find_device(options.device)
    return LanguageModel(place(load_model(os.fspath(model), revision), options))


def prepare(corpus: PathLike | Iterable[PathLike], out: PathLike, **options: Any) -> Path:
    """Learn a tokenizer and tokenise the corpus. The folder can then stand for the corpus in any number of runs."""
    return preparing.prepare(_paths(corpus), Path(out), PrepareOptions.of(options)).folder


def pretrain(corpus: PathLike | Iterable[PathLike], out: PathLike, **options: Any) -> LanguageModel:
    """Pretrain in the folder `out`, or resume the run that is there. The options are the command's flags."""
    return LanguageModel(pretraining.pretrain(_paths(corpus), Path(out), read_options(PretrainOptions, options)))


def finetune(model: PathLike | None, data: PathLike, task: TaskName, out: PathLike, **options: Any) -> LanguageModel:
    """Fine-tune in the folder `out`, and give the best checkpoint. With no model, `size` trains one from nothing."""
    name = None if model is None else os.fspath(model)
    return LanguageModel(
        finetuning.finetune(name, os.fspath(data), task, Path(out), read_options(FinetuneOptions, options))
    )


def _listed(one_or_many: Any) -> list[Any]:
    return (
        list(one_or_many) if isinstance(one_or_many, Iterable) and not isinstance(one_or_many, str) else [one_or_many]
    )


def _paths(one_or_many: PathLike | Iterable[PathLike]) -> list[str]:
    return [os.fspath(path) for path in _listed(one_or_many)]
