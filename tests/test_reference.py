"""The network against the authors' own code."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import REFERENCE, close, with_kernel

from permlm.engine.weights import rebuilt
from permlm.formats.loading import load_model
from permlm.formats.tensorflow import converted, variable_of
from permlm.formats.tf_bundle import lazy_tensor, read_index
from permlm.formats.weight_file import WeightFile
from permlm.lazy import load_weights
from permlm.model.batch import Batch
from permlm.model.heads import HeadConfig, make_head
from permlm.model.memory import Memory
from permlm.model.ranks import ranks_of, visible
from permlm.tasks.qa import span_loss

CASES = [path.stem for path in sorted(REFERENCE.glob("*.npz")) if not path.stem.startswith(("07", "08"))]


def read_case(name):
    arrays = dict(np.load(REFERENCE / f"{name}.npz"))
    prefixes = [f"step{step}/" for step in range(int(arrays["n_steps"]))] if "n_steps" in arrays else [""]
    return arrays, [{k.removeprefix(p): v for k, v in arrays.items() if k.startswith(p)} for p in prefixes]


def batch_from(settings, step):
    tokens = torch.tensor(step["input_ids"]).long()
    (rows, length), reuse_len = tokens.shape, int(settings["reuse_len"])
    ranks = targets = None
    if "perm_index" in step:
        ranked = step["is_target"].astype(bool) | np.isin(step["input_ids"], (3, 4))
        orders = [
            sorted(np.flatnonzero(row), key=index.__getitem__)
            for row, index in zip(ranked, step["perm_index"], strict=True)
        ]
        ranks = torch.tensor(np.array([ranks_of(length, order, reuse_len) for order in orders]))
        everywhere = np.tile(np.arange(length), (rows, 1))
        targets = torch.tensor(step.get("target_positions", everywhere)).long().clamp(min=0)
    elif settings["attn_type"] == "uni":
        ranks = torch.arange(length).expand(rows, -1)
    return Batch(
        tokens,
        ranks,
        targets,
        segments=torch.tensor(step["seg_ids"]).long() if "seg_ids" in step else None,
        real=torch.tensor(step["input_mask"] == 0) if "input_mask" in step else None,
        backwards=torch.arange(rows) >= rows // 2 if settings["bi_data"] else None,
        reuse_len=reuse_len or None,
    )


def network_for(settings, source=None):
    load_weights((model := load_model(str(REFERENCE / (source or str(settings["checkpoint"]))))).network)
    clamp_len = int(settings["clamp_len"])
    return rebuilt(
        model, replace(model.network.config, clamp_len=clamp_len if clamp_len > 0 else None), model.weights()
    ).network


@pytest.mark.parametrize("with_gradients", [True, False])
@pytest.mark.parametrize(("name", "source"), [(x, None) for x in CASES] + [("03-plm-mems", "hf-checkpoint")])
def test_outputs_memory_loss_and_gradients_match_the_authors(name, source, kernel, with_gradients):
    with torch.set_grad_enabled(with_gradients):  # some of the compiled kernels serve only without
        check_case(name, source, kernel)


def check_case(name, source, kernel):
    settings, steps = read_case(name)
    network, mem_len = network_for(settings, source), int(settings["mem_len"])
    with_kernel(network, kernel)
    memory = Memory.empty(network.config, len(steps[0]["input_ids"]), mem_len) if mem_len else None
    if name == "03-plm-zero-mems":
        memory = replace(memory, real=~memory.real)
    for step in steps:
        batch = batch_from(settings, step)
        output = network(batch, memory, with_content=True)
        real = torch.ones_like(batch.tokens).bool() if batch.real is None else batch.real
        close(output.content[real], step["content_output"][real])
        if batch.targets is not None:
            counted = torch.tensor(step["target_mask"] == 1)
            query = network(batch, memory).query  # without the last layer's content stream, as in training
            close(query[counted], step["query_output"][counted])
            close(output.query[counted], step["query_output"][counted])
            close(network.logits(query)[counted], step["logits"][counted])
            loss = network.loss(query, torch.tensor(step["labels"]).long(), counted) / counted.sum()
            close(loss, step["loss"])
            if torch.is_grad_enabled() and any(key.startswith("grad/") for key in step):
                network.zero_grad()
                loss.backward()
                for ours, weight in network.named_parameters(prefix="network"):
                    theirs = torch.tensor(step[f"grad/{variable_of(ours)}"])
                    close(weight.grad, converted(ours, theirs, tuple(weight.shape), network.config, name))
        if mem_len:
            memory, length = output.memory, step["new_mems"].shape[2]
            assert memory.real.sum(1).tolist() == [length] * len(batch.tokens)
            close(memory.states[:, :, -length:], step["new_mems"])


@pytest.mark.parametrize("name", ["02-plm", "03-plm-mems", "04-bi-data", "07-empty-row"])
def test_ranks_give_the_authors_masks(name):
    settings, steps = read_case(name)
    for step in steps:
        places = batch_from(settings, step).standardised().index()
        sees = step["perm_mask"] == 0
        assert (visible(places, places).numpy() == sees | np.eye(sees.shape[1], dtype=bool)).all()
        at_targets = step["is_target"] == 1
        assert (visible(places.strictly_earlier(), places).numpy()[at_targets] == sees[at_targets]).all()


def test_without_segments_there_is_no_segment_term():
    settings, [step] = read_case("01-content")
    batch = replace(batch_from(settings, step), segments=None)
    close(network_for(settings)(batch).content[batch.real], step["content_output_no_seg_ids"][batch.real])


def test_a_target_with_nothing_to_see_does_not_leak_as_the_authors_does():
    settings, [step] = read_case("07-empty-row")
    network, batch = network_for(settings), batch_from(settings, step)
    first = batch.targets == torch.tensor(step["first_position"])[:, None]
    query = network(batch).query
    close(query[~first], step["query_output"][~first])
    changed = network(replace(batch, tokens=torch.tensor(step["input_ids_first_changed"]).long())).query
    assert torch.equal(changed[first], query[first])
    assert np.abs(step["query_output_first_changed"] - step["query_output"])[first].max() > 0.1


def head_with(config, names):
    """A head with the weights of tf-finetuned, from our module names to the authors' scopes."""
    model, folder = load_model(str(REFERENCE / "tf-finetuned")), REFERENCE / "tf-finetuned"
    entries, _ = read_index((folder / "xlnet_model.ckpt.index").read_bytes(), "index")
    head = make_head(model.network.config, config).eval()
    file = WeightFile(folder / "xlnet_model.ckpt.data-00000-of-00001")
    for name, weight in head.named_parameters():
        module, _, leaf = name.rpartition(".")
        leaves = (
            {"weight": "gamma", "bias": "beta"} if module.endswith("norm") else {"weight": "kernel", "bias": "bias"}
        )
        variable = names.get(name) or f"{names[module]}/{leaves[leaf]}"
        tensor = lazy_tensor(file, 10**9, variable, entries[variable], "data").read()
        weight.data = tensor if tensor.ndim == 1 else tensor.flatten(1) if "/o/" in variable else tensor.flatten(1).T
    return model.network, head


