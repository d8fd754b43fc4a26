"""The tokenizers of transformers' folders: reading them, and writing ours in their format."""

import base64
import sys
import unicodedata
from pathlib import Path
from typing import Any

import sentencepiece
import tokenizers
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tokenizers import Regex, normalizers, pre_tokenizers

from permlm.console import say
from permlm.errors import FormatError, UnsupportedError
from permlm.formats.added_tokens import added_tokens, as_configured, with_added_tokens, with_pieces
from permlm.formats.families import FAMILIES
from permlm.formats.families.family import Family
from permlm.formats.files import Folder
from permlm.model.heads import HeadConfig
from permlm.runtime.model import Model
from permlm.storage import fields_of, read_bytes, read_json, write_json
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.scripts import UNSPACED_CHARACTER, WORD_CHARACTER
from permlm.text.spiece import SPACE, Piece, SentencePieceTokenizer
from permlm.text.tokenizer import XLNET_SPECIALS, Tokenizer

_NEVER = -1e4  # the score of a piece that must not be chosen


def read_foreign_tokenizer(files: Folder, family: Family, config: dict[str, Any]) -> Tokenizer:
    settings = files.settings("tokenizer_config.json") or {}
    if family.model_type == "xlnet" or "permlm_rules" in settings:
        path = files.first("spiece.model", "tokenizer.json")
        if path is None:
            return NoTokenizer(files)
        if path.name == "spiece.model" or is_xlnet_json(path):
            tokenizer = read_xlnet_tokenizer(path, settings)
            added = added_tokens(files, settings, config, tokenizer.vocab_size)
            return with_pieces(tokenizer, [token["content"] for token in added], files)
    path = files.need("tokenizer.json", "vocab.txt", "vocab.json")
    if path.name == "tokenizer.json":
        definition = read_bytes(path)
    else:
        definition = with_added_tokens(_from_vocabulary(files, path, settings), files, settings, config)
    if not family.architecture.get("causal"):
        return JsonTokenizer(as_configured(definition, settings), path)
    plain = JsonTokenizer(definition, path)

    def named(role: str) -> str | None:
        """By the tokenizer's settings, or else by the model's."""
        name, token = settings.get(f"{role}_token"), config.get(f"{role}_token_id")
        name, token = (
            name.get("content") if isinstance(name, dict) else name,
            token[0] if isinstance(token, list) else token,
        )
        return name or (plain.piece(token) if isinstance(token, int) and 0 <= token < plain.vocab_size else None)

    end = named("eos") or "<|endoftext|>"
    return JsonTokenizer(definition, path, (named("bos") or end, end))


def _from_vocabulary(files: Folder, path: Path, settings: dict[str, Any]) -> bytes:
    """Older folders have no tokenizer.json."""
    merges = files.need("merges.txt") if path.name == "vocab.json" else None
    try:
        if merges:
            built = tokenizers.ByteLevelBPETokenizer(str(path), str(merges), trim_offsets=True)
        else:
            lower, strip_accents = settings.get("do_lower_case", True), settings.get("strip_accents")
            built = tokenizers.BertWordPieceTokenizer(str(path), lowercase=lower, strip_accents=strip_accents)
    except Exception as error:  # the library raises nothing more specific
        raise FormatError(f"{path} is not a valid vocabulary: {error}") from error
    return built.to_str().encode()


def is_xlnet_json(path: Path) -> bool:
    model = read_json(path).get("model")
    pieces = model.get("vocab") if isinstance(model, dict) else None
    return isinstance(pieces, list) and [entry[:1] for entry in pieces[:9]] == [[name] for name in XLNET_SPECIALS]


