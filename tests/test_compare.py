"""`permlm compare`: equal budgets, common measures, and a report that stands alone."""

import json
import re
import statistics
from html.parser import HTMLParser

import numpy as np
import pytest
from helpers import FACTS, close, joint, json_rows, prose, random_lm

from permlm.pretraining.stream import Stream
from permlm.settings import CompareOptions
from permlm.studies.compare import evaluation
from permlm.studies.compare.variants import recipe_of, variants_of
from permlm.training.updater import Updater

SMALL = ["--seq-len", 16, "--batch-size", 4, "--vocab-size", 60, "--json"]


@pytest.fixture(autouse=True)
def few_problems(monkeypatch):
    monkeypatch.setattr(evaluation, "_TARGETS", 24)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = [], [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name.endswith(("href", "src"))]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("objective", ["plm", "mlm", "clm"])
def test_each_measure_is_the_mean_of_log_probs_on_the_same_targets(objective):
    lm = random_lm(objective)
    ids = lm.tokenizer.encode("abcdeedcbaab")
    found = evaluation.SharedEvaluation(Stream(np.array(ids)), lm.tokenizer, seq_len=14).measure(lm._model)
    expected = {"left_to_right": joint(lm, ids, [9, 10, 11])}
    if objective == "clm":
        expected |= {"one_gap_left_only": joint(lm, ids[:7], [6]), "joint_gap_left_only": joint(lm, ids[:8], [5, 6, 7])}
    else:
        expected |= {"one_gap": joint(lm, ids, [6]), "joint_gap": joint(lm, ids, [5, 6, 7])}
    if objective == "mlm":  # the first target of an order is predicted with masks at all three
        orders = ([5, 6, 7], [6, 7, 5], [7, 5, 6])
        expected["joint_gap_independent"] = sum(joint(lm, ids, order)[0] for order in orders) / 3
    assert found.keys() == expected.keys()
    close([found[name] for name in expected], [-value.mean().item() for value in expected.values()])


def test_the_targets_are_whole_words():
    tokenizer = random_lm(alphabet="abcde ").tokenizer
    stream = Stream(np.array(tokenizer.encode("abcde a abc ab abcd " * 20)))
    for starts, targets in evaluation.SharedEvaluation(stream, tokenizer, seq_len=14).problems.values():
        assert len(starts) > 5
        for start in starts:
            text = tokenizer.decode(stream.read(start + targets.start - 1, len(targets) + 2))
            assert " " in text[:2] and " " in text[-2:], text


def test_an_interrupted_comparison_resumes_to_the_same_figures_and_reports_them(tmp_path, cli, monkeypatch):
    (corpus := tmp_path / "a&b's text.txt").write_text(prose(60), encoding="utf-8")
    arguments = ["compare", corpus, *SMALL, "--steps", 4, "--save-every", 2, "--seeds", 2, "--out"]
    whole, learn, steps = json_rows(cli(*arguments, tmp_path / "whole")[1]), Updater.update, []

    def counted(self, step, rate_factor):
        steps.append(step)
        if len(steps) == 7:
            raise KeyboardInterrupt
        return learn(self, step, rate_factor)

    monkeypatch.setattr(Updater, "update", counted)
    assert cli(*arguments, tmp_path / "broken")[0] == 130
    resumed = json_rows(cli(*arguments, tmp_path / "broken")[1])
    assert len(steps) == 6 * 4 + 1
    for first, second in zip(resumed, whole, strict=True):
        assert first | {"seconds": 0} == pytest.approx(second | {"seconds": 0}, abs=1e-3)
    assert [(row["objective"], row["seed"]) for row in whole] == [(x, n) for n in (0, 1) for x in ("plm", "clm", "mlm")]
    assert {row["n_tokens"] for row in whole} == {4 * 4 * 16} and whole[1]["one_gap"] is None

    page, gaps = Page(tmp_path / "whole" / "report.html"), [whole[0]["one_gap"], whole[3]["one_gap"]]
    assert f"{statistics.mean(gaps):.3f} ± {statistics.stdev(gaps):.3f}" in page.text
    assert str(corpus) in page.text and "cannot" in page.text
    assert page.tags.count("svg") == 4 and "script" not in page.tags
    assert all(re.match("#|data:", link) for link in page.links)

    status, _, messages = cli(*arguments, tmp_path / "whole", "--lr", 0.5)
    assert status == 2 and "--lr was" in messages
    corpus.write_text(prose(61), encoding="utf-8")
    status, _, messages = cli(*arguments, tmp_path / "whole")
    assert status == 2 and "other text" in messages and (tmp_path / "whole.tokens" / "data" / "store.json").exists()


def test_ablations_and_a_task_get_as_many_tokens_as_the_first_run(tmp_path, corpus, cli):
    (valid := tmp_path / "valid.txt").write_text(prose(5, seed=1), encoding="utf-8")
    for name, count in (("train.csv", 24), ("test.csv", 3)):
        rows = [f"{' '.join(FACTS[n % 4])} {name} {n},{n % 2}\n" for n in range(count)]
        (tmp_path / name).write_text("text,label\n" + "".join(rows), encoding="utf-8")
    task = ["--task", "classify", "--task-data", tmp_path / "train.csv", "--task-test", tmp_path / "test.csv"]
    flags = ["--valid", valid, "--epochs", 0.02, "--ablate", "positions", "memory", *task, "--task-epochs", 1]
    status, out, messages = cli("compare", corpus, *SMALL, *flags, "--out", tmp_path / "study")
    assert status == 0, messages
    rows = json_rows(out)
    assert [row["variant"] for row in rows] == ["plm", "clm", "mlm", "plm-absolute", "plm-with-memory"]
    assert len({row["n_tokens"] for row in rows}) == 1 and all(round(3 * row["task"], 6) in range(4) for row in rows)
    assert json.loads((tmp_path / "study/plm-with-memory-seed0/permlm.json").read_text())["pretraining"]["mem_len"] == 8
    assert "Fine-tuned accuracy" in Page(tmp_path / "study" / "report.html").text


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize(
    ("ablation", "field"),
    [("memory", "mem_len"), ("spans", "spans"), ("reversed-rows", "reversed_rows"), ("fraction", "predict_fraction")],
)
def test_an_ablation_changes_its_one_part_of_either_recipe(recipe, ablation, field):
    variants = variants_of(CompareOptions(recipe=recipe, ablate=[ablation]))
    base, changed = (vars(recipe_of(variants[index].options)) for index in (0, 3))
    assert [name for name in base if base[name] != changed[name]] == [field]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--task", "classify"], "--task-data and --task-test"),
        (["--task", "tag", "--task-data", "absent.conll", "--task-test", "absent.conll"], "absent.conll"),
        (["--positions", "absolute", "--ablate", "memory"], "needs relative positions"),
        (["--other-fraction", 0.2], "--ablate fraction"),
        (["--seq-len", 8192], "too little text"),
    ],
)
def test_mistakes_are_refused_before_any_training_and_leave_nothing(tmp_path, corpus, cli, flags, message):
    status, _, messages = cli("compare", corpus, "--out", tmp_path / "study", *flags)
    assert status == 2 and message in messages and not list(tmp_path.iterdir())
