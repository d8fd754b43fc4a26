"""XLM-R as transformers stores it: RoBERTa under another name, with a multilingual vocabulary."""

from permlm.formats.families.roberta import Roberta


class XlmRoberta(Roberta):
    model_type = "xlm-roberta"
    tokenizer_class = "XLMRobertaTokenizer"
    class_prefix = "XLMRoberta"
    lm_class = "XLMRobertaForMaskedLM"
