"""Writing our tokenizers in transformers' format."""

import sys
import unicodedata
from pathlib import Path
from typing import Any

import tokenizers
from tokenizers import Regex, normalizers, pre_tokenizers, processors

from permlm.engine.model import Model
from permlm.errors import UnsupportedError
from permlm.formats.families import FAMILIES
from permlm.formats.tokenizer_config import CONFIG_FILE
from permlm.messages import note
from permlm.model.heads import HeadConfig
from permlm.storage import write_json
from permlm.text.json_tokenizer import JsonTokenizer
from permlm.text.no_tokenizer import NoTokenizer
from permlm.text.normalise import Rules
from permlm.text.scripts import UNSPACED_CHARACTER, WORD_CHARACTER
from permlm.text.spiece import SPACE, SentencePieceTokenizer
from permlm.text.templates import FIRST, SECOND, applied_by
from permlm.text.tokenizer import Tokenizer

_NEVER = -1e4  # the score of a piece that must not be chosen


def write_foreign_tokenizer(model: Model, folder: Path) -> None:
    """tokenizer.json with its configuration, for AutoTokenizer and for the tokenizers library alone."""
    tokenizer, config = model.tokenizer, model.network.config
    if isinstance(tokenizer, NoTokenizer):
        note("The model has no tokenizer, so none is written")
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
    # A head was trained on our padding, and a decoder with absolute positions would shift under any other.
    settings |= model.tokenizer_config | ({"padding_side": settings["padding_side"]} if model.head else {})
    if isinstance(tokenizer, SentencePieceTokenizer):
        backend = _from_sentencepiece(tokenizer)
        (folder / tokenizer.file_name).write_bytes(tokenizer.serialised())
        settings["permlm_rules"] = tokenizer.settings()["rules"]
    else:
        assert isinstance(tokenizer, JsonTokenizer)
        backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    if model.head is not None and tokenizer.spaces == "pieces":
        _keep_units_apart(backend, model.head.config)
    declared = applied_by(backend)
    if declared != tokenizer.templates and (segments or declared.tokens() != tokenizer.templates.tokens()):
        _apply_templates(backend, tokenizer)
    (folder / "tokenizer.json").write_text(backend.to_str(), encoding="utf-8")
    write_json(folder / CONFIG_FILE, settings)


def pad_token_id(model: Model) -> int:
    """A decoder's original pad token, if the settings that were kept for export name one; otherwise ours."""
    tokenizer, spelling = model.tokenizer, model.tokenizer_config.get("pad_token")
    own = tokenizer.backend.token_to_id(spelling) if spelling and isinstance(tokenizer, JsonTokenizer) else None
    return tokenizer.special.pad if own is None else own


def _apply_templates(backend: tokenizers.Tokenizer, tokenizer: Tokenizer) -> None:
    # The library splits a template at colons, so a token is named by its id.
    names = {FIRST: "$A", SECOND: "$B"}
    single, pair = ([f"{names.get(token, token)}:{n}" for token, n in template] for template in tokenizer.templates)
    tokens = sorted({token for template in tokenizer.templates.tokens() for token in template} - names.keys())
    named = [{"id": str(token), "ids": [token], "tokens": [tokenizer.piece(token)]} for token in tokens]
    template, earlier = processors.TemplateProcessing(single, pair, named), backend.post_processor
    trims_offsets = isinstance(earlier, processors.ByteLevel)
    backend.post_processor = processors.Sequence([earlier, template]) if trims_offsets else template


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
