"""The families of pretrained models: one file for each, with its settings and the names of its weights."""

from permlm.formats.families.bert import Bert
from permlm.formats.families.distilbert import DistilBert
from permlm.formats.families.family import Family
from permlm.formats.families.roberta import Roberta
from permlm.formats.families.xlnet import XLNet

FAMILIES: dict[str, Family] = {family.model_type: family() for family in (XLNet, Bert, Roberta, DistilBert)}
