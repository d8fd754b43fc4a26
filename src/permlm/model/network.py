"""The network: two streams through one stack of layers.

The content stream h starts from the token and sees what ranks no higher. The query stream g runs at the targets only;
it knows its position but not its token, and sees what ranks strictly lower.
"""

from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from permlm.errors import require
from permlm.model.attention import Kernel, QueryBiases
from permlm.model.batch import Batch
from permlm.model.cache import Cache, LayerCache
from permlm.model.config import NetworkConfig
from permlm.model.distance_keys import DistanceKeys
from permlm.model.dropout import dropout
from permlm.model.embeddings import AbsoluteEmbeddings, RelativeEmbeddings
from permlm.model.layer import Layer
from permlm.model.memory import Memory
from permlm.model.ranks import Places
from permlm.model.sight import Sight
from permlm.model.vocabulary import VocabularyHead

NO_HEAD = "this model has no language-model head: it is an encoder, which can embed text and be fine-tuned"


@dataclass(frozen=True)
class Output:
    content: Tensor | None  # [B, T, D]; None if the batch has targets, unless `with_content` asked for it
    query: Tensor | None  # [B, P, D]; None without targets
    memory: Memory | None = None  # for the next window, if memory was given


class Network(nn.Module):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config = config
        self.kernel: Kernel = None
        self.recompute_layers = False  # activation checkpointing
        self.embeddings = RelativeEmbeddings(config) if config.relative else AbsoluteEmbeddings(config)
        shared_biases = QueryBiases(config) if config.tied_biases else None
        self.layers = nn.ModuleList(Layer(config, shared_biases) for _ in range(config.n_layers))
        self.head = VocabularyHead(config) if config.lm_head else None
        self._distance_keys = DistanceKeys()
        initialise(self)

    @property
    def device(self) -> torch.device:
        return self.embeddings.tokens.weight.device

    def forward(self, batch: Batch, memory: Memory | None = None, *, with_content: bool = False) -> Output:
        content = batch.places()
        query = None if batch.targets is None else content.take(batch.targets)
        cache = self.open_cache(self._span(batch, memory), batch, memory)
        inputs: list[Tensor] | None = None if memory is None else []
        output, _ = self._streams(cache, batch.tokens, content, query, with_content, inputs=inputs)
        if memory is not None and inputs is not None:
            return replace(output, memory=memory.advance(torch.stack(inputs), batch))
        return output

    def logits(self, states: Tensor) -> Tensor:
        """Scores over the vocabulary, for states of any leading shape."""
        return self._head()(states, self.embeddings.tokens.weight)

    def loss(self, states_BPD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """The cross entropy of the labels, summed where `counted` is True."""
        return self._head().loss(states_BPD, self.embeddings.tokens.weight, labels_BP, counted_BP)

    def open_cache(self, span: int, batch: Batch | None = None, memory: Memory | None = None) -> Cache:
        """Start a cache for tokens that all lie within `span` positions, with the memory that `batch` sees."""
        reach, layers = 0, [LayerCache()] * len(self.layers)
        if self.config.relative:
            reach = span - 1 if self.config.clamp_len is None else torch.sym_min(span - 1, self.config.clamp_len)
            attentions = [layer.attention for layer in self._layers]
            layers = [LayerCache(distance_key=key) for key in self._distance_keys.of(attentions, reach, self._rate)]
        if batch is None or memory is None:
            return Cache(layers, None, reach)
        layers = [
            layer.attention.remember(states_BMD, past)
            for layer, states_BMD, past in zip(self._layers, memory.states, layers, strict=True)
        ]
        return Cache(layers, memory.places(batch), reach)

    def extend(self, cache: Cache, tokens_BT: Tensor, content: Places, query: Places | None) -> tuple[Output, Cache]:
        """Feed tokens that rank above all cached ones, and run the query stream at places that hold no token yet."""
        return self._streams(cache, tokens_BT, content, query, with_content=False, grow=True)

    def _streams(
        self,
        cache: Cache,
        tokens_BT: Tensor,
        content: Places,
        query: Places | None,
        with_content: bool,
        *,
        inputs: list[Tensor] | None = None,
        grow: bool = False,
    ) -> tuple[Output, Cache]:
        """Run the layers. `inputs` collects what each one read, and `grow` adds its keys and values to the cache."""
        n_tokens, rate = tokens_BT.shape[1], self._rate
        keys = content if cache.places is None else cache.places.then(content)
        look = partial(Sight, keys=keys, reach=cache.reach, n_heads=self.config.n_heads)

        # The streams lie end to end, so that each weight multiplies both at once.
        x_BQD, queries = self.embeddings.content(tokens_BT, content), content
        if query is not None:
            require(self.config.lm_head, NO_HEAD)
            query = query.strictly_earlier()
            x_BQD, queries = torch.cat([x_BQD, self.embeddings.query(query)], 1), content.then(query)
        x_BQD, sight = dropout(x_BQD, rate), look(queries, n_content=n_tokens)

        grown = []
        for layer, past in zip(self._layers, cache.layers, strict=True):
            content_BTD = x_BQD[:, :n_tokens]
            if inputs is not None:
                inputs.append(content_BTD.detach())
            if layer is self.layers[-1] and query is not None and not with_content:
                # Predictions come from g, which reads the last layer's input: its h would go unused.
                x_BQD, sight = x_BQD[:, n_tokens:].contiguous(), look(query, n_content=0)
            run = partial(checkpoint, layer, use_reentrant=False) if self.recompute_layers and self.training else layer
            x_BQD, seen = run(x_BQD, content_BTD, past, sight, self.kernel, rate)
            grown.append(seen if grow else past)

        if self.config.relative:
            x_BQD = dropout(x_BQD, rate)
        output = Output(
            content=x_BQD[:, :n_tokens] if query is None or with_content else None,
            query=None if query is None else x_BQD[:, sight.n_content :],
        )
        return output, Cache(grown, keys, cache.reach) if grow else cache

    def _span(self, batch: Batch, memory: Memory | None) -> int:
        """How many positions the batch and its memory cover."""
        span = batch.tokens.shape[1] if batch.positions is None else int(batch.positions.max()) + 1
        if not self.config.relative:
            require(memory is None and batch.backwards is None, "memory and reversed rows need relative positions")
            limit = self.config.max_positions
            require(span <= limit, f"this model has absolute positions for {limit} tokens, and was given more")
        return span + (0 if memory is None else len(memory))

    def _head(self) -> VocabularyHead:
        require(self.head is not None, NO_HEAD)
        assert self.head is not None
        return self.head

    @property
    def _layers(self) -> list[Layer]:
        return list(self.layers)  # type: ignore[arg-type]

    @property
    def _rate(self) -> float:
        return self.config.dropout if self.training else 0.0


def initialise(module: nn.Module) -> None:
    """As in XLNet and BERT: small normal weights, zero biases, and norms that change nothing."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name.endswith("norm.weight"):
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=0.02)
