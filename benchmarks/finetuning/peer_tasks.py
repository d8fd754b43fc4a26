"""Each task as transformers' own examples do it, for finetune_peer.py. The rows are those of finetune_splits.py."""

import numpy as np
import torch
import transformers as hf
from seqeval.metrics import f1_score

from permlm.tasks.common.squad import are_chinese, score_answer


class Classify:
    model_class, metric, settings = hf.AutoModelForSequenceClassification, "accuracy", ()

    def __init__(self, tokenizer, train):
        self.tokenizer, self.names = tokenizer, sorted({name for row in train for name in self.labels_of(row)})

    def labels_of(self, row):
        return [row["label"]]

    def model(self, name, **settings):
        settings |= dict(self.settings) | ({"id2label": dict(enumerate(self.names))} if self.names else {})
        return self.model_class.from_pretrained(name, ignore_mismatched_sizes=True, **settings)

    def encode(self, *texts, **options):
        return self.tokenizer(*texts, padding=True, return_tensors="pt", **options)

    def length(self, row):
        return len(row.get("text") or row.get("tokens") or row["context"])

    def batch(self, rows):
        return {**self.encode([row["text"] for row in rows]), "labels": torch.tensor([*map(self.target, rows)])}

    def target(self, row):
        return self.names.index(row["label"])

    def predict(self, model, rows):
        return model(**self.batch(rows)).logits.argmax(-1).tolist()

    def score(self, rows, guesses):
        return np.mean([self.target(row) == guess for row, guess in zip(rows, guesses, strict=True)])

    def trivial(self, rows):
        """The guesses of a baseline that reads nothing."""
        targets = [*map(self.target, rows)]
        return [max(targets, key=targets.count)] * len(rows)


class Multilabel(Classify):
    metric, settings = "micro_f1", (("problem_type", "multi_label_classification"),)

    def labels_of(self, row):
        return row["labels"]

    def target(self, row):
        return [float(name in row["labels"]) for name in self.names]

    def predict(self, model, rows):
        return (model(**self.batch(rows)).logits > 0).tolist()

    def score(self, rows, guesses):
        truth = np.array([*map(self.target, rows)])
        return 2 * (truth * guesses).sum() / (truth + guesses).sum()

    def trivial(self, rows):
        return [[True] * len(self.names)] * len(rows)


class Tag(Classify):
    model_class, metric = hf.AutoModelForTokenClassification, "f1"

    def labels_of(self, row):
        return row["ner_tags"]

    def batch(self, rows):
        inputs = self.encode([row["tokens"] for row in rows], is_split_into_words=True)
        targets = torch.full_like(inputs["input_ids"], -100)
        for number, row in enumerate(rows):
            for word, tag in enumerate(row["ner_tags"]):
                targets[number, inputs.word_to_tokens(number, word).start] = self.names.index(tag)
        return {**inputs, "labels": targets}

    def predict(self, model, rows):
        batch = self.batch(rows)
        best = zip(model(**batch).logits.argmax(-1), batch["labels"], strict=True)
        return [[self.names[index] for index in tags[targets != -100]] for tags, targets in best]

    def score(self, rows, guesses):
        return f1_score([row["ner_tags"] for row in rows], guesses)

    def trivial(self, rows):
        return [["O"] * len(row["tokens"]) for row in rows]


class Choice(Classify):
    model_class = hf.AutoModelForMultipleChoice

    def labels_of(self, row):
        return []

    def target(self, row):
        return "ABCD".index(row["answer"])

    def batch(self, rows):
        inputs = self.encode([(row["context"], option) for row in rows for option in row["options"]])
        inputs = {name: ids.unflatten(0, (len(rows), -1)) for name, ids in inputs.items()}
        return inputs | {"labels": torch.tensor([*map(self.target, rows)])}


class Qa(Choice):
    model_class, metric, settings = hf.AutoModelForQuestionAnswering, "f1", (("num_labels", 2),)
    LONGEST_ANSWER = 64

    def windows(self, rows):
        """The inputs; each window's row; and its tokens' offsets, which are -1 outside the passage."""
        how = {"truncation": "only_second", "max_length": 384, "stride": 128, "return_overflowing_tokens": True}
        inputs = self.encode([(row["question"], row["context"]) for row in rows], return_offsets_mapping=True, **how)
        owners, offsets = inputs.pop("overflow_to_sample_mapping").tolist(), inputs.pop("offset_mapping")
        outside = torch.tensor([[part != 1 for part in inputs.sequence_ids(n)] for n in range(len(owners))])
        return inputs, owners, offsets.masked_fill(outside[..., None], -1)

    def batch(self, rows):
        (inputs, owners, offsets), places = self.windows(rows), []
        for answers, (starts, ends) in zip((rows[owner]["answers"] for owner in owners), offsets.mT, strict=True):
            start = answers["answer_start"][0]
            end = start + len(answers["text"][0])
            tokens = ((ends > start) & (starts < end)).nonzero()[:, 0]
            is_whole = starts[starts >= 0].min() <= start and end <= ends.max()
            places.append(tokens[[0, -1]].tolist() if is_whole else [0, 0])
        return {**inputs, **dict(zip(("start_positions", "end_positions"), torch.tensor(places).T, strict=True))}

    def predict(self, model, rows):
        inputs, owners, offsets = self.windows(rows)
        output, best = model(**inputs), [(-np.inf, "")] * len(rows)
        for owner, spans, starts, ends in zip(owners, offsets, output.start_logits, output.end_logits, strict=True):
            inside = spans[:, 0] >= 0
            allowed = (inside[:, None] & inside).triu().tril(self.LONGEST_ANSWER - 1)
            totals = (starts.float()[:, None] + ends.float()).masked_fill(~allowed, -np.inf)
            first, last = divmod(totals.argmax().item(), len(spans))
            best[owner] = max(best[owner], (totals.max(), rows[owner]["context"][spans[first, 0] : spans[last, 1]]))
        return [text for _, text in best]

    def score(self, rows, guesses):
        chinese, pairs = are_chinese([row["context"] for row in rows]), zip(rows, guesses, strict=True)
        return np.mean([score_answer(guess, row["answers"]["text"], chinese)[1] for row, guess in pairs])

    def trivial(self, rows):
        return [row["context"] for row in rows]


TASKS = {"classify": Classify, "multilabel": Multilabel, "tag": Tag, "choice": Choice, "qa": Qa}
