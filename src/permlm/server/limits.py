"""How much one request may ask for, and how a request's body is checked."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from permlm.server.replies import Refusal

MAX_BODY_BYTES = 2**21
MAX_TEXTS = 2048
MAX_CHARACTERS = 200_000
# These jobs take many passes for each text.
MAX_SEARCHED_TEXTS, MAX_SEARCHED_CHARACTERS = 64, 20_000

Texts = Annotated[list[str], Field(max_length=MAX_TEXTS)]
Terms = (
    Annotated[str, Field(max_length=200)]
    | Annotated[list[Annotated[str, Field(max_length=200)]], Field(max_length=2048)]
)
NewTokens = Annotated[int, Field(ge=0, le=2048)]


class Body(BaseModel):
    """An unknown field is refused, and so is a value of another type. Null counts as not given."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    model: str | None = Field(None, description="One that the server was started with. Default: the first that can.")

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"model", "texts", "text"})


def n_characters(value: object) -> int:
    if isinstance(value, dict | list):
        return sum(map(n_characters, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def check_size(n_texts: int, size: int, is_search: bool) -> None:
    limits = (MAX_SEARCHED_TEXTS, MAX_SEARCHED_CHARACTERS) if is_search else (MAX_TEXTS, MAX_CHARACTERS)
    for count, limit, noun in zip((n_texts, size), limits, ("texts", "characters"), strict=True):
        if count > limit:
            raise Refusal(413, f"this request has {count:,} {noun}, and the limit is {limit:,}; send it in parts")
