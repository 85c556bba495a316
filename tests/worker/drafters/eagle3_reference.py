"""EAGLE-3 in PyTorch, as its paper has it: the row at position t joins feature t to token t + 1."""

import torch
from torch import nn
from transformers.models.llama import modeling_llama as llama
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from worker.drafters.searching import count_steps, grow

DEPTH = 7
NORMS = ["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"]  # Keys that a config may have.


def usual_taps(model):
    layers = model.config.num_hidden_layers
    return [2, layers // 2, layers - 3]


@torch.no_grad()
def run_model(model, tokens, taps):
    """The inputs of the tapped layers side by side, and the final hidden states."""
    states = model.model(tokens, output_hidden_states=True, use_cache=False)
    return torch.cat([states.hidden_states[layer] for layer in taps], -1), states.last_hidden_state


class DraftLayer(nn.Module):
    def __init__(self, config):
        super().__init__()
        hidden, self.head_dim = config.hidden_size, config.head_dim
        queries, keys = config.num_attention_heads * self.head_dim, config.num_key_value_heads * self.head_dim
        shapes = {"q": (2 * hidden, queries), "k": (2 * hidden, keys), "v": (2 * hidden, keys)}
        shapes["o"] = (queries, hidden)
        self.self_attn = nn.ModuleDict({f"{n}_proj": nn.Linear(*s, bias=False) for n, s in shapes.items()})
        self.normed_heads = "qk" if config.model_type == "qwen3" else ""
        for name in self.normed_heads:
            self.self_attn[f"{name}_norm"] = llama.LlamaRMSNorm(self.head_dim, config.rms_norm_eps)
        self.norms_residual = getattr(config, "norm_before_residual", False)
        self.mlp = Qwen3MLP(config)  # Llama's, without asking for mlp_bias.
        self.hidden_norm, self.input_layernorm, self.post_attention_layernorm = (
            llama.LlamaRMSNorm(hidden, config.rms_norm_eps) for _ in range(3)
        )
        self.rotary = llama.LlamaRotaryEmbedding(config)

    def forward(self, features, embeddings, positions, past, visible):
        """Appends its keys and values to `past`. `visible` is [rows, all keys]."""
        joined = torch.cat([self.input_layernorm(embeddings), self.hidden_norm(features)], -1)
        query, key, value = (
            self.self_attn[f"{name}_proj"](joined).unflatten(-1, (-1, self.head_dim)).transpose(1, 2)
            for name in "qkv"
        )
        if self.normed_heads:
            query, key = self.self_attn["q_norm"](query), self.self_attn["k_norm"](key)
        if self.norms_residual:
            features = self.hidden_norm(features)
        query, key = llama.apply_rotary_pos_emb(query, key, *self.rotary(value, positions[None]))
        past.append((key, value))
        keys, values = (torch.cat(parts, 2) for parts in zip(*past, strict=True))
        attended = nn.functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
        state = features + self.self_attn["o_proj"](attended.transpose(1, 2).flatten(2))
        return state + self.mlp(self.post_attention_layernorm(state))


class Eagle3(nn.Module):
    """Its state_dict() has the published names. `real_ids` is the draft vocabulary, in rising order."""

    def __init__(self, config, model_hidden, real_ids):
        super().__init__()
        self.config = config
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.fc = nn.Linear(3 * model_hidden, config.hidden_size, bias=False)
        if getattr(config, "norm_before_fc", False):
            self.input_norm = llama.LlamaRMSNorm(3 * model_hidden, config.rms_norm_eps)
        if getattr(config, "fc_norm", False):
            self.fc_norm = nn.ModuleList(
                llama.LlamaRMSNorm(model_hidden, config.rms_norm_eps) for _ in range(3)
            )
        self.midlayer = DraftLayer(config)
        self.norm = llama.LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = nn.Linear(config.hidden_size, len(real_ids), bias=False)
        self.register_buffer("d2t", real_ids - torch.arange(len(real_ids)))
        self.register_buffer("t2d", torch.isin(torch.arange(config.vocab_size), real_ids))

    def features_of(self, tapped):
        if hasattr(self, "input_norm"):
            tapped = self.input_norm(tapped)
        if hasattr(self, "fc_norm"):
            tapped = torch.cat(
                [norm(tap) for norm, tap in zip(self.fc_norm, tapped.chunk(3, -1), strict=True)], -1
            )
        return self.fc(tapped)

    def forward(self, features, tokens, positions, past, visible):
        state = self.midlayer(features, self.embed_tokens(tokens), positions, past, visible)
        normed = self.norm(state)
        return normed if getattr(self.config, "norm_output", False) else state, self.lm_head(normed)


class Proposal:
    """The drafter's view of one history, computed from scratch. A path is a tuple of drafts."""

    @torch.no_grad()
    def __init__(self, drafter, tapped, history, window=None):
        self.drafter, self.length, self.window = drafter, len(history) - 1, window or len(history) + DEPTH
        self.past, self.states, self.logits = [], {}, {}
        self.key_paths = [()] * self.length
        self.key_positions = list(range(self.length))
        features = drafter.features_of(tapped[: self.length])
        states, logits = self._run(features, history[1:], self.key_positions, self.key_paths)
        self.states[()], self.logits[()] = states[-1], logits[-1]

    def _run(self, features, tokens, positions, paths):
        def tensor(values):
            return torch.tensor(values, device=features.device)

        distances = tensor(positions)[:, None] - tensor(self.key_positions)
        related = {path: [path[: len(key)] == key for key in self.key_paths] for path in set(paths)}
        visible = tensor([related[path] for path in paths]) & (distances >= 0) & (distances < self.window)
        states, logits = self.drafter(features[None], tensor([tokens]), tensor(positions), self.past, visible)
        return states[0], logits[0].float().cpu()

    @torch.no_grad()
    def expand(self, paths):
        """Computes the logits after paths whose parents have theirs."""
        positions = [self.length - 1 + len(path) for path in paths]
        self.key_paths += paths
        self.key_positions += positions
        features = torch.stack([self.states[path[:-1]] for path in paths])
        states, logits = self._run(features, [path[-1] for path in paths], positions, paths)
        self.states |= dict(zip(paths, states, strict=True))
        self.logits |= dict(zip(paths, logits, strict=True))

    def grow(self):
        """The tree's paths, likeliest first."""

        def logits_after(paths):
            if paths != [()]:
                self.expand(paths)
            return [self.logits[path] for path in paths]

        offsets = self.drafter.d2t.cpu()
        return grow(logits_after, offsets + torch.arange(len(offsets)), DEPTH)


def steps_for(drafter, tapped, tokens, prompt_length):
    return count_steps(lambda history: Proposal(drafter, tapped, history).grow(), tokens, prompt_length)
