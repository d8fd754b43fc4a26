"""The encoder, with its task head if it has one, as an ONNX graph for any batch size and length."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from permlm.engine.model import Model
from permlm.engine.weights import rebuilt
from permlm.errors import UnsupportedError, import_extra
from permlm.formats.tokenizer_export import write_foreign_tokenizer
from permlm.kernels.quantisation import BLOCK
from permlm.lazy import load_weights
from permlm.messages import say
from permlm.model.batch import Batch
from permlm.model.heads import SequenceHead, SpanHead
from permlm.storage import write_json

FORMAT_VERSION = 1  # of task.json
_TOLERANCE, _INT8_TOLERANCE = 1e-3, 0.15
_INT8_ARITHMETIC = 4  # ONNX Runtime's `accuracy_level` for int8 inputs
_N_STARTS = 5
_LARGEST_FILE = 1.8e9  # protobuf's limit is 2 GB; larger weights go into a file of their own


class _Graph(nn.Module):
    def __init__(self, model: Model) -> None:
        super().__init__()
        self.network, self.head, self.cls = model.network, model.head, model.tokenizer.special.cls
        self.outputs = ["last_hidden_state", *["logits"] * (self.head is not None)]
        if isinstance(self.head, SpanHead):
            no_answer = ["no_answer_logit"] * self.head.config.end_given_start
            self.outputs[1:] = ["start_log_probs", "best_starts", "end_log_probs", *no_answer]

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor,
        token_type_ids: Tensor | None = None,
        answer_mask: Tensor | None = None,
    ) -> tuple[Tensor, ...]:
        real_BT = attention_mask != 0
        states_BTD = self.network(Batch(input_ids, segments=token_type_ids, real=real_BT)).content
        if isinstance(self.head, SpanHead) and answer_mask is not None:
            start_BT = self.head.start_log_probs(states_BTD, answer_mask != 0)
            best_BS = start_BT.topk(_N_STARTS).indices
            outputs = (states_BTD, start_BT, best_BS, self.head.end_log_probs(states_BTD, answer_mask != 0, best_BS))
            if not self.head.config.end_given_start:
                return outputs
            return *outputs, self.head.no_answer_logit(states_BTD, start_BT, (input_ids == self.cls).long().argmax(1))
        if self.head is None:
            return (states_BTD,)
        if isinstance(self.head, SequenceHead):
            return states_BTD, self.head(states_BTD, real_BT)
        return states_BTD, self.head(states_BTD)


def write_onnx(model: Model, folder: Path, file_name: str = "model.onnx") -> None:
    import_extra("onnxscript", "onnx")
    runtime = import_extra("onnxruntime", "onnx")
    in_int8 = model.dtype == torch.int8
    # A copy without kernels on the CPU, which shares the weights where it can. The caller's model is left as it is.
    model = rebuilt(model, model.network.config, {name: weight.cpu() for name, weight in model.weights().items()})
    load_weights(model.modules())
    graph, longest = _Graph(model).eval(), model.network.config.position_limit
    example = _inputs(model, 2, min(7, longest or 7))
    axes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length", max=longest)}
    with torch.no_grad(), _quietly():
        torch.onnx.export(
            graph,
            (),
            folder / file_name,
            kwargs=example,
            output_names=graph.outputs,
            dynamo=True,
            dynamic_shapes=dict.fromkeys(example, axes),
            external_data=sum(weight.nbytes for weight in model.weights().values()) > _LARGEST_FILE,
        )

    _tidy(folder / file_name, example)
    if in_int8:
        _quantise(folder / file_name)
    session, worst = runtime.InferenceSession(folder / file_name, providers=["CPUExecutionProvider"]), 0.0
    for rows, length in ((1, _N_STARTS), (3, min(150, longest or 150))):
        inputs = _inputs(model, rows, min(length, longest or length))
        found = session.run(None, {name: tensor.numpy() for name, tensor in inputs.items()})
        with torch.no_grad():
            expected = graph(**inputs)
        if in_int8:  # rounding can reorder the best starts of an answer, so only the states are compared
            errors = [np.linalg.norm(found[0] - expected[0].numpy()) / expected[0].norm().item()]
        else:
            errors = [np.abs(theirs - ours.numpy()).max() for theirs, ours in zip(found, expected, strict=True)]
        worst = float(np.max([worst, *errors]))
    difference = f"{worst:.1%} of the states' length" if in_int8 else f"{worst:.2g}"
    UnsupportedError.require(
        worst <= (_INT8_TOLERANCE if in_int8 else _TOLERANCE),
        f"onnxruntime's results differ from ours by {difference}, so nothing was written",
    )
    say(f"Checked against onnxruntime: the largest difference is {difference}")
    write_foreign_tokenizer(model, folder)
    if model.head is not None:
        write_json(folder / "task.json", {"format_version": FORMAT_VERSION} | asdict(model.head.config))


def _tidy(path: Path, inputs: dict[str, Tensor]) -> None:
    """Drop the exporter's notes, which hold local paths. Without segments, add `token_type_ids` as an unused input."""
    onnx = import_extra("onnx", "onnx")
    proto = onnx.load(path, load_external_data=False)
    graph = proto.graph
    for part in (graph, *graph.node, *graph.input, *graph.output, *graph.value_info, *graph.initializer):
        part.ClearField("metadata_props")
        part.ClearField("doc_string")
    if "token_type_ids" not in inputs:
        optional = onnx.helper.make_optional_type_proto(graph.input[0].type)
        graph.input.insert(2, onnx.helper.make_value_info("token_type_ids", optional))
    path.write_bytes(proto.SerializeToString())


def _quantise(path: Path) -> None:
    """ONNX Runtime's product with 8-bit weights, which also gives each block of each token's inputs its own scale."""
    onnx, data = import_extra("onnx", "onnx"), path.with_name(f"{path.name}.data")
    optimiser = import_extra("onnxscript.optimizer", "onnx")
    # The quantiser takes only weights that are constants, so their transposes are worked out first.
    proto = optimiser.optimize(onnx.load(path), input_size_limit=2**40, output_size_limit=2**40)
    with _quietly():
        kind = import_extra("onnxruntime.quantization.matmul_nbits_quantizer", "onnx").MatMulNBitsQuantizer
        quantiser = kind(proto, bits=8, block_size=BLOCK, is_symmetric=True, accuracy_level=_INT8_ARITHMETIC)
        quantiser.process()
    is_large = data.exists()
    data.unlink(missing_ok=True)
    quantiser.model.save_model_to_file(str(path), is_large)


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The exporter is talkative about things that a user cannot act on."""
    callers_level = logging.root.manager.disable
    logging.disable(max(callers_level, logging.WARNING))
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
            yield
    finally:
        logging.disable(callers_level)


def _inputs(model: Model, rows: int, length: int) -> dict[str, Tensor]:
    """Random rows, the last of which is padded."""
    generator, config = torch.Generator().manual_seed(0), model.network.config
    mask = torch.ones(rows, length, dtype=torch.long)
    mask[-1, max(_N_STARTS, length // 2) :] = 0
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (rows, length), generator=generator),
        "attention_mask": mask,
    }
    if config.has_segments:
        inputs["token_type_ids"] = torch.randint(max(1, config.n_segments), mask.shape, generator=generator)
    return inputs | ({"answer_mask": mask.clone()} if isinstance(model.head, SpanHead) else {})
