"""The two ends of a model: the embedding and the head."""

from dataclasses import dataclass, field, replace

from search.plan.model.param import EvenRows, Param, Stored
from search.plan.model.sublayers import Norm

# The vocabulary is split, and sampled, in blocks of this many tokens under every plan.
VOCAB_BLOCK = 128
LM_HEAD, SCORE_HEAD = "lm_head.weight", "score.weight"


@dataclass(frozen=True, slots=True, kw_only=True)
class Embedding:
    """The table of token embeddings, which tp splits by token."""

    vocab: int
    hidden: int
    # As in transformers, looking this token up leaves its embedding untrained.
    pad_token: int | None = field(default=None, compare=False)
    trainable: bool = True

    @property
    def table(self) -> Param:
        return Param(
            name="model.embed_tokens.weight",
            role="table",
            shape=(self.vocab, self.hidden),
            split={"tp": EvenRows(VOCAB_BLOCK)},
            trainable=self.trainable,
            decay=True,
            stored_as=Stored(alias=LM_HEAD),  # Of a tied pair, some writers keep only the head.
        )

    def own_tokens(self, tp: int = 1, tp_rank: int = 0) -> range:
        return EvenRows(VOCAB_BLOCK).own(self.vocab, tp, tp_rank)


@dataclass(frozen=True, slots=True, kw_only=True)
class Head:
    """The final norm, and the projection to logits or to a score."""

    norm: Norm
    # It gives one number a token (a critic or a reward model), not logits.
    scores: bool = False
    # Its projection is the embedding's table.
    tied: bool = False
    # Ids from this one on are padding, which gets no probability.
    used_vocab: int | None = field(default=None, compare=False)

    def projection(self, embedding: Embedding) -> Param:
        table = embedding.table
        if self.scores:
            # A language model's files lack it, and such a model may become a critic. So it trains
            # under LoRA too.
            shape, stored = (1, embedding.hidden), Stored(optional=True)
            return Param(name=SCORE_HEAD, role="score", shape=shape, stored_as=stored)
        if self.tied:
            return table
        return replace(table, name=LM_HEAD, stored_as=Stored(), tied_to=table.name)
