#include "coordinator/request/request_bytes.h"

#include "coordinator/request/sampling_fields.h"

namespace gorgon {
namespace {

constexpr size_t kAllocationBytes = 16;   // What the allocator adds to a block.
constexpr size_t kRecordBytes = 2048;     // The engine's and the scheduler's records of a request.
constexpr size_t kChoiceBytes = 512;      // Those of one choice.
constexpr size_t kGuideBytes = 64 << 10;  // A choice's place in its grammar, and its latest masks.

template <class Value>
size_t heap_bytes(const Value& value) {
  if constexpr (requires { value.size(); }) {
    size_t bytes = value.size() * sizeof(*value.begin());
    if constexpr (requires { value.begin()->size(); }) {
      for (const auto& item : value) bytes += heap_bytes(item);
    }
    return bytes;
  } else {
    return 0;
  }
}

size_t heap_bytes(const std::vector<ToolCall>& calls) {
  size_t bytes = 0;
  for (const ToolCall& call : calls) bytes += call.id.size() + call.name.size() + call.arguments.size();
  return bytes;
}

size_t heap_bytes(const Chat& chat) {
  size_t bytes = chat.size() * sizeof(ChatMessage);
  for (const ChatMessage& message : chat) {
    for (const std::string* text : {&message.role, &message.content, &message.name, &message.reasoning,
                                    &message.tool_call_id, &message.other_fields})
      bytes += text->size();
    bytes += heap_bytes(message.parts) + heap_bytes(message.tool_calls) +
             message.tool_calls.size() * sizeof(ToolCall);
  }
  return bytes;
}

size_t heap_bytes(const SamplingParams& params) {
  size_t bytes = 0;
  for (const SamplingField& field : sampling_fields()) {
    bytes += std::visit([&](auto member) { return heap_bytes(params.*member); }, field.member);
  }
  return bytes;
}

size_t score_bytes(size_t alternatives) {
  return sizeof(TokenScore) + (alternatives > 0 ? kAllocationBytes + alternatives * sizeof(TokenLogprob) : 0);
}

size_t heap_bytes(const std::vector<TokenScore>& scores) {
  size_t bytes = 0;
  for (const TokenScore& score : scores) bytes += score_bytes(score.top.size());
  return bytes;
}

}  // namespace

size_t bytes_of(const Request& request) {
  return sizeof request + heap_bytes(request.sampling) +
         std::visit([](const auto& prompt) { return heap_bytes(prompt); }, request.prompt);
}

size_t bytes_of(const Update& update) {
  size_t bytes = heap_bytes(update.prompt_token_ids) + heap_bytes(update.prompt_logprobs);
  for (const ChoiceUpdate& choice : update.choices) {
    bytes += choice.text.size() + choice.reasoning.size() + heap_bytes(choice.tool_calls) +
             heap_bytes(choice.token_ids) + heap_bytes(choice.logprobs);
    if (choice.finish_reason) bytes += sizeof choice;
  }
  return update.last ? bytes + sizeof update : bytes;
}

RequestCost cost_of(const PreparedRequest& prepared) {
  const SamplingParams& params = prepared.params;
  const size_t prompt_bytes = heap_bytes(prepared.prompt);
  // Each sequence has its own tokens, and two rounds of beams live at once.
  const size_t sequences = prepared.uses_beams() ? 2 * params.num_beams : params.n;
  RequestCost cost{.held_bytes = kRecordBytes + heap_bytes(params) + heap_bytes(prepared.bad_words) +
                                 heap_bytes(prepared.tree) + prompt_bytes +
                                 sequences * (kChoiceBytes + prompt_bytes)};
  if (prepared.grammar) cost.held_bytes += sequences * kGuideBytes;
  // The scheduler gathers these before the first update.
  if (params.prompt_logprobs)
    cost.held_bytes += prepared.prompt.size() * score_bytes(*params.prompt_logprobs);

  const bool may_stop =
      !prepared.end_tokens.empty() || !params.stop.empty() || !params.stop_token_sequences.empty();
  const size_t least_tokens = may_stop ? params.min_tokens : prepared.max_tokens;
  cost.least_answer_bytes =
      params.n * least_tokens * (sizeof(TokenId) + (params.logprobs ? score_bytes(*params.logprobs) : 0));
  return cost;
}

}  // namespace gorgon
