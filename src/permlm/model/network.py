"""The network as its users call it: a batch and a memory go in, and states and the next memory come out."""

from dataclasses import replace

import torch
from torch import Tensor

from permlm.errors import UnsupportedError
from permlm.model.batch import Batch
from permlm.model.cache import KeyValues, Past
from permlm.model.config import NetworkConfig
from permlm.model.initialisation import initialise
from permlm.model.memory import Memory
from permlm.model.output import Output
from permlm.model.streams import TwoStreamTransformer
from permlm.model.vocabulary import VocabularyHead


class Network(TwoStreamTransformer):
    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config)
        self.head = VocabularyHead(config) if config.lm_head else None
        initialise(self)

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

    def past(self, span: int, batch: Batch, memory: Memory | None) -> Past:
        """What precedes tokens that lie within `span` positions: each layer's keys for distances and for memory."""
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

    def require_head(self) -> VocabularyHead:
        if self.head is None:
            raise UnsupportedError(
                "this model has no language-model head: it is an encoder, which can embed text and be fine-tuned"
            )
        return self.head