def read_xlnet_tokenizer(path: Path, settings: dict[str, Any]) -> SentencePieceTokenizer:
    """From spiece.model, or from the tokenizer.json that is all that newer transformers versions save."""
    with fields_of(path.with_name("tokenizer_config.json")):
        authors = Rules(True, bool(settings.get("keep_accents")), bool(settings.get("do_lower_case")))
        rules = Rules(**settings["permlm_rules"]) if "permlm_rules" in settings else authors
    if path.suffix != ".json":
        return SentencePieceTokenizer(read_bytes(path), rules, path)
    content, proto = read_json(path), ModelProto()
    with fields_of(path):
        for index, (piece, score) in enumerate(content["model"]["vocab"]):
            ordinary = Piece.NORMAL if score else Piece.USER_DEFINED
            kind = Piece.UNKNOWN if index == 0 else Piece.CONTROL if index < XLNET_SPECIALS.index("<eop>") else ordinary
            proto.pieces.add(piece=piece, score=score, type=kind)
        added = [token["content"] for token in content.get("added_tokens", []) if token["id"] >= len(proto.pieces)]
        proto.normalizer_spec.name = "identity"
        for step in (content.get("normalizer") or {}).get("normalizers", []):
            if step["type"] == "Precompiled":
                proto.normalizer_spec.precompiled_charsmap = base64.b64decode(step["precompiled_charsmap"])
    if rules.xlnet and not proto.normalizer_spec.precompiled_charsmap:
        spec = sentencepiece.SentencePieceNormalizer(rule_name="nmt_nfkc").serialized_normalizer_spec()
        proto.normalizer_spec.precompiled_charsmap = type(proto.normalizer_spec).FromString(spec).precompiled_charsmap
    return with_pieces(SentencePieceTokenizer(proto.SerializeToString(), rules, path), added, path)


def write_foreign_tokenizer(model: Model, folder: Path) -> None:
    """tokenizer.json with its configuration, for AutoTokenizer and for the tokenizers library alone."""
    tokenizer, config = model.tokenizer, model.network.config
    if isinstance(tokenizer, NoTokenizer):
        say("The model has no tokenizer, so none is written")
        return
    special, name, segments = tokenizer.special, tokenizer.piece, config.has_segments
    settings: dict[str, Any] = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", *["token_type_ids"] * segments, "attention_mask"],
        "padding_side": "left" if FAMILIES[config.family].pads_left and special.layout == "xlnet" else "right",
    }
    roles = {"bos": special.cls, "eos": special.sep, "pad": special.pad}
    if special.layout != "decoder":
        roles = {role: getattr(special, role) for role in ("cls", "sep", "pad", "mask")}
    settings |= {f"{role}_token": name(token) for role, token in roles.items()}
    settings |= {} if special.unknown is None else {"unk_token": name(special.unknown)}
    settings |= {"model_max_length": config.position_limit} if config.position_limit else {}
    if isinstance(tokenizer, SentencePieceTokenizer):
        backend = _from_sentencepiece(tokenizer)
        (folder / tokenizer.file_name).write_bytes(tokenizer.serialised())
        settings["permlm_rules"] = tokenizer.settings()["rules"]
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if model.head is not None and tokenizer.spaces == "pieces":
        _keep_units_apart(backend, model.head.config)
    cls, sep = name(special.cls), name(special.sep)
    templates = {
        "xlnet": (f"$A:0 {sep}:0 {cls}:2", f"$A:0 {sep}:0 $B:1 {sep}:1 {cls}:2"),
        "bert": (f"{cls} $A {sep}", f"{cls} $A {sep} $B:1 {sep}:1"),
        "roberta": (f"{cls} $A {sep}", f"{cls} $A {sep} {sep} $B {sep}"),
    }
    if special.layout in templates and (backend.post_processor is None or special.layout == "xlnet"):
        (single, pair), named = templates[special.layout], [(cls, special.cls), (sep, special.sep)]
        backend.post_processor = tokenizers.processors.TemplateProcessing(single, pair, named)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    write_json(folder / "tokenizer_config.json", settings)


