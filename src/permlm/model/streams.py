"""Two streams through one stack of layers.

The content stream h starts from the token and sees what ranks no higher. The query stream g runs at the targets only;
it knows its position but not its token, and sees what ranks strictly lower.
"""

from typing import Any

import torch
from torch import Tensor, nn

from permlm.model.attention import QueryBiases
from permlm.model.cache import Past
from permlm.model.config import NetworkConfig
from permlm.model.embeddings import Embeddings
from permlm.model.layer import Layer
from permlm.model.layout import AttentionLayout
from permlm.model.output import Output
from permlm.model.parts import make_norm
from permlm.model.positions import sinusoids
from permlm.model.ranks import TokenIndex


class TwoStreamTransformer(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.embeddings = config, Embeddings(config)
        shared_biases = QueryBiases(config) if config.tied_biases else None
        self.layers: Any = nn.ModuleList(Layer(config, shared_biases, number) for number in range(config.n_layers))
        self.final_norm = make_norm(config, wanted=config.norm_first)
        self.dropout = nn.Dropout(config.dropout)
        self.output_dropout = nn.Dropout(config.dropout if config.output_dropout else 0.0)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def distance_keys(self, max_distance: int) -> list[Tensor]:
        """R W_r, as [N, R, H], for each layer."""
        like = next(self.parameters())
        sinusoids_RD = self.dropout(sinusoids(max_distance, self.config.width, like.device).to(like.dtype))
        return [layer.attention.heads(layer.attention.distance(sinusoids_RD)).contiguous() for layer in self.layers]

    def streams(
        self,
        tokens_BT: Tensor,
        content: TokenIndex,
        query: TokenIndex | None,
        past: Past,
        with_content: bool = False,
        with_states: bool = False,
        with_weights: bool = False,
    ) -> Output:
        """Run h at the tokens, and g where `query` says."""
        # The streams lie end to end, so that each weight multiplies both at once.
        n_tokens, keys = tokens_BT.shape[1], past.keys_with(content)
        x_BQD, queries = self.embeddings(tokens_BT, content), content
        if query is not None:
            query_BPD, query = self.embeddings.query(query.strictly_earlier(), keys, past.tokens_with(tokens_BT))
            x_BQD, queries = torch.cat([x_BQD, query_BPD], 1), content.then(query)
        layouts = AttentionLayout(queries, keys, past.max_distance, n_tokens, with_weights).for_layers(self.config)

        x_BQD, states, weights = self.dropout(x_BQD), [], []
        for layer, layer_past, layout in zip(self.layers, past.layers, layouts, strict=True):
            states += [x_BQD] if with_states else []
            content_BTD = x_BQD[:, :n_tokens].contiguous()
            if layer is self.layers[-1] and query is not None and not with_content:
                # Predictions come from g, which reads the last layer's input: its h would go unused.
                x_BQD, layout = x_BQD[:, n_tokens:].contiguous(), layout.without_content()
            x_BQD, weights_BNQK = layer(x_BQD, content_BTD, layer_past, layout)
            weights += [weights_BNQK] if with_weights else []
        x_BQD = self.output_dropout(self.final_norm(x_BQD))

        return Output(
            content=x_BQD[:, :n_tokens] if query is None or with_content else None,
            query=None if query is None else x_BQD[:, layout.n_content :],
            hidden_states=(*states, x_BQD) if with_states else None,
            attentions=tuple(weights) if with_weights else None,
        )
