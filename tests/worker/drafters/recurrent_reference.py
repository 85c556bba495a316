"""Recurrent heads in PyTorch. Their state_dict() has the names of their files."""

import torch
from torch import nn
from torch.nn.functional import rms_norm, silu

from worker.drafters.searching import grow


def norm(values):
    return rms_norm(values, values.shape[-1:], eps=1e-6)


class GatedBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gate_proj, self.up_proj = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.down_proj = nn.Linear(2 * width, width, bias=False)

    def forward(self, values):
        normed = norm(values)
        return values + self.down_proj(silu(self.gate_proj(normed)) * self.up_proj(normed))


class GatedHeads(nn.Module):
    """Gorgon's own design. With a `vocabulary` size it has an output matrix of its own."""

    def __init__(self, hidden, width, blocks, vocabulary=0):
        super().__init__()
        self.hidden_proj, self.token_proj = (nn.Linear(hidden, width, bias=False) for _ in range(2))
        self.state_proj = nn.Linear(width, width, bias=False)
        self.blocks = nn.Sequential(*(GatedBlock(width) for _ in range(blocks)))
        self.add_module(
            "lm_head" if vocabulary else "output_proj", nn.Linear(width, vocabulary or hidden, False)
        )

    def first_state(self, hidden):
        return norm(hidden)[..., : self.state_proj.in_features]

    def advance(self, hidden, state, embedding):
        joined = self.hidden_proj(norm(hidden)) + self.token_proj(norm(embedding)) + self.state_proj(state)
        return norm(self.blocks(joined))

    def logits(self, hidden, state, lm_head):
        return self.lm_head(state) if hasattr(self, "lm_head") else self.output_proj(state) @ lm_head.T


class ResidualBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.linear = nn.Linear(width, width)

    def forward(self, values):
        return values + silu(self.linear(values))


class ReDrafter(nn.Module):
    def __init__(self, hidden, vocabulary, exit_dim, layers, rnn):
        super().__init__()
        self.input_proj = nn.Identity() if exit_dim == 2 * hidden else nn.Linear(2 * hidden, exit_dim)
        blocks = [ResidualBlock(exit_dim) for _ in range(layers)]
        self.lm_head = nn.Sequential(*blocks, nn.Linear(exit_dim, vocabulary, bias=False))
        self.rnn = rnn
        if rnn:
            self.rnn_u, self.rnn_w = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden, bias=False)

    def first_state(self, hidden):
        return torch.zeros_like(hidden)

    def advance(self, hidden, state, embedding):
        return silu(self.rnn_w(embedding) + self.rnn_u(state)) if self.rnn else state + embedding

    def logits(self, hidden, state, lm_head):
        return self.lm_head(self.input_proj(torch.cat([hidden, state], -1)))


class Proposal:
    """The heads' view of one history."""

    @torch.no_grad()
    def __init__(self, heads, model, history):
        self.heads, self.model, self.root = heads, model, history[-1]
        self.hidden = model.model(torch.tensor([history[:-1]])).last_hidden_state[0, -1]

    @torch.no_grad()
    def logits_after(self, paths):
        """For paths of one length."""
        hidden = self.hidden.expand(len(paths), -1)
        state = self.heads.first_state(hidden)
        for tokens in torch.tensor([(self.root, *path) for path in paths]).T:
            state = self.heads.advance(hidden, state, self.model.model.embed_tokens(tokens))
        return self.heads.logits(hidden, state, self.model.lm_head.weight).float()

    def grow(self, real_ids, depth):
        return grow(self.logits_after, torch.tensor(real_ids), depth)
