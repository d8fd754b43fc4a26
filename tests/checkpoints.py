"""Small random checkpoints of every family, as transformers saves them."""

import json

import torch
import transformers as hf
from helpers import REFERENCE
from tokenizers.pre_tokenizers import ByteLevel

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "the", "cat", "milk", "drink", "##s", ".", "北", "京"]
BERT = {"vocab_size": 300, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 20}
IDS = {"pad_token_id": 0, "bos_token_id": 2, "cls_token_id": 2, "eos_token_id": 3, "sep_token_id": 3}
ENDS = {"bos_token_id": 0, "eos_token_id": 0}
LLAMA = BERT | ENDS | {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 40}
CONFIGS = {
    "bert": lambda **more: hf.BertConfig(**BERT, max_position_embeddings=40, **more),
    "roberta": lambda **more: hf.RobertaConfig(
        **BERT, max_position_embeddings=42, type_vocab_size=1, layer_norm_eps=1e-5, **more
    ),
    "distilbert": lambda **more: hf.DistilBertConfig(
        vocab_size=300, dim=16, n_layers=2, n_heads=2, hidden_dim=20, max_position_embeddings=40, **more
    ),
    "xlnet": lambda **more: hf.XLNetConfig(
        vocab_size=500, d_model=16, n_layer=2, n_head=2, d_inner=20, clamp_len=3, **more
    ),
    "xlm-roberta": lambda **more: hf.XLMRobertaConfig(**BERT, max_position_embeddings=42, type_vocab_size=1, **more),
    "modernbert": lambda **more: hf.ModernBertConfig(
        **BERT | {"num_hidden_layers": 3} | IDS, max_position_embeddings=40, local_attention=6, **more
    ),
    "gpt2": lambda **more: hf.GPT2Config(
        vocab_size=300, n_embd=16, n_layer=2, n_head=2, n_positions=40, **ENDS, **more
    ),
    "llama": lambda **more: hf.LlamaConfig(**LLAMA | {"tie_word_embeddings": True, "head_dim": 6} | more),
    "mistral": lambda **more: hf.MistralConfig(**LLAMA | {"sliding_window": 5} | more),
    "qwen2": lambda **more: hf.Qwen2Config(
        **LLAMA, use_sliding_window=True, sliding_window=4, max_window_layers=1, **more
    ),
    "qwen3": lambda **more: hf.Qwen3Config(**LLAMA | {"head_dim": 8} | more),
}
DECODERS = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
MASKED = ["bert", "roberta", "distilbert", "xlm-roberta", "modernbert"]
TEXT = "the cat drinks milk."


def edit(path, **changes):
    """Change a JSON file's settings, or start the file."""
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def saved(folder, family, kind, **more):
    """A random model and a tokenizer, as transformers saves them."""
    torch.manual_seed(0)
    model = kind.from_config(CONFIGS[family](initializer_range=0.3, **more)).eval()
    for name, weight in model.named_parameters():
        if name.endswith("bias"):
            weight.data.normal_(std=0.3)
        elif weight.ndim == 1:
            weight.data.normal_(1.0, 0.2)
    model.save_pretrained(folder)
    if family == "xlnet":
        tokenizer = hf.AutoTokenizer.from_pretrained(REFERENCE / "hf-checkpoint")
    elif family in DECODERS:
        pieces = ["<|endoftext|>", *sorted(ByteLevel.alphabet()), "Ġc", "Ġm"]
        tokenizer = hf.GPT2Tokenizer({piece: i for i, piece in enumerate(pieces)}, [("Ġ", "c"), ("Ġ", "m")])
    elif family.endswith("roberta"):
        pieces = ["<s>", "<pad>", "</s>", "<unk>", "<mask>", *sorted(ByteLevel.alphabet()), "Ġc", "Ġm"]
        tokenizer = hf.RobertaTokenizer({piece: i for i, piece in enumerate(pieces)}, [("Ġ", "c"), ("Ġ", "m")])
    else:
        tokenizer = (hf.BertTokenizer if family == "bert" else hf.DistilBertTokenizer)(
            {w: i for i, w in enumerate(WORDS)}
        )
    tokenizer.save_pretrained(folder)
    return model, tokenizer


def language_model(folder, family, **more):
    return saved(folder, family, hf.AutoModelForMaskedLM if family in MASKED else hf.AutoModelForCausalLM, **more)
