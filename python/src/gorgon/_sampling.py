"""A request's fields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal


@dataclass(kw_only=True, slots=True, repr=False)
class SamplingParams:
    """None leaves a field at the server's default. docs/sampling.md has the meanings and ranges."""

    # Choosing a token
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    top_p_decay: float | None = None
    top_p_min: float | None = None
    top_p_reset_id: int | None = None
    seed: int | None = None
    n: int | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    penalize_prompt: bool | None = None
    logit_bias: Mapping[int, float] | None = None
    bad_words: str | Sequence[str] | None = None
    bad_token_sequences: Sequence[Sequence[int]] | None = None
    no_repeat_ngram_size: int | None = None

    # Stopping
    max_tokens: int | None = None
    min_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    stop_token_sequences: Sequence[Sequence[int]] | None = None
    ignore_eos: bool | None = None

    # Text and chats
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None
    include_stop_str_in_output: bool | None = None
    chat_template_kwargs: Mapping[str, Any] | str | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    include_reasoning: bool | None = None

    # Scores
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    normalize_logprobs: bool | None = None

    # Beam search
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | Literal["never"] | None = None
    beam_diversity_rate: float | None = None

    # Drafts
    speculate: bool | None = None
    acceptance: Literal["exact", "typical"] | None = None
    draft_token_ids: Sequence[int] | None = None
    draft_logits: Sequence[Sequence[float]] | None = None  # [draft_token_ids, vocab_size]
    draft_acceptance_threshold: float | None = None
    medusa_choices: Sequence[Sequence[int]] | None = None
    medusa_heads_top_k: Sequence[int] | None = None

    # Attention
    attention_window: int | None = None
    sink_tokens: int | None = None

    # Schemas and tools
    response_format: Mapping[str, Any] | str | None = None
    structured_outputs: Mapping[str, Any] | str | None = None
    tools: Sequence[Mapping[str, Any]] | str | None = None
    tool_choice: Mapping[str, Any] | str | None = None
    parallel_tool_calls: bool | None = None

    # Sharing the engine
    priority: int | None = None
    cache_salt: str | None = None

    def given(self) -> dict[str, Any]:
        """The fields that are not None."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in values.items() if value is not None}

    def __repr__(self) -> str:
        return f"SamplingParams({', '.join(f'{name}={value!r}' for name, value in self.given().items())})"
