"""Each task from its file to its predictions, and on to other software."""

import csv
import json
import random

import numpy as np
import pytest
import regex
import torch
from checkpoints import language_model
from helpers import REFERENCE, close, json_rows, letters, public_data, random_model

import permlm
from permlm import PermlmError
from permlm.model.heads import make_head
from permlm.settings import DataOptions, FinetuneOptions
from permlm.tasks.common import sequence
from permlm.tasks.common.registry import TASKS, read_examples
from permlm.tasks.qa import _Best
from permlm.text.vocabulary import learn_tokenizer

CITIES, NAMES = ["北京", "上海", "广州市", "西安"], ["小王", "老李", "张三丰", "Ann Lee"]


def records(task):
    rng = random.Random(0)
    for index in range(32):
        city, name, filler = CITIES[index % 4], NAMES[index // 4 % 4], ["昨天去了", "很喜欢"][index // 16]
        text = f"{name}{filler}{city}。"
        if task == "classify":
            yield {"text": text, "label": rng.choice(["=yes", "no", "也许"])}
        elif task == "multilabel":
            yield {"text": text, "labels": [label for label in "北去王" if label in text]}
        elif task == "regress":
            yield {"text": text, "label": 1000 + 100 * (index % 4) + 30 * (index // 16)}
        elif task == "tag":
            yield {"text": text, "spans": [[0, len(name), "PER"], [text.index(city), len(text) - 1, "LOC"]]}
        elif task == "qa":
            question, answer = [("哪里", city), ("谁", name), ("为什么", None)][index % 3]
            answers = [{"text": answer, "answer_start": text.index(answer)}] if answer else []
            yield {"context": text, "question": question, "answers": answers}
        else:
            yield {"article": text, "question": "去 _", "options": CITIES[: 2 + index % 3], "answer": "AB"[index % 2]}


def data_file(folder, task):
    path = folder / f"{task}.jsonl"
    path.write_text("".join(json.dumps(record) + "\n" for record in records(task)))
    return path


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    """A model for each task, trained on first use."""
    folder = tmp_path_factory.mktemp("tasks")

    def model(task):
        data = data_file(folder, task)
        if not (folder / task).exists():
            options = {
                "steps": 300 if task == "multilabel" else 120,
                "batch_size": 16,
                "dropout": 0,
                "lr": 1e-3,
                "valid": data,
            }
            permlm.finetune(None, data, task, folder / task, size="tiny", **options)
        return folder / task, data

    return model


@pytest.mark.parametrize("task", TASKS)
def test_each_task_fits_32_examples_and_predicts_from_the_saved_run(fitted, cli, task):
    run, data = fitted(task)
    [results] = json_rows(cli("evaluate", run, data, "--json")[1])
    assert results["n_examples"] == 32 and results[TASKS[task].metric] >= (0.99 if task == "regress" else 1)
    assert len(cli("predict", run, data)[1].splitlines()) == 32
    for record, row in zip(records(task), json_rows(cli("predict", run, data, "--json")[1]), strict=True):
        if task == "classify":
            assert row["label"] == row["input_label"] == record["label"]
        elif task == "multilabel":
            assert row["labels"] == row["input_labels"] == record["labels"]
        elif task == "regress":
            assert abs(row["value"] - record["label"]) < 40
        elif task == "tag":
            assert [[span["start"], span["end"], span["label"]] for span in row["spans"]] == record["spans"]
        elif task == "qa":
            assert row["answer"] == "".join(answer["text"] for answer in record["answers"])
        else:
            assert row["option"] == record["options"]["AB".index(record["answer"])]


def test_csv_output_keeps_the_input_and_no_cell_is_a_formula(tmp_path, fitted, cli):
    (path := tmp_path / "in.csv").write_text('id,text\n-7,"=1+1, 北京"\n', encoding="utf-8")
    assert cli("predict", fitted("classify")[0], path, "--out", tmp_path / "out.csv")[0] == 0
    [row] = csv.DictReader((tmp_path / "out.csv").read_text(encoding="utf-8-sig").splitlines())
    assert (row["id"], row["text"]) == ("-7", "'=1+1, 北京") and row["predicted_label"] in ("'=yes", "no", "也许")
    assert cli("predict", fitted("classify")[0], path, "--out", path)[0] == 2


@pytest.mark.parametrize("format", ["transformers", "onnx"])
def test_an_export_goes_from_raw_chinese_to_the_same_spans_without_permlm(tmp_path, fitted, format):
    import onnxruntime
    import tokenizers
    import transformers
    from seqeval.metrics.sequence_labeling import get_entities

    lm, out = permlm.load(fitted("tag")[0]), tmp_path / "out"
    lm.export(out, format)
    head = json.loads((out / ("task.json" if format == "onnx" else "config.json")).read_text(encoding="utf-8"))
    head = head if format == "onnx" else head["permlm"]["head"]
    for text in ["Ann Lee很喜欢广州市。", "老李和 Ann，昨天去了上海、西安！"]:
        units = list(regex.finditer(head["settings"]["unit_pattern"], text))
        encoded = tokenizers.Tokenizer.from_file(str(out / "tokenizer.json")).encode(
            [x[0] for x in units], is_pretokenized=True
        )
        inputs = {
            "input_ids": [encoded.ids],
            "attention_mask": [encoded.attention_mask],
            "token_type_ids": [encoded.type_ids],
        }
        if format == "onnx":
            [logits] = onnxruntime.InferenceSession(out / "model.onnx").run(["logits"], inputs)
        else:
            model = transformers.AutoModelForTokenClassification.from_pretrained(out)
            logits = model(**{name: torch.tensor(value) for name, value in inputs.items()}).logits.detach().numpy()
        tags = [head["labels"][logits[0, encoded.word_ids.index(unit)].argmax()] for unit in range(len(units))]
        theirs = [(units[first].start(), units[last].end(), label) for label, first, last in get_entities(tags)]
        assert theirs and theirs == [(x["start"], x["end"], x["label"]) for x in lm.predict(text)["spans"]]


def test_xlnets_span_head_and_a_regression_export_with_their_numbers(tmp_path, fitted):
    import transformers

    lm = permlm.load(fitted("qa")[0])
    lm.export(tmp_path / "qa", "transformers")
    lm.export(tmp_path / "onnx", "onnx")
    row = {"context": "老李很喜欢广州市。", "question": "哪里"}
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path / "qa")(*row.values(), return_tensors="pt")
    output = transformers.XLNetForQuestionAnswering.from_pretrained(tmp_path / "qa")(**inputs)
    first, last = (inputs.token_to_chars(int(index[0, 0])) for index in (output.start_top_index, output.end_top_index))
    assert row["context"][first.start : last.end] == lm.predict(row)["answer"] == "广州市"
    lm = permlm.load(fitted("regress")[0])
    lm.export(tmp_path / "regress", "transformers")
    close(
        permlm.load(tmp_path / "regress").predict("小王很喜欢北京。")["value"],
        lm.predict("小王很喜欢北京。")["value"],
        1e-2,
    )


def task_with(model, name, examples, **settings):
    head = TASKS[name].new_head(examples, model, FinetuneOptions())
    head.settings.update(settings)
    model.head = make_head(model.network.config, head).eval()
    return TASKS[name].on(model)


@pytest.mark.parametrize("tokenizer", ["ours", "bert"])
@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("tag", None),
        ("qa", None),
        ("tag", "wikigold/wikigold.conll.txt"),
        ("tag", "msra-ner/dev.txt"),
        ("qa", "squad2/dev.json"),
        ("qa", "cmrc2018/cmrc2018_trial.json"),
    ],
)
def test_true_labels_come_through_encoding_and_decoding_across_windows(tmp_path, name, file, tokenizer):
    examples = read_examples(
        TASKS[name], str(public_data(file) if file else data_file(tmp_path, name)), DataOptions(), None
    )
    model = random_model()
    if tokenizer == "ours":
        model.tokenizer = learn_tokenizer((text for example in examples for text in example.texts), FinetuneOptions())
    else:
        from test_transformers import from_hub

        model.tokenizer = from_hub("google-bert/bert-base-chinese").tokenizer
    task = task_with(model, name, examples, seq_len=16 if not file else 32 if name == "tag" else 384)
    predictions = []
    for example in examples:
        items = task.encode(example)
        truth = [
            [(tag, 1.0) for tag in x.tags]
            if name == "tag"
            else _Best(*x.answer, 0, -1)
            if x.answer
            else _Best(x.first, x.first, -9, 1)
            for x in items
        ]
        predictions.append(task.decode(example, items, truth))
    assert task.metrics(examples, predictions)["f1"] >= 0.99


