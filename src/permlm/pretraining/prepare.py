"""From a corpus to a token store, made once and found again."""

from collections.abc import Sequence
from pathlib import Path

from permlm.data.corpus import Corpus
from permlm.data.reader import Source
from permlm.errors import DataError, SettingsError, StorageError
from permlm.formats.loading import load_tokenizer
from permlm.messages import arg, note, say
from permlm.settings import CorpusOptions, PrepareOptions
from permlm.storage import claimed, require_unused
from permlm.text.store import TokenStore, is_store
from permlm.text.tokenizer import Tokenizer
from permlm.text.vocabulary import DEFAULT_VOCAB_SIZE, learn_tokenizer

MIN_CHARACTERS = 200


def open_source(sources: Sequence[Source], options: CorpusOptions, without: object = None) -> Corpus | TokenStore:
    """The files of a CORPUS argument, or the store that it names."""
    stores = [source for source in sources if isinstance(source, str) and is_store(Path(source))]
    if not stores:
        return Corpus(sources, options, without if isinstance(without, Corpus) else None)
    SettingsError.require(len(sources) == 1, f"{stores[0]} is a prepared store, which cannot be mixed with other text")
    return TokenStore.open(Path(stores[0]))


def vocabulary_of(options: PrepareOptions, tokenizer: Tokenizer | None) -> str:
    """A fingerprint of the tokenizer, or else the settings with which one is learned."""
    return tokenizer.fingerprint() if tokenizer else f"{options.vocab_size},{bool(options.characters)}"


def write_store(
    corpus: Corpus, folder: Path, source: str, options: PrepareOptions, tokenizer: Tokenizer | None, vocab_size: int
) -> TokenStore:
    """Without a tokenizer, one of at most `vocab_size` pieces is learned."""
    if tokenizer is None:
        _require_text(corpus)
        say(f"Learning a tokenizer from {corpus.name}")
        tokenizer = learn_tokenizer((line.text for line in corpus), options, vocab_size, fitted=True)
    store = TokenStore.write(folder, corpus, corpus.name, tokenizer, source)
    n_tokens = len(store.tokens)
    documents = f"{len(store.document_ends):,} document(s)"
    say(f"{corpus.name}: {n_tokens:,} tokens in {documents}, with a vocabulary of {tokenizer.vocab_size:,}")
    return store


def _require_text(corpus: Corpus) -> None:
    size = 0
    for line in corpus:
        size += len(line.text)
        if size >= MIN_CHARACTERS:
            return
    DataError.require(size, f"{corpus.name} has no text: it is empty")
    raise DataError(f"{corpus.name} is too little text: {size} characters, where at least {MIN_CHARACTERS} are needed")


def prepare(sources: Sequence[Source], out: Path, options: PrepareOptions) -> TokenStore:
    corpus = open_source(sources, options)
    if not isinstance(corpus, Corpus):
        raise SettingsError(f"{sources[0]} is a prepared store already")
    if not is_store(out):
        require_unused(out)
    with claimed(out):
        tokenizer = load_tokenizer(options.tokenizer) if options.tokenizer else None
        source = f"{corpus.fingerprint()}/{vocabulary_of(options, tokenizer)}"
        if not is_store(out):
            require_unused(out)
            return write_store(corpus, out, source, options, tokenizer, DEFAULT_VOCAB_SIZE)
        store = TokenStore.open(out)
        StorageError.require(
            store.source == source,
            f"{out} already holds a store of other text or settings; choose another {arg('out')}, or remove it",
        )
        note(f"{out} is prepared already")
        return store
