#include "comm/plan_bytes.h"

#include <cstdint>
#include <cstring>
#include <stdexcept>
#include <type_traits>
#include <vector>

namespace gorgon {
namespace {

template <class Value>
concept Plain = std::is_trivially_copyable_v<Value>;

template <class Value, class Wanted>
concept MaybeConst = std::is_same_v<std::remove_const_t<Value>, Wanted>;

class Writer {
 public:
  void raw(const void* data, size_t count) { bytes_.append(static_cast<const char*>(data), count); }

  template <class Element>
  void length(const std::vector<Element>& list) {
    const uint64_t count = list.size();
    raw(&count, sizeof count);
  }

  std::string take() { return std::move(bytes_); }

 private:
  std::string bytes_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  void raw(void* data, size_t count) {
    require(count);
    rest_.remove_prefix(rest_.copy(static_cast<char*>(data), count));
  }

  template <class Element>
  void length(std::vector<Element>& list) {
    uint64_t count = 0;
    raw(&count, sizeof count);
    require(count);
    list.resize(count);
  }

  bool done() const { return rest_.empty(); }

 private:
  void require(size_t count) const {
    if (count > rest_.size()) throw std::runtime_error("a step's plan is cut short");
  }

  std::string_view rest_;
};

// One walk serves both directions. Its bindings stop compiling when a struct gains a field.
template <class Archive, class Value>
void walk(Archive& archive, Value& value) {
  const auto walk_all = [&](auto&... fields) { (walk(archive, fields), ...); };
  if constexpr (Plain<Value>) {
    archive.raw(&value, sizeof value);
  } else if constexpr (MaybeConst<Value, StepPlan>) {
    auto& [admissions, page_edits, page_copies, segments, draft_logits, draft_nodes, masked] = value;
    walk_all(admissions, page_edits, page_copies, segments, draft_logits, draft_nodes, masked);
  } else if constexpr (MaybeConst<Value, StepMasks>) {
    auto& [words, row_masks, forced_runs] = value;
    walk_all(words, row_masks, forced_runs);
  } else if constexpr (MaybeConst<Value, Admission>) {
    auto& [slot, sampler, tokens, cached, logit_bias, end_tokens, bad_words, window, tree] = value;
    walk_all(slot, sampler, tokens, cached, logit_bias, end_tokens, bad_words, window, tree);
  } else {
    using Element = typename Value::value_type;
    archive.length(value);
    if constexpr (Plain<Element>) {
      archive.raw(value.data(), value.size() * sizeof(Element));
    } else {
      for (auto& element : value) walk(archive, element);
    }
  }
}

template <class Message>
std::string written(const Message& message) {
  Writer writer;
  walk(writer, message);
  return writer.take();
}

template <class Message>
Message read(std::string_view bytes) {
  Message message;
  Reader reader(bytes);
  walk(reader, message);
  if (!reader.done()) throw std::runtime_error("a step's plan is followed by stray bytes");
  return message;
}

}  // namespace

std::string to_bytes(const StepPlan& plan) { return written(plan); }
std::string to_bytes(const StepMasks& masks) { return written(masks); }
StepPlan plan_from_bytes(std::string_view bytes) { return read<StepPlan>(bytes); }
StepMasks masks_from_bytes(std::string_view bytes) { return read<StepMasks>(bytes); }

}  // namespace gorgon