def test_the_no_answer_threshold_is_the_one_with_the_best_held_out_f1(tmp_path):
    examples = read_examples(TASKS["qa"], str(data_file(tmp_path, "qa")), DataOptions(), None)
    task = task_with(random_model(), "qa", examples)
    predictions = [
        {
            "no_answer_score": 4.0 if x.answers else 6.0,
            "best_span": {"text": (*x.answers, "猜")[0], "start": 0, "end": 1},
        }
        for x in examples
    ]
    assert task.tune(examples, predictions) == {"no_answer_threshold": 5.0}
    assert task.metrics(examples, predictions) == {"exact_match": 1, "f1": 1}


def test_a_long_text_is_read_whole_with_exact_gradients_in_bounded_memory(tmp_path, monkeypatch, capsys):
    examples = read_examples(TASKS["classify"], str(data_file(tmp_path, "classify")), DataOptions(), None)
    task, text = task_with(random_model(), "classify", examples, seq_len=16), letters(200)
    first, second = task.predict([task.example(text), task.example(text[:-1] + "?")])
    assert first["probability"] != second["probability"]

    batch, results = task.make_batch(task.encode(task.example(text)) + task.encode(task.example("ab"))), []
    for limit in (10**6, 40):
        monkeypatch.setattr(sequence, "_MOST_TOKENS", limit)
        monkeypatch.setattr(sequence, "BATCH_TOKENS", limit)
        results.append(torch.autograd.grad(task.loss(batch), task.model.network.embeddings.tokens.weight)[0])
    close(*results, 1e-7)

    task.announce_cuts()
    task.settings["truncate"] = True
    close(
        task.predict([task.example(text)])[0]["probability"], task.predict([task.example(text[:14])])[0]["probability"]
    )
    task.announce_cuts()
    assert "cut 186 tokens" in capsys.readouterr().err


