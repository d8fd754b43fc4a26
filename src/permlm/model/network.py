"""The network, from tokens to loss: two streams through one stack of layers.

The content stream h starts from the token, and sees the tokens that rank no higher. The query stream g runs at the
targets only. It knows its position but not its token, and sees the tokens that rank strictly lower.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from permlm.errors import UnsupportedError
from permlm.model.attention import Attention, AttentionLayout, QueryBiases, sinusoids
from permlm.model.batch import Batch
from permlm.model.cache import KeyValues, Past
from permlm.model.config import ACTIVATIONS, NetworkConfig, make_norm
from permlm.model.memory import Memory
from permlm.model.ranks import TokenIndex, visible


@dataclass(frozen=True)
class Output:
    content: Tensor | None  # [B, T, D]; None if the batch has targets, unless `with_content` asked for it
    query: Tensor | None  # [B, P, D]; None without targets
    memory: Memory | None = None  # for the next window, if memory was given
    hidden_states: tuple[Tensor, ...] | None = None  # [B, T + P, D]: each layer's input, and then the result
    attentions: tuple[Tensor, ...] | None = None  # [B, N, T + P, M + T] for each layer, before dropout


class Network(nn.Module):
    """A batch and a memory go in, and states and the next memory come out."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, self.embeddings = config, Embeddings(config)
        shared_biases = QueryBiases(config) if config.tied_biases else None
        self.layers: Any = nn.ModuleList(Layer(config, shared_biases, number) for number in range(config.n_layers))
        self.final_norm = make_norm(config, wanted=config.norm_first)
        self.dropout = nn.Dropout(config.dropout)
        self.output_dropout = nn.Dropout(config.dropout if config.output_dropout else 0.0)
        self.head = VocabularyHead(config) if config.lm_head else None
        initialise(self)

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    def forward(
        self,
        batch: Batch,
        memory: Memory | None = None,
        *,
        with_content: bool = False,
        output_hidden_states: bool = False,
        output_attentions: bool = False,
    ) -> Output:
        """Run the content stream, and the query stream at the batch's targets.

        Args:
            batch: The tokens, and who may see whom.
            memory: Of the text before. The output then has the memory for the text after.
            with_content: Give `content` even if the batch has targets, at the cost of most of a layer.
            output_hidden_states: Give `hidden_states`: each layer's input and then the result, as [B, T + P, D].
                The T tokens' content stream comes first, and then the P targets' query stream.
            output_attentions: Give `attentions`: each layer's weights before dropout, as [B, N, T + P, M + T].
                The M slots of memory come first among the keys.

        Example:
            >>> output = lm.network(permlm.Batch(torch.tensor([[11, 12, 13]])), output_attentions=True)
            >>> output.content.shape, output.attentions[0].shape
            (torch.Size([1, 3, 128]), torch.Size([1, 4, 3, 3]))
        """
        batch = batch.standardised(self.config.causal)
        content, query = batch.index(), None
        if batch.targets is not None:
            self.require_head()
            query = content.take(batch.targets)
        past = self.past(batch.span(), batch, memory)
        with_content = with_content or output_hidden_states or output_attentions
        with_states = output_hidden_states or memory is not None
        output = self.streams(batch.tokens, content, query, past, with_content, with_states, output_attentions)
        if memory is None or output.hidden_states is None:
            return output
        memory = memory.advance(output.hidden_states[:-1], batch)
        return replace(output, memory=memory, hidden_states=output.hidden_states if output_hidden_states else None)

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
        # The two streams are concatenated along the tokens, so that each weight multiplies both at once.
        n_tokens, keys = tokens_BT.shape[1], past.keys_with(content)
        x_BQD, queries = self.embeddings(tokens_BT, content), content
        if query is not None:
            query_BPD, query = self.embeddings.query(query.strictly_earlier(), keys, past.tokens_with(tokens_BT))
            x_BQD, queries = torch.cat([x_BQD, query_BPD], 1), content.then(query)
        layouts = AttentionLayout(queries, keys, past.max_distance, n_tokens, with_weights).for_layers(self.config)

        x_BQD, states, weights, last = self.dropout(x_BQD), [], [], self.layers[-1]
        for layer, layer_past, layout in zip(self.layers, past.layers, layouts, strict=True):
            states += [x_BQD] if with_states else []
            content_BTD = x_BQD[:, :n_tokens].contiguous()
            if layer is last and query is not None and not with_content:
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

    def past(self, span: int, batch: Batch, memory: Memory | None) -> Past:
        """Each layer's keys that do not come from the batch: the memory's, and those for distances within `span`."""
        config = self.config
        if not config.relative:
            if memory is not None or batch.backwards is not None:
                raise UnsupportedError("memory and reversed rows need relative positions")
            if span > config.max_positions:
                limit = f"{config.positions} positions for {config.max_positions} tokens"
                raise UnsupportedError(f"this model has {limit}, and was given more")
            return Past([KeyValues()] * config.n_layers, None, 0)
        max_distance = span - 1 + (0 if memory is None else len(memory))
        if config.clamp_len is not None:
            max_distance = torch.sym_min(max_distance, config.clamp_len)
        layers = [KeyValues(key_NRH) for key_NRH in self.distance_keys(max_distance)]
        if memory is None:
            return Past(layers, None, max_distance)
        for past, layer, states_BMD in zip(layers, self.layers, memory.states, strict=True):
            past.key, past.value = layer.attention.keys_and_values(states_BMD)
        return Past(layers, memory.index(batch), max_distance)

    def distance_keys(self, max_distance: int) -> list[Tensor]:
        """R W_r, as [N, R, H], for each layer."""
        like = next(self.parameters())
        sinusoids_RD = self.dropout(sinusoids(max_distance, self.config.width, like.device).to(like.dtype))
        return [layer.attention.heads(layer.attention.distance(sinusoids_RD)).contiguous() for layer in self.layers]

    def logits(self, states: Tensor) -> Tensor:
        """Scores over the vocabulary.

        Args:
            states: [..., D], such as an output's `query`.

        Example:
            >>> lm.network.logits(torch.zeros(2, 128)).shape == (2, lm.network.config.vocab_size)
            True
        """
        return self.require_head()(states, self.embeddings.tokens.weight)

    def loss(self, states_BPD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        return self.require_head().loss(states_BPD, self.embeddings.tokens.weight, labels_BP, counted_BP)

    def require_head(self) -> "VocabularyHead":
        if self.head is None:
            raise UnsupportedError(
                "this model has no language-model head: it is an encoder, which can embed text and be fine-tuned"
            )
        return self.head


class Embeddings(nn.Module):
    """Where the two streams start: h from the token, and g from something that does not know the token."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.tokens = nn.Embedding(config.vocab_size, width)
        self.positions = nn.Embedding(config.max_positions, width) if config.positions == "absolute" else None
        has_table = config.segments == "absolute" and config.n_segments
        self.segments = nn.Embedding(config.n_segments, width) if has_table else None
        self.norm = make_norm(config, wanted=config.embedding_norm)
        if config.lm_head and config.query_start != "mask":
            self.query_start = nn.Parameter(torch.empty(width))  # w

    def forward(self, tokens_BT: Tensor, index: TokenIndex) -> Tensor:
        return self._placed(self.tokens(tokens_BT), index)

    def query(self, query: TokenIndex, keys: TokenIndex, tokens_BK: Tensor) -> tuple[Tensor, TokenIndex]:
        """The first states of g, and the ranks and positions that it attends from."""
        if self.config.query_start == "mask":
            return self(torch.full_like(query.ranks, self.config.mask_id), query), query
        x_BPD = self.query_start.expand(*query.ranks.shape, -1)
        if self.config.query_start == "left":
            query, found_BP, left_BP = left_neighbours(query, keys, tokens_BK)
            x_BPD = self.tokens(left_BP).where(found_BP[..., None], x_BPD)
        return self._placed(x_BPD, query), query

    def _placed(self, x_BTD: Tensor, index: TokenIndex) -> Tensor:
        """XLNet adds nothing here: its positions and segments enter in attention."""
        if self.segments is not None:
            x_BTD = x_BTD + self.segments(torch.zeros_like(index.ranks) if index.segments is None else index.segments)
        if self.positions is not None:
            x_BTD = x_BTD + self.positions(index.positions.clamp(min=0))  # left padding lies below 0
        return self.norm(x_BTD)


def left_neighbours(query: TokenIndex, keys: TokenIndex, tokens_BK: Tensor) -> tuple[TokenIndex, Tensor, Tensor]:
    """For a converted decoder: each query moved one position left, whether it may see a token there, and that token.

    A query that starts as that token computes the decoder's own state there, so left-to-right results are unchanged.
    """
    query = replace(query, positions=query.positions - 1)
    is_left_BPK = visible(query, keys, window=0)
    return query, is_left_BPK.any(2), tokens_BK.gather(1, is_left_BPK.byte().argmax(2))


class Layer(nn.Module):
    """Attention, then a feed-forward block. Each is added to its input, with a norm after or before."""

    def __init__(self, config: NetworkConfig, shared_biases: QueryBiases | None, number: int) -> None:
        super().__init__()
        self.config, self.attention = config, Attention(config, shared_biases)
        self.attention_norm = make_norm(config, wanted=number > 0 or not (config.norm_first and config.embedding_norm))
        self.expand = nn.Linear(config.width, config.ff_width, bias=config.ff_bias)
        self.gate = nn.Linear(config.width, config.ff_width, bias=config.ff_bias) if config.gated else None
        self.activation = ACTIVATIONS[config.activation]()
        self.activation_dropout = nn.Dropout(config.dropout if config.activation_dropout else 0.0)
        self.contract = nn.Linear(config.ff_width, config.width, bias=config.ff_bias)
        self.output_norm, self.dropout = make_norm(config), nn.Dropout(config.dropout)

    def forward(
        self, x_BQD: Tensor, content_BTD: Tensor, past: KeyValues, layout: AttentionLayout
    ) -> tuple[Tensor, Tensor | None]:
        """Update `x`, the states of either stream or both: they share the weights, and differ in what they see."""
        if self.config.norm_first:
            update_BQD, weights = self.attention(
                self.attention_norm(x_BQD), self.attention_norm(content_BTD), past, layout
            )
            x_BQD = x_BQD + self.dropout(update_BQD)
            return x_BQD + self.feed_forward(self.output_norm(x_BQD)), weights
        update_BQD, weights = self.attention(x_BQD, content_BTD, past, layout)
        x_BQD = self.add_and_norm(x_BQD, self.dropout(update_BQD), self.attention_norm)
        return self.add_and_norm(x_BQD, self.feed_forward(x_BQD), self.output_norm), weights

    def feed_forward(self, x_BQD: Tensor) -> Tensor:
        return self.dropout(self.contract(self.activation_dropout(self.activations(x_BQD))))

    def activations(self, x_BQD: Tensor) -> Tensor:
        if self.gate is None:
            return self.activation(self.expand(x_BQD))
        return self.activation(self.gate(x_BQD)) * self.expand(x_BQD)

    def add_and_norm(self, x_BQD: Tensor, update_BQD: Tensor, norm: nn.Module) -> Tensor:
        return norm(x_BQD + update_BQD)


class Transform(nn.Module):
    """The linear layer, activation and norm that BERT's heads start with. Unless `wanted`, it does nothing."""

    def __init__(self, config: NetworkConfig, wanted: bool) -> None:
        super().__init__()
        self.transforms = wanted
        if wanted:
            self.transform = nn.Linear(config.width, config.width, bias=config.head_transform_bias)
            self.activation, self.norm = ACTIVATIONS[config.activation](), make_norm(config)

    def features(self, states: Tensor) -> Tensor:
        return self.norm(self.activation(self.transform(states))) if self.transforms else states


class VocabularyHead(Transform):
    """From states to logits and the loss. The output matrix is the token embedding, unless it is untied."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, config.head_transform)
        self.bias = nn.Parameter(torch.empty(config.vocab_size)) if config.head_bias else None
        self.output = None if config.tied_output else nn.Linear(config.width, config.vocab_size, bias=False)

    def forward(self, states: Tensor, embedding_VD: Tensor) -> Tensor:
        if self.output is None:
            return F.linear(self.features(states), embedding_VD, self.bias)
        logits = self.output(self.features(states))
        return logits if self.bias is None else logits + self.bias

    def loss(self, states_BPD: Tensor, embedding_VD: Tensor, labels_BP: Tensor, counted_BP: Tensor) -> Tensor:
        """The cross entropy, summed over the counted targets."""
        logits_PV = self(states_BPD.flatten(0, 1), embedding_VD)
        logits_PV = logits_PV.to(torch.promote_types(logits_PV.dtype, torch.float32))
        return (F.cross_entropy(logits_PV, labels_BP.flatten(), reduction="none") * counted_BP.flatten()).sum()


def initialise(module: nn.Module) -> None:
    """As in XLNet and BERT: small normal weights, zero biases, and norms that change nothing."""
    for name, parameter in module.named_parameters():
        if name.endswith("bias"):
            nn.init.zeros_(parameter)
        elif name.endswith("norm.weight"):
            nn.init.ones_(parameter)
        else:
            nn.init.normal_(parameter, std=0.02)
