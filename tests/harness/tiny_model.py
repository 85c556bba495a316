"""A made-up Llama with a byte tokenizer, a chat template and Medusa heads."""

import json
import math
import random
import struct
from array import array

# SmolLM2's heads, so that it splits as awkwardly. The widths also suit the CUDA backend.
HIDDEN, MLP, LAYERS, QUERY_HEADS, KV_HEADS, HEAD_DIM, VOCAB = 64, 160, 2, 9, 3, 64, 272
BOS, EOS = 256, 257
CONTEXT = 2048
MEDUSA_HEADS = 4

CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}"
    "{{ message['role'] }}: {{ message['content'] }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)


def write_model(folder, seed=0, nan_in=None):
    """Writes the model into `folder`, and its heads into `folder / "heads"`. `nan_in` names a tensor."""
    generator = random.Random(seed)

    def tensor(*shape, mean=0.0, spread=None):
        spread = spread or 2 / math.sqrt(shape[-1])
        return shape, [mean + generator.uniform(-spread, spread) for _ in range(math.prod(shape))]

    weights = {
        "model.embed_tokens.weight": tensor(VOCAB, HIDDEN, spread=1),
        "model.norm.weight": tensor(HIDDEN, mean=1),
        "lm_head.weight": tensor(VOCAB, HIDDEN, spread=0.5),
    }
    for layer in range(LAYERS):
        parts = {
            "input_layernorm": tensor(HIDDEN, mean=1),
            "self_attn.q_proj": tensor(QUERY_HEADS * HEAD_DIM, HIDDEN),
            "self_attn.k_proj": tensor(KV_HEADS * HEAD_DIM, HIDDEN),
            "self_attn.v_proj": tensor(KV_HEADS * HEAD_DIM, HIDDEN),
            "self_attn.o_proj": tensor(HIDDEN, QUERY_HEADS * HEAD_DIM),
            "post_attention_layernorm": tensor(HIDDEN, mean=1),
            "mlp.gate_proj": tensor(MLP, HIDDEN),
            "mlp.up_proj": tensor(MLP, HIDDEN),
            "mlp.down_proj": tensor(HIDDEN, MLP),
        }
        weights |= {f"model.layers.{layer}.{name}.weight": part for name, part in parts.items()}
    if nan_in:
        weights[nan_in][1][0] = math.nan
    heads = {}
    for head in range(MEDUSA_HEADS):
        heads[f"{head}.0.linear.weight"] = tensor(HIDDEN, HIDDEN)
        heads[f"{head}.0.linear.bias"] = tensor(HIDDEN)

    (folder / "heads").mkdir(parents=True)
    _write_bf16(folder / "model.safetensors", weights)
    _write_bf16(folder / "heads" / "medusa_lm_head.safetensors", heads)
    documents = {
        "config.json": _config(),
        "tokenizer.json": _tokenizer(),
        "tokenizer_config.json": {"bos_token": "<s>", "eos_token": "</s>", "chat_template": CHAT_TEMPLATE},
        "heads/config.json": {"medusa_num_heads": MEDUSA_HEADS, "medusa_num_layers": 1, "version": "2"},
    }
    for name, document in documents.items():
        (folder / name).write_text(json.dumps(document))
    return folder


def _config():
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_act": "silu",
        "hidden_size": HIDDEN,
        "intermediate_size": MLP,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": QUERY_HEADS,
        "num_key_value_heads": KV_HEADS,
        "head_dim": HEAD_DIM,
        "vocab_size": VOCAB,
        "max_position_embeddings": CONTEXT,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        "bos_token_id": BOS,
        "eos_token_id": EOS,
    }


def _tokenizer():
    """Token i is byte i. Byte-level BPE spells unprintable bytes with the characters from 256 on."""
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    stand_ins = iter(range(256, 512))
    vocab = {chr(byte if byte in printable else next(stand_ins)): byte for byte in range(256)}
    specials = ["<s>", "</s>", *(f"<unused{token}>" for token in range(EOS + 1, VOCAB))]
    options = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": token, "content": text, "special": True, **options}
            for token, text in enumerate(specials, BOS)
        ],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }


def _write_bf16(path, tensors):
    header, data = {}, b""
    for name, (shape, values) in tensors.items():
        upper_halves = array("H", array("f", values).tobytes())[1::2].tobytes()
        offsets = [len(data), len(data) + len(upper_halves)]
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": offsets}
        data += upper_halves
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