@pytest.mark.parametrize("summary", ["first", "mean", "attention"])
def test_a_pretrained_model_and_a_sorted_file_need_no_more_flags(tmp_path, cli, summary):
    rows = [f"the text number {index},{'bad' if index < 30 else 'good'}" for index in range(60)]
    (data := tmp_path / "a.csv").write_text("\n".join(["review,sentiment", *rows]))
    flags = ["--task", "classify", "--out", tmp_path / "run", "--steps", 40, "--eval-every", 5, "--batch-size", 2]
    status, _, messages = cli("finetune", REFERENCE / "tf-checkpoint", data, *flags, "--summary", summary, "--lr", 0.02)
    assert status == 0 and "training on 54, with 6 held out" in messages
    accuracies = {
        row["step"]: row["valid_accuracy"] for row in json_rows((tmp_path / "run" / "metrics.jsonl").read_text())
    }
    kept = json.loads((tmp_path / "run" / "permlm.json").read_text())["card"]["results"]["step"]
    assert accuracies[kept] == max(accuracies.values())


def test_layer_wise_rates_are_true_rates(tmp_path):
    data, before = data_file(tmp_path, "classify"), permlm.load(REFERENCE / "tf-checkpoint").network
    options = {"steps": 1, "layer_decay": 0.5, "weight_decay": 0, "lr": 1e-3}
    after = permlm.finetune(REFERENCE / "tf-checkpoint", data, "classify", tmp_path / "run", **options).network
    moved = [
        (a.expand.weight - b.expand.weight).abs().max().item() for a, b in zip(after.layers, before.layers, strict=True)
    ]
    close(np.array(moved) / moved[-1], [0.25, 0.5, 1], 0.01)


