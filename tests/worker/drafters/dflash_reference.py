"""DFlash in PyTorch. It keeps no cache: each block is computed with its whole context."""

from dataclasses import dataclass

import torch
from torch import nn
from transformers.models.qwen3 import modeling_qwen3 as qwen

from worker.drafters.searching import count_steps, grow

MOST_ROWS, MOST_DEPTH = 8, 7


@dataclass(frozen=True)
class Sight:
    window: int | None = None
    from_root: bool = False  # The window is that many positions before the root, for every row.
    causal: bool = False

    def mask(self, roots, context, rows):
        """[blocks * rows, context + blocks * rows], for blocks that begin at `roots`."""
        root = roots.repeat_interleave(rows)[:, None]
        block, place = torch.arange(len(root)) // rows, torch.arange(len(root)) % rows
        keys = torch.arange(context)
        before = keys < root
        if self.window:
            before &= (
                keys >= root - self.window if self.from_root else keys > root + place[:, None] - self.window
            )
        beside = block[:, None] == block
        return torch.cat([before, beside & (place[:, None] >= place) if self.causal else beside], 1)


class BlockLayer(qwen.Qwen3DecoderLayer):
    def forward(self, block, context, rotation, visible):
        attention, normed = self.self_attn, self.input_layernorm(block)

        def heads(projection, states):
            return projection(states).unflatten(-1, (-1, attention.head_dim)).transpose(0, 1)

        def rotated(vectors):
            cos, sin = (part[0, -vectors.shape[1] :] for part in rotation)
            return vectors * cos + qwen.rotate_half(vectors) * sin

        both = torch.cat([context, normed])
        query = rotated(attention.q_norm(heads(attention.q_proj, normed)))
        key = rotated(attention.k_norm(heads(attention.k_proj, both)))
        value = heads(attention.v_proj, both)
        attended = nn.functional.scaled_dot_product_attention(query, key, value, visible, enable_gqa=True)
        block = block + attention.o_proj(attended.transpose(0, 1).flatten(1))
        return block + self.mlp(self.post_attention_layernorm(block))


class DFlash(nn.Module):
    """Its state_dict() has the published names. `taps` are the layers whose inputs it reads."""

    def __init__(
        self, config, taps, real_ids, mask, rows=MOST_ROWS, root_predicts=False, markov_rank=0, sights=None
    ):
        super().__init__()
        hidden, count = config.hidden_size, config.num_hidden_layers
        self.config, self.taps, self.mask, self.rows, self.root_predicts = (
            config,
            taps,
            mask,
            rows,
            root_predicts,
        )
        self.real_ids, self.sights = real_ids, sights or [Sight()] * count
        self.embed_tokens = nn.Embedding(config.vocab_size, hidden)
        self.fc = nn.Linear(len(taps) * hidden, hidden, bias=False)
        self.hidden_norm, self.norm = (qwen.Qwen3RMSNorm(hidden, config.rms_norm_eps) for _ in range(2))
        self.layers = nn.ModuleList(BlockLayer(config, index) for index in range(count))
        self.lm_head = nn.Linear(hidden, len(real_ids), bias=False)
        self.rotary = qwen.Qwen3RotaryEmbedding(config)
        self.register_buffer("d2t", real_ids - torch.arange(len(real_ids)))
        self.markov_head = nn.ModuleDict()
        if markov_rank:
            self.markov_head["markov_w1"] = nn.Embedding(config.vocab_size, markov_rank)
            self.markov_head["markov_w2"] = nn.Linear(markov_rank, len(real_ids), bias=False)

    @property
    def depth(self):
        return min(self.rows - (not self.root_predicts), MOST_DEPTH)

    def forward(self, tapped, tokens, roots):
        """[roots, drafts, draft vocabulary], before any bias."""
        blocks = torch.full([len(roots), self.rows], self.mask)
        blocks[:, 0] = tokens[roots]
        positions = torch.cat(
            [torch.arange(len(tapped)), (roots[:, None] + torch.arange(self.rows)).flatten()]
        )
        context, state = self.hidden_norm(self.fc(tapped)), self.embed_tokens(blocks.flatten())
        rotation = self.rotary(state, positions[None])
        for layer, sight in zip(self.layers, self.sights, strict=True):
            state = layer(state, context, rotation, sight.mask(roots, len(tapped), self.rows))
        states = self.norm(state).unflatten(0, (len(roots), self.rows))
        return self.lm_head(states if self.root_predicts else states[:, 1:]).float()

    @torch.no_grad()
    def predictor(self, tapped, history):
        """A function from paths of drafts to the logits after each."""
        root = len(history) - 1
        block = self(tapped[:root], torch.tensor(history), torch.tensor([root]))[0]

        @torch.no_grad()
        def logits_after(paths):
            logits = block[[len(path) for path in paths]]
            if self.markov_head:
                parents = torch.tensor([(history[-1], *path)[-1] for path in paths])
                logits = logits + self.markov_head["markov_w2"](self.markov_head["markov_w1"](parents))
            return logits

        return logits_after


def steps_for(drafter, tapped, tokens, prompt_length):
    def tree_after(history):
        return grow(drafter.predictor(tapped, history), drafter.real_ids, drafter.depth)

    return count_steps(tree_after, tokens, prompt_length)
