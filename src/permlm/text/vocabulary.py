"""Where tokenizers come from: learned from a corpus, or read from one of our folders."""

import heapq
import io
import random
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import sentencepiece
import tokenizers

from permlm.errors import DataError, FormatError
from permlm.messages import arg, note
from permlm.settings import VocabularyOptions
from permlm.storage import fields_of, read_bytes, read_versioned
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.spiece import SentencePieceTokenizer
from permlm.text.tokenizer import FORMAT_VERSION, SETTINGS_FILE, XLNET_SPECIALS, Tokenizer

DEFAULT_VOCAB_SIZE = 8000
SAMPLE_CHARS = 8_000_000  # a tokenizer is learned from a sample of at most this size
_CHARS_A_PIECE, _FEWEST_PIECES = 125, 100
_PART_CHARS = 1000  # SentencePiece passes over long lines, so it is given them in parts


def read_tokenizer(folder: Path) -> Tokenizer:
    settings = read_versioned(folder / SETTINGS_FILE, FORMAT_VERSION)
    with fields_of(folder / SETTINGS_FILE):
        rules = Rules(**settings["rules"]) if settings["file"] == SentencePieceTokenizer.file_name else None
    if settings["file"] is None:
        return NoTokenizer(folder)
    if rules is None:
        definition = read_bytes(path := folder / JsonTokenizer.file_name)
        try:
            return JsonTokenizer(definition, path, *map(settings.get, ("decoder", "roles", "templates")))
        except (TypeError, ValueError) as error:
            raise FormatError(f"{folder / SETTINGS_FILE}: {error}") from error
    return SentencePieceTokenizer(read_bytes(path := folder / SentencePieceTokenizer.file_name), rules, path)


def learn_tokenizer(
    lines: Iterable[str], options: VocabularyOptions, default_size: int = DEFAULT_VOCAB_SIZE, fitted: bool = False
) -> Tokenizer:
    """With `fitted`, a small text gets a smaller default vocabulary, since more pieces would be too rare to learn."""
    if options.characters:
        return _character_tokenizer(lines, options.vocab_size)
    sample, n_characters = _sample(lines)
    n_longer = max(_FEWEST_PIECES, n_characters // _CHARS_A_PIECE) if fitted and not options.vocab_size else None
    return _unigram_tokenizer(sample, options.vocab_size or default_size, n_longer)


def cut_at_spaces(line: str, size: int) -> Iterator[str]:
    """Parts of at most `size` characters that add up to the line. Where it can, a part starts with a space."""
    start = 0
    while len(line) - start > size:
        space = line.rfind(" ", start + size // 2, start + size)
        end = space if space > 0 else start + size
        yield line[start:end]
        start = end
    yield line[start:]


def _sample(lines: Iterable[str]) -> tuple[list[str], int]:
    """A seeded, even sample of the whole text, in bounded memory; and the text's length."""
    rng, size, total = random.Random(0), 0, 0
    heap: list[tuple[float, str]] = []
    for line in lines:
        total += len(line)
        for part in cut_at_spaces(line, _PART_CHARS):
            heapq.heappush(heap, (rng.random(), part))
            size += len(part)
            while size > SAMPLE_CHARS:
                size -= len(heapq.heappop(heap)[1])
    # Repeats teach nothing, and many of them make the trainer's suffix search very slow.
    return list(dict.fromkeys(Rules().apply(part) for _, part in heap)), total


def _unigram_tokenizer(sample: list[str], vocab_size: int, n_longer: int | None) -> Tokenizer:
    """`n_longer` limits the pieces of more than one character."""
    counts = Counter[str]()
    for text in sample:
        counts.update(text)
    total = counts.total() - counts.pop(" ", 0)
    DataError.require(total, "there is no text to learn a tokenizer from")
    # Characters may take three quarters of the vocabulary. In a large alphabet, one seen just once is left out.
    room = (vocab_size - len(XLNET_SPECIALS) - 1) * 3 // 4
    if len(counts) < vocab_size - len(XLNET_SPECIALS) and len(counts) <= 256:
        room = len(counts)
    ranked = counts.most_common()
    rare = {c: n for index, (c, n) in enumerate(ranked) if index >= room or (n == 1 and index >= room // 4 + 256)}
    if (share := sum(rare.values()) / total) > 0.005:
        hint = f"a larger {arg('vocab_size')} helps"
        note(f"A vocabulary of {vocab_size:,} leaves {share:.1%} of the characters unknown; {hint}")
    if n_longer is not None:
        vocab_size = min(vocab_size, len(XLNET_SPECIALS) + 1 + len(counts) - len(rare) + n_longer)
    blanked = dict.fromkeys(map(ord, rare), " ")
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(text.translate(blanked) for text in sample),
            model_writer=model,
            vocab_size=vocab_size,
            hard_vocab_limit=False,  # a small corpus gets a smaller vocabulary
            character_coverage=1.0,
            normalization_rule_name="identity",  # NFKC would turn Chinese punctuation into ASCII
            control_symbols=XLNET_SPECIALS[3:],
            max_sentence_length=16 * _PART_CHARS,
            seed_sentencepiece_size=max(100_000, 20 * vocab_size),
            num_threads=8,  # fixed, because the result depends on it
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise DataError(f"cannot learn a tokenizer of {vocab_size:,} pieces from this text: {error}") from error
    return SentencePieceTokenizer(model.getvalue(), Rules())


def _character_tokenizer(lines: Iterable[str], vocab_size: int | None) -> Tokenizer:
    counts = Counter[str]()
    for line in lines:
        counts.update(line)
    DataError.require(counts, "there is no text to learn a tokenizer from")
    characters = [c for c, _ in counts.most_common(vocab_size and vocab_size - len(XLNET_SPECIALS))]
    ids = {piece: index for index, piece in enumerate(XLNET_SPECIALS + sorted(characters))}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges=[], unk_token="<unk>", fuse_unk=False))
    backend.add_special_tokens(XLNET_SPECIALS)
    backend.decoder = tokenizers.decoders.Fuse()
    return JsonTokenizer(backend.to_str().encode())
