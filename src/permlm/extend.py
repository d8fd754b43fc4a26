"""The classes that your own objective or task extends. docs/extending.md has an example of each."""

from permlm.model.objectives import Clm, Mlm, Plm, Sample
from permlm.tasks.choice import Choice
from permlm.tasks.classify import Classify
from permlm.tasks.multilabel import Multilabel
from permlm.tasks.qa import Qa
from permlm.tasks.regress import Regress
from permlm.tasks.tag import Tag

__all__ = ["Choice", "Classify", "Clm", "Mlm", "Multilabel", "Plm", "Qa", "Regress", "Sample", "Tag"]
