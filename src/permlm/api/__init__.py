"""The public interface: strings in, answers out.

In the examples, `lm` is a tiny pretrained model, `classifier` a fine-tuned one, and the files named exist.
"""

from permlm.api.arguments import Texts
from permlm.api.document import Document
from permlm.api.files import Row, read_lines, write_fillings, write_predictions, write_scores, write_word_scores
from permlm.api.language_model import LanguageModel
from permlm.api.loading import load
from permlm.api.results import Results
from permlm.engine.modes import cancel_on
from permlm.model.batch import Batch
from permlm.model.memory import Memory

__all__ = [
    "Batch",
    "Document",
    "LanguageModel",
    "Memory",
    "Results",
    "Row",
    "Texts",
    "cancel_on",
    "load",
    "read_lines",
    "write_fillings",
    "write_predictions",
    "write_scores",
    "write_word_scores",
]