def _keep_units_apart(backend: tokenizers.Tokenizer, head: HeadConfig) -> None:
    """Make the tokenizer split text as the task's training did."""
    if head.kind == "token":  # it is given one word at a time, and only those of spaced scripts start with a space
        spaced = [
            normalizers.Strip(),
            normalizers.Prepend(" "),
            normalizers.Replace(Regex(f"^ (?!{WORD_CHARACTER})"), ""),
        ]
        backend.normalizer = normalizers.Sequence([*filter(None, [backend.normalizer]), *spaced])
    elif head.settings.get("characters_apart"):
        apart = pre_tokenizers.Split(Regex(f"{SPACE}?{UNSPACED_CHARACTER}"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([backend.pre_tokenizer, apart])


def _from_sentencepiece(tokenizer: SentencePieceTokenizer) -> tokenizers.Tokenizer:
    proto, spec = tokenizer.proto, tokenizer.proto.normalizer_spec
    is_unigram = proto.trainer_spec.model_type == proto.trainer_spec.UNIGRAM
    UnsupportedError.require(
        is_unigram, "only SentencePiece's unigram models can be written as tokenizer.json, and this is not one"
    )
    split_again = tokenizer.split_again
    pieces = [(entry.piece, _NEVER if i in split_again else entry.score) for i, entry in enumerate(proto.pieces)]
    model = tokenizers.models.Unigram(pieces, tokenizer.special.unknown, proto.trainer_spec.byte_fallback)
    backend = tokenizers.Tokenizer(model)
    steps = _normalisers(tokenizer.rules)
    steps += [normalizers.Precompiled(spec.precompiled_charsmap)] if spec.precompiled_charsmap else []
    steps += [normalizers.Replace(Regex(" {2,}"), " "), normalizers.Strip()]
    backend.normalizer = normalizers.Sequence(steps + [normalizers.Prepend(" ")] * spec.add_dummy_prefix)
    backend.pre_tokenizer = spaces = pre_tokenizers.Metaspace(prepend_scheme="never", split=False)
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="always" if spec.add_dummy_prefix else "never")
    backend.add_special_tokens([tokenizer.piece(token) for token in sorted(tokenizer.special.all)])
    if split_again and (exceptions := _number_exceptions(tokenizer, backend)):
        backend.pre_tokenizer = pre_tokenizers.Sequence([spaces, pre_tokenizers.Split(Regex(exceptions), "isolated")])
    return backend


def _normalisers(rules: Rules) -> list[normalizers.Normalizer]:
    steps: list[normalizers.Normalizer] = [normalizers.Replace(Regex(r"[\s\x1c-\x1f]+"), " ")]
    steps += [normalizers.Replace(Regex("``|''"), '"')] * rules.xlnet
    if rules.keep_accents:
        steps.append(normalizers.NFC())
    else:
        # The library's own StripAccents also removes the vowel signs of Hindi and Thai.
        combining = "".join(chr(code) for code in range(sys.maxunicode) if unicodedata.combining(chr(code)))
        steps += [normalizers.NFKD(), normalizers.Replace(Regex(f"[{combining}]"), "")]
    final_sigma = normalizers.Replace(Regex(r"(?<=\p{L})Σ(?!\p{L})"), "ς")
    return steps + [final_sigma, normalizers.Lowercase()] * rules.lower


def _number_exceptions(tokenizer: Tokenizer, backend: tokenizers.Tokenizer) -> str:
    """The authors' digit-comma rule acts after the pieces are chosen, where tokenizer.json has no step.

    So each number of up to four digits that it would split differently gets a pattern that cuts out our pieces.
    """
    texts = [f"{number}," for number in range(10_000)]
    theirs, patterns = backend.encode_batch_fast(texts, add_special_tokens=False), []
    for ours, other in zip(tokenizer.encode_batch(texts), theirs, strict=True):
        pieces = [tokenizer.piece(token) for token in ours]
        for cut in range(1, len(pieces)) if ours != other.ids else []:
            patterns.append(f"(?<={''.join(pieces[:cut])}){pieces[cut]}(?={''.join(pieces[cut + 1 :])}(?:{SPACE}|$))")
    return f"(?=[0-9]*,)(?:{'|'.join(patterns)})" if patterns else ""