def test_a_single_class_and_an_unseen_label_are_refused_with_their_line(tmp_path):
    (one := tmp_path / "one.csv").write_text("text,label\na b,x\nc d,x\ne f,x\n")
    with pytest.raises(PermlmError, match=r"one\.csv, line 2.*single class"):
        permlm.finetune(None, one, "classify", tmp_path / "run", size="tiny")
    with pytest.raises(PermlmError, match=r"one\.csv, line 2: the label 'x' was not seen"):
        permlm.finetune(None, data_file(tmp_path, "classify"), "classify", tmp_path / "run", size="tiny", valid=one)
    assert not (tmp_path / "run").exists()


def test_a_collapsed_classifier_gets_a_warning(tmp_path, cli):
    (data := tmp_path / "a.csv").write_text("text,label\n" + "".join(f"same text,{i % 2}\n" for i in range(20)))
    messages = cli("finetune", data, "--size", "tiny", "--task", "classify", "--out", tmp_path / "run", "--steps", 1)[2]
    assert "collapsed" in messages


@pytest.mark.parametrize("family", ["modernbert", "qwen3"])
@pytest.mark.parametrize("task", TASKS)
def test_every_task_trains_adapters_over_the_newer_families(tmp_path, cli, family, task):
    language_model(tmp_path / "base", family)
    data = data_file(tmp_path, task)
    permlm.finetune(
        tmp_path / "base", data, task, tmp_path / "run", lora=2, steps=12, batch_size=32, lr=0.01, log_every=1
    )
    losses = [row["loss"] for row in json_rows((tmp_path / "run/metrics.jsonl").read_text())]
    assert losses[-1] < losses[0] and len(cli("predict", tmp_path / "run", data)[1].splitlines()) == 32


@pytest.mark.parametrize(
    ("words", "units"),
    [
        ("An Anglo-American saw Ann 's U.S. show", "A Sino-Thai told O ' Neil , Al of N.Y ."),
        ("An Anglo - American saw e-mail - O'Neil", "A Sino - Thai told O'Neil , Al of N . Y ."),
    ],
)
def test_raw_text_is_cut_into_words_as_the_training_file_was(tmp_path, run, words, units):
    rows = [{"tokens": words.split(), "ner_tags": ["O", "B-X", *["O"] * (words.count(" ") - 1)]}] * 4
    permlm.finetune(run, rows, task="tag", out=tmp_path, steps=1, valid=rows)
    settings = json.loads((tmp_path / "permlm.json").read_text(encoding="utf-8"))["head"]["settings"]
    assert regex.findall(settings["unit_pattern"], "A Sino-Thai told O'Neil, Al of N.Y.") == units.split()


def test_a_classifier_names_its_classes_and_can_skip_blank_labels(tmp_path, run, capsys):
    rows = [{"text": f"The cat {n}", "label": ["bug", "bug|urgent", "billing", ""][n % 4]} for n in range(16)]
    with pytest.raises(permlm.DataError, match=r"row 4: the label is missing .`unlabelled=''`"):
        permlm.finetune(run, rows, "classify", tmp_path, steps=1)
    permlm.finetune(run, rows, "classify", tmp_path, steps=1, unlabelled="")
    messages = capsys.readouterr().err
    assert (
        "Skipped 4 unlabelled rows" in messages and "3 classes: 'bug' (4), 'bug|urgent' (4), 'billing' (4)" in messages
    )
    assert "'bug|urgent' is taken for one class" in messages
    assert "labels = ['billing', 'bug', 'bug|urgent']" in (tmp_path / "README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("lr", "head_lr"), [(1e-5, 1e-4), (4e-4, 1e-3), (2e-3, 2e-3)])
def test_a_new_tagging_head_learns_faster_than_the_encoder(tmp_path, run, lr, head_lr):
    rows = [{"tokens": ["The", "cat"], "ner_tags": ["O", "B-X"]}] * 4
    tuned = permlm.finetune(run, rows, "tag", tmp_path, steps=1, valid=rows, lr=lr, warmup=0)
    # Adam's first step is as long as its rate, which halfway through the run is half the peak.
    close(tuned._model.head.output.bias.abs().max() / head_lr, 0.5, 0.01)
    moved = tuned.network.layers[0].expand.bias - permlm.load(run).network.layers[0].expand.bias
    close(moved.abs().max() / lr, 0.5, 0.01)
