"""Who asks and who can answer, worked out once for all layers of a kind."""

from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from permlm.model.config import NetworkConfig
from permlm.model.ranks import TokenIndex, visible
from permlm.model.rotary import rotation


@dataclass(frozen=True, eq=False)
class AttentionLayout:
    queries: TokenIndex
    keys: TokenIndex
    max_distance: int
    n_content: int  # so many queries are the content stream's, and the rest the query stream's
    need_weights: bool = False
    window: int | None = None  # the longest distance that is seen
    query_rotation: Tensor | None = None
    key_rotation: Tensor | None = None  # of the keys that are new

    def visible(self) -> Tensor:
        """[B, 1, Q, K]."""
        return visible(self.queries, self.keys, self.window)[:, None]

    def for_layers(self, config: NetworkConfig) -> list[Self]:
        far = near = self._rotated(config, config.rotary_base)
        if config.local_layers:
            near = replace(
                self._rotated(config, config.local_rotary_base or config.rotary_base), window=config.local_window
            )
        return [near if number in config.local_layers else far for number in range(config.n_layers)]

    def _rotated(self, config: NetworkConfig, base: float) -> Self:
        if config.positions != "rotary":
            return self
        turns = rotation(self.queries.positions, config.head_width, base)
        return replace(self, query_rotation=turns, key_rotation=turns[..., : self.n_content, :])

    def without_content(self) -> Self:
        """For the query stream alone."""
        turns = None if self.query_rotation is None else self.query_rotation[..., self.n_content :, :]
        return replace(self, queries=self.queries[:, self.n_content :], n_content=0, query_rotation=turns)
