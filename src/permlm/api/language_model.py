"""A model that is ready to use."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, tee
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from permlm.api.arguments import PathLike, RowsInMemory, are_rows, listed, source, sources, taken, texts_given
from permlm.api.document import Document
from permlm.api.files import Row
from permlm.api.results import Results
from permlm.data.pairs import read_pairs
from permlm.data.reader import bursts, layouts, live
from permlm.data.textfile import TextFile
from permlm.data.texts import InputText, input_texts, texts_to_score
from permlm.documents.files import DocumentFile, document_format, format_unless_rows
from permlm.documents.proofreader import Findings, Proofreader
from permlm.documents.wordlist import terms_for
from permlm.engine.engine import Engine
from permlm.engine.model import Model
from permlm.engine.provenance import Embedding
from permlm.engine.requests import ScoringRequest, StatesRequest, whole_distribution
from permlm.engine.weights import fill_weights
from permlm.errors import SettingsError, UnsupportedError
from permlm.formats.export import Format, export_model
from permlm.formats.folder import describe, described, write_model
from permlm.inference.arrays import write_embeddings
from permlm.inference.correction.corrector import Corrector
from permlm.inference.correction.findings import Correction
from permlm.inference.embed import Embedder, Pooling, TokenVectors
from permlm.inference.filling.filler import fill_rows, fill_texts
from permlm.inference.filling.options import FillOptions
from permlm.inference.filling.ranking import Filling, Ranking
from permlm.inference.filling.search import OrderName
from permlm.inference.generate import Generator
from permlm.inference.pairs import PairAccuracy, pair_accuracies
from permlm.inference.sampling import Sampling
from permlm.inference.score import Method, Score, Scorer
from permlm.inference.score_rows import Totals, score_rows
from permlm.lazy import load_weights, loaded
from permlm.messages import arg, note, say, summed_reports
from permlm.model.config import NetworkConfig
from permlm.model.network import Network
from permlm.pretraining.evaluate import evaluate_text
from permlm.settings import (
    ColumnOptions,
    DocumentLayout,
    DocumentOptions,
    EvaluateOptions,
    ReadOptions,
    check_choice,
    require_known,
)
from permlm.storage import new_output
from permlm.tasks.common.registry import distinct_texts, evaluate_task, predict_file, task_of
from permlm.tasks.common.task import Prediction
from permlm.text.tokenizer import Tokenizer, checked_ids, whole_numbers
from permlm.text.unknown import report_unknown


class LanguageModel:
    """What `load`, `pretrain` and `finetune` return. Given one string where it takes many, it gives one result."""

    def __init__(self, model: Model) -> None:
        self._model, self._engine = model, Engine(model)

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle or a copy holds the weights, the settings and the tokenizer, and is placed as this one is."""
        model, precision = self._model, str(self._model.dtype).removeprefix("torch.")
        return _unpickled, (
            describe(model),
            model.tokenizer,
            {name: loaded(weight) for name, weight in model.weights().items()},
            self._model.network.device,
            precision,
            model.task,
            model.embedding,
        )

    def __repr__(self) -> str:
        config, head = self.config, self._model.head
        purpose = head.config.task if head else self._model.objective.name if config.lm_head else "encoder"
        return (
            f"<permlm {purpose} model: {config.n_layers} layers of width {config.width}, {config.vocab_size:,} tokens>"
        )

    @property
    def tokenizer(self) -> Tokenizer:
        """Text to ids and back."""
        return self._model.tokenizer

    @property
    def config(self) -> NetworkConfig:
        """The network's sizes and other settings."""
        return self._model.network.config

    @property
    def network(self) -> Network:
        """The torch.nn.Module, for your own training loop. It takes a `Batch`.

        Its weights are float32. In any other precision, asking for it reads them from the model's files again.
        """
        load_weights(self._model.network)
        return self._model.network

    @property
    def info(self) -> dict[str, Any]:
        """What it can do: its `jobs`, whether it `reads_both_ways`, and a fine-tuned model's `task` and its columns."""
        head, predicts_tokens = self._model.head, self.config.lm_head
        return {
            "jobs": ["score", "fill", "correct", "generate"] * predicts_tokens + ["embed"] + ["predict"] * bool(head),
            "reads_both_ways": self._engine.abilities.fills_gaps,
            "task": head and head.config.task,
            "text_columns": head and head.config.settings.get("text_columns"),
        }

    def encode(self, text: str) -> list[int]:
        """A text's ids between the start and end tokens that the model expects, for `log_probs` and `hidden_states`.

        Args:
            text: Any string.

        Example:
            >>> lm.encode("The cat")[1:-1] == lm.tokenizer.encode("The cat")
            True
        """
        abilities = self._engine.abilities
        end = abilities.closing if abilities.text_end is None else [abilities.text_end]
        return abilities.opening + self.tokenizer.encode(text) + end

    def log_probs(self, ids: Iterable[int], targets: Iterable[int]) -> Tensor:
        """[targets, vocabulary]: row t is log p(token at targets[t] | all non-targets, and targets[:t]).

        Args:
            ids: Token ids, to which nothing is added. `encode` gives them with a start and an end token.
            targets: Indices into `ids`, in the order of prediction.

        Example:
            >>> lm.log_probs(lm.encode("The cat drinks milk."), targets=[3, 1]).exp().sum(1).round()
            tensor([1., 1.])
        """
        self._engine.require_head()
        tokens, order = self._one_pass(ids), whole_numbers(targets, "targets")
        rows: dict[int, int] = {}
        for target in order:
            if not 0 <= target < len(tokens):
                raise SettingsError(f"target {target} is out of range: there are {len(tokens)} ids, from 0")
            SettingsError.require(target not in rows, f"target {target} is repeated")
            rows[target] = len(rows)
        log_probs_PV = np.zeros((len(order), self.config.vocab_size), dtype=np.float32)
        requests = [(None, ScoringRequest(np.array(tokens), np.array(order)))] if order else []
        for _, some, values in self._engine.score(requests, whole_distribution):
            log_probs_PV[[rows[target] for target in some]] = values
        return torch.from_numpy(log_probs_PV).to(self._model.network.device)

    def hidden_states(self, ids: Iterable[int], segments: Iterable[int] | None = None) -> Tensor:
        """[ids, width]: the content stream. Every token sees every other; in a decoder, those on its left.

        Args:
            ids: Token ids, to which nothing is added.
            segments: The number of each token's segment.

        Example:
            >>> lm.hidden_states([11, 12, 13]).shape
            torch.Size([3, 128])
        """
        tokens, config = self._one_pass(ids), self.config
        labels = None if segments is None else whole_numbers(segments, "segments")
        if labels is not None:
            SettingsError.require(
                len(labels) == len(tokens), f"there are {len(tokens)} ids, but {len(labels)} segments"
            )
            known = self._model.network.embeddings.segments is None or all(0 <= n < config.n_segments for n in labels)
            SettingsError.require(known, f"this model's segments run from 0 to {config.n_segments - 1}")
        if not tokens:
            return torch.zeros(0, config.width, device=self._model.network.device)
        [(_, states_TD)] = self._engine.states([StatesRequest(tokens, labels)])
        return torch.tensor(states_TD, device=self._model.network.device)

    def _one_pass(self, ids: Iterable[int]) -> list[int]:
        tokens, limit = checked_ids(ids, self.config.vocab_size), self._engine.abilities.longest_pass
        UnsupportedError.require(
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
        per_word: bool = False,
        word_boundaries: bool = False,
        end: bool | None = None,
        top: int = 0,
    ) -> Score | Results[Score]:
        """The log-likelihood of each text, in nats.

        Args:
            texts: One text or many, of any length; or rows in memory.
            method: The order: "forward", "backward" or "random". "pseudo" scores each token given all the others.
            context: Text that comes before and is not scored: one for all texts, or one for each.
            orders: How many random orders to average over.
            seed: Of the random orders.
            per_token: Also give each token's log-probability, entropy, rank and characters, in `tokens`.
            per_word: Also give each word's, with its surprisal in bits, in `words`.
            word_boundaries: As `per_word`, but the probability that a word has ended counts for it, not for the next.
                The text's own score then includes that its last word is whole.
            end: Also score that the text ends, if the model has learned where texts end. By default that is scored
                unless there is a context. False suits a phrase.
            top: With `per_token`, also give this many of the likeliest tokens in each token's place, in its `best`.

        Example:
            >>> right, wrong = lm.score(["The cat drinks milk.", "The milk cat drinks."])
            >>> right.log_prob > wrong.log_prob
            True
        """
        many = listed(texts)
        rows = list(texts_to_score(many, ReadOptions())) if are_rows(many) else [InputText(text, {}) for text in many]
        contexts = [context or None] * len(rows) if isinstance(context, str) else list(context)
        SettingsError.require(len(contexts) == len(rows), f"there are {len(rows)} texts, but {len(contexts)} contexts")
        scorer = Scorer(self._engine, method, orders, seed, per_token, per_word, word_boundaries, end, top)
        scores = Results(score for _, score in score_rows(scorer, map(InputText.after, rows, contexts)))
        return scores[0] if isinstance(texts, str) else scores

    def score_file(
        self,
        path: PathLike | RowsInMemory,
        method: Method = "forward",
        *,
        context: str = "",
        encoding: str | None = None,
        text: str | None = None,
        context_column: str | None = None,
        join_by: str | Iterable[str] = (),
        **options: Any,
    ) -> Iterator[Row[Score]]:
        """`score` for each line or row of a file of any size. A message gives the totals at the end.

        Args:
            path: A file in any layout, "-" for standard input, or rows in memory.
            method: As for `score`.
            context: Text that comes before the rows that have no context of their own.
            encoding: By default UTF-8, or the best guess.
            text: The column of a table that holds the text. By default the likeliest.
            context_column: The column that holds each row's own context, or "none". By default "context".
            join_by: The columns that identify a text whose parts are rows; or "all", or "none". By default, words
                and regions are joined by their item, trial or sentence, and their condition.
            **options: The other options of `score`; and `layout`, `header` and `quotes`, as the flags.

        Example:
            >>> [(row.text, row.result.n_unknown) for row in lm.score_file("sentences.txt")]
            [('The cat drinks milk.', 0), ('The owl hunts mice.', 0)]
        """
        how = taken(options, "orders", "seed", "end", "per_token", "per_word", "word_boundaries", "top")
        scorer, totals = Scorer(self._engine, method, **how), Totals()
        reading = ReadOptions.of(options | {"encoding": encoding})
        given, keys = live(source(path), reading), list(map(str, listed(join_by)))
        rows = (row.after(context or None) for row in texts_to_score(given, reading, text, context_column, keys))
        for row, score in chain.from_iterable(score_rows(scorer, burst) for burst in bursts(given, rows)):
            if not totals.n_texts and context in row.fields:
                hint = f"for the column of that name, give {arg('context_column')}"
                note(f"{arg('context', context)} is read as text; {hint}")
            totals.add(score)
            yield Row(row.text, row.fields, score, row.column)
        say(totals.describe(method))

    def pairs(
        self,
        data: PathLike | Iterable[PathLike] | RowsInMemory,
        text: Sequence[str] = (),
        group: str | None = None,
        method: Method = "forward",
        *,
        out: PathLike | None = None,
        context_column: str | None = None,
        **options: Any,
    ) -> Results[PairAccuracy]:
        """How often the better text of a minimal pair scores higher: for each group, and last for all pairs.

        Args:
            data: A table, a folder of them, several paths, or rows in memory. BLiMP needs no other argument.
            text: The column of the better text, and then that of the worse.
            group: The column that names each pair's group.
            method: As for `score`.
            out: A new .csv or .tsv file, for each pair's columns and scores.
            context_column: As for `score_file`.
            **options: `orders`, `seed`, `end`, `encoding`, `layout`, `header` and `quotes`, as the flags.

        Example:
            >>> lm.pairs([{"good": "The cat drinks milk.", "bad": "The milk cat drinks."}])[-1].accuracy
            1.0
        """
        scorer = Scorer(self._engine, method, **taken(options, "orders", "seed", "end"))
        columns, sheet = list(map(str, listed(text))), None if out is None else Path(out)
        reading = ReadOptions.of(options)
        pairs = (pair for own in sources(data) for pair in read_pairs(own, reading, columns, group, context_column))
        return Results(pair_accuracies(scorer, pairs, sheet))

    def fill(
        self,
        text: str | Iterable[str],
        top: int = 5,
        *,
        beam: int | None = None,
        rank: Ranking | None = None,
        order: OrderName = "left",
        candidates: Iterable[str | Sequence[str]] | None = None,
        samples: int | None = None,
        seed: int | None = None,
        temperature: float | None = None,
        require: str | Iterable[str] = (),
        ban: str | Iterable[str] = (),
        gap_mark: str | None = None,
    ) -> Results[Filling] | Results[Results[Filling]]:
        """The best fillings of a text's gaps, searched together, best first.

        Args:
            text: With gaps: <mask> or [MASK] for one token, <mask:3> for three, <mask:1-4> for a range,
                <mask:?> for a few words, <mask:sentence> for a sentence. Letters that touch a gap belong to its word.
            top: How many fillings to give.
            beam: How many to keep while searching. By default 16, or twice `top`.
            rank: By the "total" log-probability, which favours short fillings; the "mean" for a token; the whole
                "text"; or the "posterior", which adds how likely each length is. The default depends on the gaps.
            order: Decode from the "left", from the "right", in a "random" order, or the most "confident" token first.
            candidates: Rank all of these, where there would be a search. For several gaps, each is a tuple.
            samples: Draw this many fillings at random, in place of the best.
            seed: Makes `samples`, and a random order, repeatable.
            temperature: Of `samples`. Below 1 sharpens the distribution.
            require: Text that must stand in a gap, or several.
            ban: Text that must stand in none, in any letter case, or several.
            gap_mark: A character, such as □, that stands for one lost character wherever the text has it.

        Example:
            >>> lm.fill("The cat drinks <mask>.")[0].fills
            ['milk']
        """
        how = dict[str, Any](beam=beam, rank=rank, order=order, candidates=candidates, samples=samples, seed=seed)
        how |= {"temperature": temperature, "require": require, "ban": ban, "gap_mark": gap_mark}
        texts = listed(text)
        rows = (InputText(own, {}, place=f"text {n}" * (len(texts) > 1)) for n, own in enumerate(texts, 1))
        with summed_reports():
            found = list(fill_texts(self._fill_options(top, how), rows))
        return Results(found[0]) if isinstance(text, str) else Results(map(Results, found))

    def fill_file(
        self, path: PathLike | RowsInMemory, top: int = 5, *, text: str | None = None, **options: Any
    ) -> Iterator[Row[list[Filling]]]:
        """`fill` for each line or row of a file of any size. A row with no gap comes back as its only filling.

        Args:
            path: A file in any layout, "-" for standard input, or rows in memory.
            top: How many fillings to give for each.
            text: The column of a table that holds the text. By default the likeliest.
            **options: The other options of `fill`; and `encoding`, `layout`, `header` and `quotes`, as the flags.

        Example:
            >>> rows = lm.fill_file([{"id": 7, "text": "The cat dr<mask> milk."}])
            >>> [(row.fields["id"], row.result[0].text) for row in rows]
            [(7, 'The cat drinks milk.')]
        """
        how = self._fill_options(top, options)
        rows = input_texts(source(path), ReadOptions.of(options), text)
        return (Row(row.text, row.fields, Results(found), row.column) for row, found in fill_rows(how, rows))

    def _fill_options(self, top: int, options: dict[str, Any]) -> FillOptions:
        how = taken(options, "beam", "rank", "order", "samples", "seed", "temperature", "gap_mark")
        how |= {name: listed(texts) for name, texts in taken(options, "require", "ban").items()}
        if (candidates := options.pop("candidates", None)) is not None:
            how["candidates"] = [listed(candidate) for candidate in listed(candidates)]
        return FillOptions(self._engine, top, **how)

    def correct(
        self,
        texts: str | Iterable[str],
        *,
        caution: float = 0.0,
        protect: str | Iterable[str] = (),
        layout: DocumentLayout | None = None,
    ) -> Correction | Results[Correction]:
        """Proofread English or Chinese. Gives the `corrected` text, the `edits` made in it, and other `suggestions`.

        Args:
            texts: One text or many, of any length. Only their prose is checked, and never code, addresses or markup.
            caution: Each edit must gain this many nats more than usual. Below 0, more is changed.
            protect: Names and terms to leave alone.
            layout: "text", "lines", "markdown", "latex", "html" or "subtitles". By default what each text shows.

        Example:
            >>> lm.correct("The cat drinks mikl.", caution=-5).corrected
            'The cat drinks milk.'
        """
        corrections = Results(self._proofreader(caution, protect, layout).texts(texts_given(texts), layout))
        return corrections[0] if isinstance(texts, str) else corrections

    def correct_stream(
        self,
        text: str,
        *,
        caution: float = 0.0,
        protect: str | Iterable[str] = (),
        layout: DocumentLayout | None = None,
    ) -> Iterator[Findings]:
        """`correct` for one text, a paragraph at a time. Each has its `start`, `end`, `edits` and `suggestions`.

        Args:
            text: A whole document. All offsets count its characters, markup included.
            caution: As for `correct`.
            protect: As for `correct`.
            layout: As for `correct`.

        Example:
            >>> found = lm.correct_stream("<h1>The cat</h1><p>The cat drinks mikl.", caution=-5, layout="html")
            >>> [[(edit.start, edit.new) for edit in paragraph.edits] for paragraph in found]
            [[], [(34, 'milk')]]
        """
        return self._proofreader(caution, protect, layout).stream(text, layout)

    def correct_file(
        self,
        path: PathLike | RowsInMemory,
        *,
        caution: float = 0.0,
        protect: str | Iterable[str] = (),
        text: str | None = None,
        **options: Any,
    ) -> Iterator[Row[Correction]]:
        """`correct` for each line of a document, or each row of a table. For a document, the iterator is a `Document`.

        Args:
            path: A file in any layout, "-" for standard input, or rows in memory.
            caution: As for `correct`.
            protect: As for `correct`. The terms in the nearest .permlm-words.txt are added.
            text: The column of a table that holds the text. By default the likeliest.
            **options: `encoding`, `layout`, `header` and `quotes`, as the flags.

        Example:
            >>> [row.result.edits for row in lm.correct_file("sentences.txt")]
            [[], []]
        """
        given, reading = source(path), DocumentOptions.of(options)
        place = Path(os.path.expanduser(given) if isinstance(given, str) else "-")
        proofreader = self._proofreader(caution, [*listed(protect), *terms_for(place)])
        if isinstance(given, str):
            given = TextFile(place, reading.encoding)
            if format := format_unless_rows(given, reading, text):
                return Document(document := DocumentFile(given, format), proofreader.file(document))
        SettingsError.require(reading.layout in (None, *layouts()), f"{arg('layout', reading.layout)} needs a file")
        given = live(given, reading)
        return (
            Row(row.text, row.fields, found, row.column)
            for rows, again in map(tee, bursts(given, input_texts(given, reading, text)))
            for found, row in zip(proofreader.texts(row.text for row in rows), again, strict=True)
        )

    def correct_document(
        self, path: PathLike, *, caution: float = 0.0, protect: str | Iterable[str] = (), **options: Any
    ) -> Document:
        """Proofread the prose of plain text, Markdown, LaTeX, HTML or subtitles. The file changes only with `write`.

        Args:
            path: A file, or "-" for standard input.
            caution: As for `correct`.
            protect: As for `correct_file`.
            **options: `encoding` and `layout`, as the flags.

        Example:
            >>> [edit.new for edit in lm.correct_document("notes.md", caution=-5).edits]
            ['milk']
        """
        reading = DocumentOptions.of(options)
        file = TextFile(Path(os.path.expanduser(path)), reading.encoding)
        proofreader = self._proofreader(caution, [*listed(protect), *terms_for(file.path)])
        document = DocumentFile(file, document_format(file, reading))
        return Document(document, list(proofreader.file(document)))

    def _proofreader(self, caution: float, protect: str | Iterable[str], layout: str | None = None) -> Proofreader:
        check_choice("layout", "text" if layout is None else layout, DocumentLayout)
        corrector = Corrector(self._engine, caution, terms := listed(protect))  # which refuses bad arguments at once
        return Proofreader(
            lambda document: Corrector(self._engine, caution, terms, document) if document else corrector
        )

    def generate(
        self, prompt: str | Iterable[str], max_tokens: int | None = None, *, full: bool = False, **options: Any
    ) -> Any:
        """The text that follows the prompt. It is greedy unless `temperature`, `top_k`, `top_p` or `seed` is given.

        Args:
            prompt: One text or many.
            max_tokens: The most tokens to write; with `suffix`, exactly this many. By default 32, or 512 with `chat`.
            full: In place of each string, give its `prompt`, `continuation`, `n_tokens`, and whole `text`.
            **options:
                temperature: Below 1 sharpens the distribution, and 0 is greedy.
                top_k: Sample among the k likeliest tokens.
                top_p: Sample among the likeliest tokens whose probabilities add up to p.
                seed: Makes sampling repeatable.
                repetition_penalty: Multiplies the log-probability of tokens that the text has already.
                min_tokens: The text cannot end before this many.
                chat: Put the prompt, as a user's message, into the model's chat template, and give the answer.
                system: With `chat`, a system message.
                suffix: Text to write towards.
                reencode_every: Read all text so far in both directions again, after every so many tokens.

        Example:
            >>> lm.generate("The cat", max_tokens=2)
            ' drinks milk'
        """
        written = [x if full else x.continuation for x in self._generator(max_tokens, options)(listed(prompt))]
        return written[0] if isinstance(prompt, str) else written

    def stream(
        self, prompt: str, max_tokens: int | None = None, *, full: bool = False, **options: Any
    ) -> Iterator[str]:
        """`generate` for one prompt, in pieces as they are written.

        Args:
            prompt: One text.
            max_tokens: As for `generate`.
            full: Begin with the prompt, and end with the suffix.
            **options: As for `generate`.

        Example:
            >>> list(lm.stream("The cat", max_tokens=2, full=True))
            ['The cat drinks', ' milk']
        """
        writer = self._generator(max_tokens, options)
        pieces = writer.stream(prompt)
        return (
            filter(None, chain([writer.opening(prompt) + next(pieces, "")], pieces, [writer.ending]))
            if full
            else pieces
        )

    def _generator(self, max_tokens: int | None, options: dict[str, Any]) -> Generator:
        sampling = ("temperature", "top_k", "top_p", "seed", "repetition_penalty")
        require_known(options, [*sampling, "min_tokens", "suffix", "reencode_every", "chat", "system"])
        chance = Sampling(**taken(options, *sampling))
        default = 512 if options.get("chat") else 32
        return Generator(self._engine, chance, default if max_tokens is None else max_tokens, **options)

    def embed(
        self, texts: str | Iterable[str], pooling: Pooling | None = None, *, prompt_name: str | None = None
    ) -> np.ndarray:
        """[texts, width]: one vector for each text.

        Args:
            texts: One text or many, of any length.
            pooling: The "mean" of the tokens' states, or the state of the "cls" token. By default the mean; but a
                sentence-transformers model pools, normalises and cuts texts as its folder says.
            prompt_name: Which of such a model's prompts goes before each text, such as "query".

        Example:
            >>> lm.embed(["The cat", "The dog"]).shape
            (2, 128)
        """
        vectors = (embedder := Embedder(self._engine, pooling, prompt_name)).texts(texts_given(texts))
        embedder.report()
        return vectors[0] if isinstance(texts, str) else vectors

    def embed_tokens(self, texts: str | Iterable[str]) -> TokenVectors:
        """One vector for each token, with its text's index and its characters.

        Args:
            texts: One text or many, of any length.

        Example:
            >>> lm.embed_tokens("The cat").offsets[:, [0, 2]].tolist()
            [[0, 3], [0, 7]]
        """
        vectors = (embedder := Embedder(self._engine)).tokens(texts_given(texts))
        embedder.report()
        return vectors

    def embed_file(
        self,
        path: PathLike | RowsInMemory,
        out: PathLike,
        pooling: Pooling | None = None,
        *,
        prompt_name: str | None = None,
        per_token: bool = False,
        encoding: str | None = None,
        text: str | None = None,
        **options: Any,
    ) -> int:
        """Write a vector for each line or row of a file of any size. Gives the number of vectors.

        Args:
            path: A file in any layout, "-" for standard input, or rows in memory.
            out: A new .npy file.
            pooling: As for `embed`.
            prompt_name: As for `embed`.
            per_token: One vector a token. A file ending in .offsets.npy then has each one's row, start and end.
            encoding: By default UTF-8, or the best guess.
            text: The column of a table that holds the text. By default the likeliest.
            **options: `layout`, `header` and `quotes`, as the flags.

        Example:
            >>> lm.embed_file("sentences.txt", "vectors.npy")
            2
        """
        rows = input_texts(source(path), ReadOptions.of(options | {"encoding": encoding}), text)
        embedder = Embedder(self._engine, pooling, prompt_name)
        n_vectors = write_embeddings(embedder, (row.text for row in rows), Path(out), per_token)
        embedder.report()
        return n_vectors

    def predict(self, texts: Any) -> Prediction | Results[Prediction]:
        """A fine-tuned model's prediction for each input, as a dict whose keys depend on the task.

        Args:
            texts: One input or a list of them. An input is a string, a pair of strings in a list, or a dict of fields.

        Example:
            >>> classifier.predict("The cat drinks milk.")["label"] in ("0", "1")
            True
        """
        task, single = task_of(self._model), isinstance(texts, str | Mapping)
        examples = [task.example(value) for value in ([texts] if single else listed(texts))]
        predictions = task.predict(examples)
        report_unknown(self.tokenizer, distinct_texts(examples))
        task.announce_cuts()
        return predictions[0] if single else Results(predictions)

    def predict_file(self, path: PathLike | RowsInMemory, **options: Any) -> Iterator[Row[Prediction]]:
        """`predict` for each line of a text, or each row of a table.

        Args:
            path: A file in any layout that the task is trained on, "-" for standard input, or rows in memory.
            **options: `text` and `label` name columns. `encoding`, `layout`, `header` and `quotes` are the flags.

        Example:
            >>> [row.text for row in classifier.predict_file("sentences.txt")]
            ['The cat drinks milk.', 'The owl hunts mice.']
        """
        rows = predict_file(self._model, source(path), ColumnOptions.of(options))
        return (Row(example.summary, example.fields, prediction) for example, prediction in rows)

    def evaluate(self, data: PathLike | Iterable[PathLike] | RowsInMemory, **options: Any) -> dict[str, Any]:
        """Loss and perplexity on a corpus; for a fine-tuned model, its task's metrics on labelled data.

        Args:
            data: One path or many; or `Texts`, or rows in memory.
            **options: The flags of `permlm evaluate --help` that say how to read them, with _ for -. `by_class`
                adds "classes" and "confusion" to the result, and `errors` names a new file for the mistakes.

        Example:
            >>> list(lm.evaluate("sentences.txt"))
            ['loss', 'perplexity', 'n_targets', 'n_tokens']
        """
        if self._model.head is None:
            return evaluate_text(self._model, sources(data), EvaluateOptions.of(options))
        return evaluate_task(self._model, sources(data), EvaluateOptions.of(options))

    def save(self, path: PathLike) -> None:
        """Write a folder that `load` opens.

        Args:
            path: A new or empty folder.

        Example:
            >>> lm.save("copy")
        """
        with new_output(Path(path)) as draft:
            write_model(self._model, draft)

    def export(self, path: PathLike, format: Format) -> None:
        """Write the model, with its tokenizer, for other software.

        Args:
            path: A new or empty folder; for ONNX, also a new .onnx file.
            format: "transformers", "onnx", or "peft" for the adapters of a model that was trained with `lora`.

        Example:
            >>> lm.export("exported", "transformers")
        """
        export_model(self._model, format, Path(path))


def _unpickled(
    description: dict[str, Any],
    tokenizer: Tokenizer,
    weights: dict[str, Tensor],
    device: torch.device,
    precision: str,
    task: Any = None,
    embedding: Embedding | None = None,
) -> LanguageModel:
    model = fill_weights(described(description, tokenizer), weights, "the pickle")
    model.task, model.embedding = task, embedding or model.embedding
    return LanguageModel(model.place(device, precision))