SUMMARY = "model/sequnece_summary"
SUMMARY_NAMES = {
    "summary": f"{SUMMARY}/summary",
    "attention.start": f"{SUMMARY}/summary_bias",
    "attention.norm": f"{SUMMARY}/abs_attn/LayerNorm",
} | {f"attention.{name}": f"{SUMMARY}/abs_attn/{name[0]}" for name in ("query", "key", "value", "output")}


@pytest.mark.parametrize(("summary", "theirs"), [("last",) * 2, ("first",) * 2, ("mean",) * 2, ("attention", "attn")])
def test_summaries_match_the_authors_but_leave_out_padding(summary, theirs):
    settings, [step] = read_case("08-classification")
    names = SUMMARY_NAMES | {"output": "model/classification_mnli_matched/logit"}
    network, head = head_with(HeadConfig("classify", "sequence", ["a", "b", "c"], summary), names)
    batch = batch_from(settings, step)
    states = network(batch).content
    rows = batch.real.all(1) if summary in ("first", "mean") else torch.ones(4).bool()
    assert rows.any()
    close(head.pool(states, batch.real)[rows], step[f"{theirs}/pooled"][rows])
    logits = head(states, batch.real)
    close(logits[rows], step[f"{theirs}/logits"][rows])
    losses = torch.nn.functional.cross_entropy(logits, torch.tensor(step["labels"]).long(), reduction="none")
    close(losses[rows], step[f"{theirs}/example_loss"][rows])
    for row, real in enumerate(batch.real):
        close(logits[row], head(states[row, None, real], real[None, real])[0])


def test_regression_head_matches_the_authors():
    settings, [step] = read_case("08-classification")
    network, head = head_with(
        HeadConfig("regress", "sequence"), SUMMARY_NAMES | {"output": "model/regression_sts-b/logit"}
    )
    batch = batch_from(settings, step)
    close(head(network(batch).content, batch.real).flatten(), step["regression/logits"].flatten())


def test_span_head_matches_the_authors():
    settings, [step] = read_case("08-squad")
    names = {"start": "start_logits/dense", "end_hidden": "end_logits/dense_0", "end_norm": "end_logits/LayerNorm"}
    names |= {
        "end": "end_logits/dense_1",
        "no_answer_hidden": "answer_class/dense_0",
        "no_answer": "answer_class/dense_1",
    }
    network, head = head_with(HeadConfig("qa", "span"), names)
    states, allowed = network(batch_from(settings, step)).content, torch.tensor(step["p_mask"] == 0)
    start, end, cls = (torch.tensor(step[name]).long() for name in ("start_positions", "end_positions", "cls_index"))
    starts = head.start_log_probs(states, allowed)
    close(starts[allowed], step["train/start_log_probs"][allowed])
    close(head.end_log_probs(states, allowed, start[:, None])[:, 0][allowed], step["train/end_log_probs"][allowed])
    close(head.no_answer_logit(states, starts, cls), step["train/cls_logits"])
    close(span_loss(head, states, allowed, starts, start, end, cls) / 3, step["train/loss"])
    best = starts.topk(4).indices
    ends = head.end_log_probs(states, allowed, best).topk(3)
    assert best.tolist() == step["eval/start_top_index"].tolist()
    assert ends.indices.flatten(1).tolist() == step["eval/end_top_index"].tolist()
    close(ends.values.flatten(1), step["eval/end_top_log_probs"])
