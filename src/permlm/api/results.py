"""Many results, as a list that a notebook can show and pandas can take."""

from typing import Any, TypeVar

from permlm.api.files import word_rows
from permlm.errors import import_extra
from permlm.notebook import columns_of, results_html

T = TypeVar("T")


class Results(list[T]):
    """The list that `score`, `pairs`, `fill`, `correct` and `predict` give. It can also be made of a file's rows."""

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Results(found) if isinstance(index, slice) else found

    def to_frame(self, per_word: bool = False) -> Any:
        """A pandas DataFrame with one row for each result. A file's rows keep their columns.

        Args:
            per_word: One row for each word, of scores that were made with `per_word`.

        Example:
            >>> permlm.Results(lm.score_file("sentences.txt")).to_frame()["n_unknown"].tolist()
            [0, 0]
        """
        return import_extra("pandas", "pandas").DataFrame(
            list(word_rows(self._flat()) if per_word else map(columns_of, self._flat()))
        )

    def _flat(self) -> list[Any]:
        """The fillings of several texts come as a list for each."""
        return [result for entry in self for result in (entry if isinstance(entry, list) else [entry])]

    def _repr_html_(self) -> str:
        return results_html(self._flat())
