"""One pass over the tokens that many texts start with."""

from dataclasses import replace

import torch
from torch import Tensor

from permlm.engine.model import Model
from permlm.model.batch import Batch
from permlm.model.cache import KeyValues, LayerCache, Past


class Prefix:
    """Its tokens rank below all that follow, so their keys and values do not depend on what follows."""

    def __init__(self, model: Model, row: Batch, longest: int) -> None:
        """`row` holds the prefix alone, and `longest` is the length of the longest text."""
        self.model, network, row = model, model.network, model.send(row)
        # A decoder predicts from the token before a target, so that token runs with the rest.
        self.length = row.tokens.shape[1] - model.objective.shift
        self.tokens_1T, self.index = row.tokens[:, : self.length], row.index()[:, : self.length]
        past = network.past(longest, row, None)
        self.cache, self.max_distance = [LayerCache(layer, self.length) for layer in past.layers], past.max_distance
        network.streams(self.tokens_1T, self.index, None, replace(past, layers=self.cache))

    def target_states(self, batch: Batch) -> Tensor:
        """As `Model.target_states`, for whole rows that start with the prefix and have all their targets after it."""
        batch, objective = self.model.send(batch), self.model.objective
        assert batch.targets is not None
        first_B = torch.zeros(len(batch.tokens), dtype=torch.long, device=batch.tokens.device)
        rows = (len(first_B), -1, -1, -1)
        layers = [
            KeyValues(layer.distance_key, layer.key.expand(rows), layer.value.expand(rows)) for layer in self.cache
        ]
        past = Past(layers, self.index[first_B], self.max_distance, self.tokens_1T[first_B])
        index = batch.index()[:, self.length :]
        index = replace(index, ranks=index.ranks + self.index.ranks.max())
        targets_BP = batch.targets - self.length - objective.shift
        query = index.take(targets_BP) if objective.uses_query_stream else None
        output = self.model.network.streams(batch.tokens[:, self.length :], index, query, past)
        if output.query is not None:
            return output.query
        assert output.content is not None
        return output.content.take_along_dim(targets_BP[:, :, None], 1)
