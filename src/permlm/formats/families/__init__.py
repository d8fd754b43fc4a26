"""The families of pretrained models, each with its settings and the names of its weights."""

from permlm.formats.families.bert import Bert
from permlm.formats.families.distilbert import DistilBert
from permlm.formats.families.family import Family
from permlm.formats.families.gpt2 import Gpt2
from permlm.formats.families.llama import Llama
from permlm.formats.families.mistral import Mistral
from permlm.formats.families.modernbert import ModernBert
from permlm.formats.families.qwen import Qwen2, Qwen3
from permlm.formats.families.roberta import Roberta, XlmRoberta
from permlm.formats.families.xlnet import XLNet

FAMILIES: dict[str, Family] = {
    family.model_type: family()
    for family in (XLNet, Bert, Roberta, DistilBert, XlmRoberta, ModernBert, Gpt2, Llama, Mistral, Qwen2, Qwen3)
}
