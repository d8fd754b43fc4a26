"""Make the rows that finetune_peer.py trains on, from public data, in Hugging Face's layouts.

    python benchmarks/finetuning/finetune_splits.py DATA OUT

DATA holds sst2/, wikigold/, squad2/, cmrc2018/ and stories/. OUT gets each NAME-train.jsonl and NAME-dev.jsonl.
"""

import argparse
import json
import random
from pathlib import Path

CHINESE_PASSAGE = 96  # characters


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def sentiment(path):
    return [{"text": text, "label": label} for text, label in (line.split("\t") for line in lines(path)[1:])]


def entities(documents):
    sentences = [block.splitlines() for document in documents for block in document.strip().split("\n\n")]
    columns = [zip(*map(str.split, sentence), strict=True) for sentence in sentences if sentence]
    return [{"tokens": words, "ner_tags": tags} for words, tags in columns]


def kinds_of_entity(rows):
    """A sentence's labels are the kinds of entity that it names."""
    return [{"text": " ".join(x["tokens"]), "labels": sorted({tag[2:] for tag in x["ner_tags"]} - {""})} for x in rows]


def questions(path, width=None):
    """Those with an answer. With a `width`, the passage is cut to so many characters, at random around the answer."""
    rows = []
    for article in json.loads(path.read_text(encoding="utf-8"))["data"]:
        for passage, asked in ((x["context"], asked) for x in article["paragraphs"] for asked in x["qas"]):
            texts = [str(answer["text"]) for answer in asked["answers"]]
            start = asked["answers"][0]["answer_start"] if texts else -1
            if start < 0 or not passage.startswith(texts[0], start) or len(texts[0]) > (width or len(passage)) // 2:
                continue
            left = random.randint(max(0, start + len(texts[0]) - width), start) if width else 0
            context = passage[left:][:width]
            texts = [text for text in texts if text in context]
            answers = {"text": texts, "answer_start": [start - left, *map(context.index, texts[1:])]}
            rows.append({"question": asked["question"], "context": context, "answers": answers})
    return rows


def endings(stories, n_draws):
    """A story's own ending, among those of three other stories."""
    rows = []
    for story in stories * n_draws:
        options = [other[-1] for other in random.sample([other for other in stories if other != story], 3)]
        options.insert(answer := random.randrange(4), story[-1])
        rows.append({"context": " ".join(story[:-1]), "options": options, "answer": "ABCD"[answer]})
    return rows


def splits(data):
    documents = (data / "wikigold/wikigold.conll.txt").read_text(encoding="utf-8").strip().split("-DOCSTART- O")
    documents = [document for document in documents if document.strip()]
    tagged = entities(documents[:-29]), entities(documents[-29:])
    stories = [json.loads(line)["sentences"] for line in lines(data / "stories/stories.jsonl")]
    chinese = [questions(data / f"cmrc2018/cmrc2018_{part}.json", CHINESE_PASSAGE) for part in ("trial", "dev")]
    return {
        "sst2": [sentiment(data / f"sst2/{part}.tsv") for part in ("train", "dev")],
        "wikigold": tagged,
        "kinds": [kinds_of_entity(rows) for rows in tagged],
        "squad": [questions(data / f"squad2/{part}.json") for part in ("train", "dev")],
        "cmrc": [chinese[0], chinese[1][::6]],
        "endings": [endings(stories[:300], 1), endings(stories[300:], 2)],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()
    random.seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    for name, parts in splits(args.data).items():
        for part, rows in zip(("train", "dev"), parts, strict=True):
            text = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)
            (args.out / f"{name}-{part}.jsonl").write_text(text, encoding="utf-8")
            print(f"{name}-{part}: {len(rows):,} rows")


if __name__ == "__main__":
    main()
