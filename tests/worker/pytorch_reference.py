"""What a model and its Medusa heads compute, in PyTorch."""

import copy
from dataclasses import dataclass, field

import torch
from torch import nn
from transformers import DynamicCache

FP8_MAX = 448
torch.set_num_threads(1)


def error(logits, exact):
    assert logits.shape == exact.shape
    return float((logits - exact).norm() / exact.norm())


class ResidualBlock(nn.Module):
    def __init__(self, hidden, bias):
        super().__init__()
        self.linear = nn.Linear(hidden, hidden, bias)

    def forward(self, state):
        return state + nn.functional.silu(self.linear(state))


class MedusaHeads(nn.ModuleList):
    """Its state_dict() has Medusa-1's names. Without `vocab`, the heads share the model's lm_head."""

    def __init__(self, count, blocks, hidden, vocab=None, bias=True):
        super().__init__(
            nn.Sequential(*(ResidualBlock(hidden, bias) for _ in range(blocks))) for _ in range(count)
        )
        self.blocks, self.vocab = blocks, vocab
        for head in self if vocab else []:
            head.append(nn.Linear(hidden, vocab, bias=False))


def randomize(module):
    """Unlike in a fresh model, norms and biases matter, and each matrix and row has a size of its own."""
    for name, parameter in module.named_parameters():
        if parameter.ndim == 2:
            sizes = torch.empty(len(parameter), 1).uniform_(0.5, 1.5) * torch.empty(1).uniform_(0.5, 1.5)
            parameter.data = torch.randn_like(parameter) * sizes / parameter.shape[1] ** 0.5
        else:
            parameter.data.normal_(1 if "norm" in name else 0, 0.3)
    return module


def cast(module, dtype):
    """Module.to() would round the RoPE frequencies too."""
    for parameter in module.parameters():
        parameter.data = parameter.data.to(dtype)
    return module


def round_to_fp8(values, scale):
    return (values.float() / scale).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn)


def to_fp8(values, per_row):
    magnitudes = values.float().abs()
    scale = (magnitudes.amax(-1, keepdim=True) if per_row else magnitudes.max()) / FP8_MAX
    return round_to_fp8(values, scale), scale


def rounded_by_row(values):
    stored, scale = to_fp8(values, per_row=True)
    return (stored.float() * scale).to(values.dtype)


def round_input_per_token(_layer, inputs):
    return rounded_by_row(inputs[0])


class Fp8Cache(DynamicCache):
    def __init__(self, scales):
        super().__init__()
        self.scales = scales

    def update(self, keys, values, *arguments, **options):
        rounded = [
            (round_to_fp8(states, scale).float() * scale).to(states.dtype)
            for states, scale in zip((keys, values), self.scales, strict=True)
        ]
        return super().update(*rounded, *arguments, **options)


@dataclass
class Reference:
    model: nn.Module
    heads: MedusaHeads
    token_map: torch.Tensor | None = None
    fp8_layers: list = field(default_factory=list)
    kv_scales: tuple | None = None
    rounds_weights_again: bool = False  # From a scale for each block to one for each row.

    @torch.no_grad()
    def outputs(self, tokens, prefill, dtype=torch.float32, rounded=False):
        """What dump_logits should write.

        With `rounded`, the inputs of FP8 layers and an FP8 KV cache are rounded as an FP8 engine must, and
        heads beside such layers draft from an FP8 copy of lm_head.
        """
        model, heads, fp8_layers = copy.deepcopy((self.model, self.heads, self.fp8_layers))
        model, heads = cast(model, dtype), cast(heads, dtype)
        for layer in fp8_layers if rounded else []:
            layer.register_forward_pre_hook(round_input_per_token)
            if self.rounds_weights_again:
                layer.weight.data = rounded_by_row(layer.weight.data)
        cache = Fp8Cache(self.kv_scales) if rounded and self.kv_scales else None
        output = model.eval()(torch.tensor([tokens]), cache=cache, output_hidden_states=True)
        hidden = output.hidden_states[-1][0]
        if rounded and fp8_layers:
            model.lm_head.weight = nn.Parameter(rounded_by_row(model.lm_head.weight))
            model.lm_head.register_forward_pre_hook(round_input_per_token)
        drafts = torch.stack([head(hidden) if heads.vocab else model.lm_head(head(hidden)) for head in heads])
        if self.token_map is not None and drafts.shape[-1] > len(self.token_map):
            drafts = drafts[..., self.token_map]
        return {
            "logits": output.logits[0].float(),
            "head_logits": drafts[:, prefill - 1 :].transpose(0, 1).float(),
        }
