"""The commands that use a model."""

from collections.abc import Callable
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter

import permlm
from permlm.cli.common import (
    Encoding,
    Flags,
    Input,
    Json,
    Model,
    Text,
    TextColumn,
    beside,
    given,
    open_model,
    print_columns,
    print_json,
    texts_of,
)
from permlm.messages import printable, say, summed_reports
from permlm.settings import ColumnOptions, EvaluateOptions, LoadOptions, ReadOptions

_PROMPTS_AT_ONCE = 16


def evaluate(
    model: Model,
    data: Annotated[list[str], Parameter(help="A corpus; for a fine-tuned model, labelled data.")],
    /,
    *,
    json: Json = False,
    reading: Flags[EvaluateOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Measure a model: loss and perplexity on text, or its task's metrics on labelled data.

    Example: permlm evaluate run valid.txt
    """
    results = open_model(model, options).evaluate(data, **given(reading))
    if json:
        print_json(results)
        return
    classes, confusion = results.pop("classes", {}), results.pop("confusion", {})
    for name, value in results.items():
        print_columns(name, _number(value))
    if confusion:
        print("\nclass\tprecision\trecall\tf1\tn_true")
        for label, own in classes.items():
            print_columns(label, *map(_number, own.values()))
        print()
        print_columns("true \\ predicted", *confusion)
        for label, counts in confusion.items():
            print_columns(label, *(counts.get(other, 0) for other in confusion))


def _number(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.4f}"


def predict(
    model: Model,
    input: Input,
    /,
    *,
    out: Path | None = None,
    json: Json = False,
    reading: Flags[ColumnOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Predict with a fine-tuned model, for each line of a text or each row of a table.

    Example: permlm predict classifier reviews.csv --out predictions.csv

    Args:
        out: A new CSV file, for the predictions beside the input's columns.
    """
    rows = open_model(model, options).predict_file(input, **given(reading))
    if out:
        say(f"Wrote {permlm.write_predictions(rows, out):,} row(s) to {out}")
        return
    for row in rows:
        if json:
            print_json(beside(row, row.result))
            continue
        answer = next(iter(row.result.values()))
        if isinstance(answer, list):
            answer = "; ".join(x if isinstance(x, str) else "{label} {start}-{end} {text}".format(**x) for x in answer)
        print_columns(f"{answer:.6g}" if isinstance(answer, float) else answer, row.text)


@summed_reports()
def generate(
    model: Model,
    text: Text,
    /,
    *,
    chat: Annotated[bool, Parameter(negative=())] = False,
    system: str | None = None,
    max_tokens: int | None = None,
    min_tokens: int = 1,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    repetition_penalty: float | None = None,
    suffix: str | None = None,
    reencode_every: int | None = None,
    json: Json = False,
    encoding: Encoding = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Write on from a prompt. Greedy, unless --temperature, --top-k, --top-p or --seed asks for sampling.

    Example: permlm generate run "The city is" --temperature 0.8 --seed 1

    Args:
        chat: Ask an instruction-tuned model: the text goes into its chat template, and the answer comes back.
        system: With --chat, a system message.
        max_tokens: The most tokens to write; with --suffix, exactly this many. Default: 32, or 512 with --chat.
        min_tokens: The text cannot end before this many.
        temperature: Below 1 sharpens the distribution, and 0 is greedy.
        top_k: Sample among the k likeliest tokens.
        top_p: Sample among the likeliest tokens whose probabilities add up to p.
        seed: Makes sampling repeatable.
        repetition_penalty: Multiplies the log-probability of tokens that the text has already.
        suffix: Text to write towards.
        reencode_every: Read all text so far in both directions again, after every so many tokens.
    """
    lm, how = open_model(model, options), dict[str, Any](temperature=temperature, top_k=top_k, top_p=top_p, seed=seed)
    how |= {"repetition_penalty": repetition_penalty, "min_tokens": min_tokens, "suffix": suffix}
    how |= {"reencode_every": reencode_every, "chat": chat, "system": system, "full": True}
    if text != "-" and not json:
        for piece in lm.stream(text, max_tokens, **how):
            print(printable(piece), end="", flush=True)
        print()
        return
    prompts = iter(texts_of(text, encoding))
    while generations := lm.generate(list(islice(prompts, _PROMPTS_AT_ONCE)), max_tokens, **how):
        for generation in generations:
            if json:
                print_json(asdict(generation))
            else:
                print_columns(generation.text)


def embed(
    model: Model,
    input: Input,
    /,
    *,
    out: Path,
    pooling: Literal["mean", "cls"] | None = None,
    prompt_name: str | None = None,
    per_token: Annotated[bool, Parameter(negative=())] = False,
    text: TextColumn = None,
    reading: Flags[ReadOptions] = None,
    options: Flags[LoadOptions] = None,
) -> None:
    """Write one vector for each line or row, or for each token.

    Example: permlm embed run sentences.txt --out vectors.npy

    Args:
        out: A new .npy file.
        pooling: The mean of the tokens' states, or the state of <cls>. Default: the mean; but a
            sentence-transformers model pools, normalises and cuts texts as its folder says.
        prompt_name: Which of such a model's prompts goes before each text, such as query.
        per_token: One vector a token. FILE.offsets.npy then has each one's row (from 0), start and end.
    """
    lm = open_model(model, options)
    n_vectors = lm.embed_file(
        input, out, pooling, prompt_name=prompt_name, per_token=per_token, text=text, **given(reading)
    )
    say(f"Wrote {n_vectors:,} vector(s) to {out}")


def export(
    model: Model, /, *, format: Literal["transformers", "onnx", "peft"], out: Path, options: Flags[LoadOptions] = None
) -> None:
    """Write a model for transformers or for ONNX Runtime, with its tokenizer.

    Example: permlm export run --format onnx --out deploy

    Args:
        format: onnx gives the encoder, with its task head if it has one. With --precision int8 its weights have 8 bits.
            peft gives the adapters of a run with --lora, without their base.
        out: A new or empty folder; for onnx, also a FILE.onnx.
    """
    open_model(model, options).export(out, format)
    say(f"Wrote {out}")


COMMANDS: list[Callable[..., None]] = [evaluate, predict, generate, embed, export]
