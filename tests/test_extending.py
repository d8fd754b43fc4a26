"""A user's own order, objective and task. test_manual.py runs the worked examples of docs/extending.md."""

import pickle
import random
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import language_model
from helpers import QUICK, close, json_rows, same_weights

import permlm
from permlm.extend import Classify, Mlm, Plm, Regress
from permlm.model.network import Network
from permlm.studies.compare import evaluation, study

LABELS = Path(__file__).parent / "stored/v1/labels.csv"
SMALL = QUICK | {"layers": 1, "width": 16}
STARTS = ["new", "two segments", "bert", "llama"]


@pytest.fixture(autouse=True)
def quickly(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("permlm.training.metrics_log.MetricsLog.draw", lambda *_: None)
    monkeypatch.setattr(evaluation, "_TARGETS", 12)


@pytest.fixture
def trained_orders(monkeypatch):
    """For each row that the network is trained on, its targets by ascending rank."""
    orders, forward = [], Network.forward

    def recording(self, batch, *more):
        if torch.is_grad_enabled():
            for ranks, targets in zip(batch.ranks, batch.targets, strict=True):
                assert len(ranks[targets].unique()) == len(targets.unique())
                orders.append(sorted(targets.unique().tolist(), key=lambda target: ranks[target]))
        return forward(self, batch, *more)

    monkeypatch.setattr(Network, "forward", recording)
    return orders


def options_of(start):
    if start in ("bert", "llama"):
        language_model(Path("base"), start)
        return {"init": "base", "steps": 4, "batch_size": 10}
    return SMALL | {"steps": 4, "batch_size": 10, "two_segments": start == "two segments"}


def odd_first(targets, rng):
    return sorted(targets, key=lambda target: (target % 2 == 0, -target))


@pytest.mark.parametrize("start", STARTS)
def test_every_training_row_is_in_the_users_order(corpus, trained_orders, start):
    lm = permlm.pretrain(corpus, "run", order=odd_first, **options_of(start))
    assert len(trained_orders) >= 40 and all(order == odd_first(order, None) for order in trained_orders)
    assert same_weights(permlm.load("run"), lm)


@pytest.mark.parametrize(
    ("name", "places"),
    [
        ("left-to-right", [0, 1, 2, 3, 4]),
        ("right-to-left", [4, 3, 2, 1, 0]),
        ("outside-in", [0, 4, 1, 3, 2]),
        ("random", None),
    ],
)
def test_the_built_in_orders(corpus, trained_orders, name, places):
    permlm.pretrain(corpus, "run", order=name, spans=False, **SMALL | {"seq_len": 10, "batch_size": 20})
    found = {tuple(sorted(order).index(target) for target in order) for order in trained_orders}
    assert found == {tuple(places)} if places else len(found) > 28


def test_a_run_resumes_with_its_own_order_and_with_no_other(corpus):
    def shuffled(targets, rng):
        rng.shuffle(targets)
        return targets

    options = SMALL | {"save_every": 1}
    unbroken = permlm.pretrain(corpus, "run", order=shuffled, **options)
    Path("run/checkpoints/step-00000002").rename("set-aside")
    edited = lambda targets, rng: rng.permutation(targets)[::-1]  # noqa: E731
    edited.__name__ = "shuffled"
    for other, message in [(None, "`order` was shuffled"), ("random", "is now random"), (edited, "order function")]:
        with pytest.raises(permlm.SettingsError, match=message):
            permlm.pretrain(corpus, "run", order=other, **options)
    assert same_weights(permlm.pretrain(corpus, "run", order=shuffled, **options), unbroken)
    split = permlm.pretrain(corpus, "split", order=shuffled, micro_batch=1, **options)
    close(split.score("The cat").log_prob, unbroken.score("The cat").log_prob, 1e-3)


def test_a_run_with_an_order_that_draws_from_another_generator_still_resumes(corpus):
    for steps in (1, 2):
        permlm.pretrain(corpus, "run", order=lambda x, _: random.sample(list(x), len(x)), **SMALL | {"steps": steps})
    assert Path("run/checkpoints/step-00000002").is_dir()


@pytest.mark.parametrize(
    "wrong", [lambda x, _: x[1:], lambda x, _: None, lambda x, _: range(len(x)), lambda x, _: x * 1.0, lambda x, _: [x]]
)
def test_a_function_that_gives_no_order_is_refused_before_any_work(corpus, wrong):
    with pytest.raises(permlm.SettingsError, match="must return each of the positions"):
        permlm.pretrain(corpus, "run", order=wrong, **SMALL)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("command", ["pretrain", "compare"])
@pytest.mark.parametrize(
    ("order", "message"),
    [("outside", "did you mean 'outside-in'"), ("absent:f", "No module"), ("math:f", "'f'"), ("math:pi", "function")],
)
def test_a_wrong_name_of_an_order_is_refused(corpus, cli, command, order, message):
    status, _, messages = cli(command, corpus, "--out", "run", "--order", order)
    assert status == 2 and message in messages and not list(Path().iterdir())


@pytest.mark.parametrize("objective", ["clm", "mlm"])
def test_only_plm_takes_an_order(corpus, objective):
    with pytest.raises(permlm.SettingsError, match="`order` is for `objective='plm'`"):
        permlm.pretrain(corpus, "run", order="random", objective=objective)


def test_one_command_compares_orders_from_the_working_folder_on_a_converted_model(corpus, cli, trained_orders):
    language_model(Path("base"), "bert")
    Path("my_orders.py").write_text("def back(targets, rng):\n    return reversed(targets)\n")
    flags = ["--init", "base", "--lora", 1, "--steps", 1, "--batch-size", 2, "--gap-share", 0, "--json"]
    path = list(sys.path)
    status, out, messages = cli("compare", corpus, "--out", "study", *flags, "--order", "my_orders:back", "random")
    assert status == 0 and sys.path == path, messages
    rows = json_rows(out)
    assert [row["variant"] for row in rows] == ["plm", "plm-order-my_orders-back", "plm-order-random"]
    assert len({row["spans"] for row in rows}) == 3 and len({row["n_tokens"] for row in rows}) == 1
    middle = trained_orders[len(trained_orders) // 3 : 2 * len(trained_orders) // 3]
    assert all(order == sorted(order, reverse=True) for order in middle)
    assert "plm, my_orders:back" in Path("study/report.html").read_text(encoding="utf-8")


@pytest.mark.parametrize(("family", "objectives"), [("bert", ["plm", "clm", "mlm"]), ("llama", ["plm", "clm"])])
def test_a_comparison_starts_every_objective_that_it_can_from_the_model(corpus, monkeypatch, family, objectives):
    monkeypatch.setattr(study, "write_report", lambda *_: None)
    language_model(Path("base"), family)
    options = {"init": "base", "steps": 1, "batch_size": 2, "lr": 1e-12, "teacher_share": 0.5}
    assert [x.variant.objective for x in study.compare([str(corpus)], Path("study"), options).trials] == objectives
    for objective in objectives:
        start, end = (permlm.load(x).network.embeddings.tokens.weight for x in ("base", f"study/{objective}-seed0"))
        close(start.detach(), end.detach(), 1e-6)


@dataclass
class LastTwo(Plm):
    weight: float = 1.0

    def pose(self, sample):
        sample.ranks[:] = 0
        sample.ranks[:, -3:-1] = 2, 1
        sample.is_target = sample.ranks > 0
        return sample


@pytest.mark.parametrize("start", STARTS)
def test_an_objective_poses_every_row_and_its_model_opens_as_the_built_in_one(corpus, trained_orders, start):
    lm = permlm.pretrain(corpus, "run", objective=LastTwo(), **options_of(start))
    assert len(trained_orders) >= 40 and all(order == [order[0], order[0] - 1] for order in trained_orders)
    assert "plm model" in repr(permlm.load("run")) and permlm.load("run").score("The cat") == lm.score("The cat")


def test_an_objectives_loss_is_trained_on_with_the_labels_from_before_it_changed_the_tokens(corpus):
    class Blind(Mlm):
        def pose(self, sample):
            sample.tokens[:] = 0
            return super().pose(sample)

        def loss(self, network, states, labels, counted):
            assert labels.any()
            return 0 * states.sum() + 7 * counted.sum()

    permlm.pretrain(corpus, "run", objective=Blind(), **SMALL)
    [row] = json_rows(Path("run/metrics.jsonl").read_text())
    assert row["loss"] == 7 != row["valid_loss"]
    with pytest.raises(permlm.SettingsError, match="`teacher_share=0`"):
        permlm.pretrain(corpus, "taught", objective=type("Own", (Plm,), {"loss": Blind.loss})(), **options_of("bert"))


def test_a_run_resumes_only_with_an_equal_objective(corpus):
    permlm.pretrain(corpus, "run", objective=LastTwo(), **SMALL)
    for other in ("plm", Plm(), LastTwo(weight=2)):
        with pytest.raises(permlm.SettingsError, match=r"`objective` was LastTwo\(weight=1.0\)"):
            permlm.pretrain(corpus, "run", objective=other, **SMALL)
    permlm.pretrain(corpus, "run", objective=LastTwo(), **SMALL | {"steps": 3})


@pytest.mark.parametrize(
    ("field", "value", "message"),
    [
        ("ranks", np.zeros((4, 16)), "must leave ranks a NumPy integer array"),
        ("is_target", np.zeros((4, 15), bool), "must leave is_target"),
        ("is_target", np.zeros((4, 16), bool), "a target in every row"),
        ("ranks", np.zeros((4, 16), int), "`reuse_len=8`"),
    ],
)
def test_a_sample_that_cannot_be_trained_on_is_refused(corpus, field, value, message):
    class Wrong(Plm):
        def pose(self, sample):
            setattr(sample, field, value)
            return sample

    with pytest.raises(permlm.SettingsError, match=message):
        permlm.pretrain(corpus, "run", objective=Wrong(), recipe="paper", **SMALL)


@dataclass
class Constant(Classify):
    value: float = 3.0

    def loss(self, batch):
        return (0 * self.scores(batch)[:, 0] + self.value).sum()


class Shouting(Classify):
    def decode(self, example, items, outputs):
        return super().decode(example, items, outputs) | {"shouted": example.texts[0].upper()}


def test_a_task_that_changes_only_the_training_gives_an_ordinary_model(run):
    lm = permlm.finetune(run, LABELS, Constant(), "tuned", steps=1)
    assert json_rows(Path("tuned/metrics.jsonl").read_text())[0]["loss"] == 3
    assert permlm.load("tuned").predict("a cat") == lm.predict("a cat")
    assert permlm.load("tuned", task=Shouting()).predict("a cat")["shouted"] == "A CAT"
    for other in ("classify", Constant(4)):
        with pytest.raises(permlm.SettingsError, match="`task` was Constant"):
            permlm.finetune(run, LABELS, other, "tuned", steps=2)


def test_a_task_that_changes_the_predictions_is_needed_to_make_them(run):
    lm = permlm.finetune(run, LABELS, Shouting(), "tuned", steps=1)
    lm.export("exported", "transformers")
    for each in (lm, pickle.loads(pickle.dumps(lm)), *(permlm.load(x, task=Shouting()) for x in ("tuned", "exported"))):
        assert each.predict("a cat")["shouted"] == "A CAT"
    with pytest.raises(permlm.UnsupportedError, match=r"task=Shouting\("):
        permlm.load("tuned").predict("a cat")
    for model, task in [("tuned", Regress()), ("tuned", Constant()), (run, Shouting())]:
        with pytest.raises(permlm.SettingsError, match="does not fit"):
            permlm.load(model, task=task)


def test_a_class_in_place_of_an_object_is_refused(run, corpus):
    with pytest.raises(permlm.SettingsError, match="an object"):
        permlm.pretrain(corpus, "new", objective=LastTwo)
    with pytest.raises(permlm.SettingsError, match="an object"):
        permlm.finetune(run, LABELS, Shouting, "tuned")
