#include "worker/checkpoint/pickle.h"

#include <fmt/core.h>

#include <deque>
#include <utility>
#include <variant>

#include "core/errors.h"

namespace gorgon {
namespace {

constexpr size_t kMaxTextBytes = 1024;
constexpr size_t kMaxDimensions = 8;

// The opcodes that protocols 2 to 5 use for such a dictionary, by their names in Python's pickletools.
enum class Op : uint8_t {
  Mark = '(',
  EmptyTuple = ')',
  Stop = '.',
  BinInt = 'J',
  BinInt1 = 'K',
  BinInt2 = 'M',
  None = 'N',
  BinPersId = 'Q',
  Reduce = 'R',
  BinUnicode = 'X',
  Build = 'b',
  Global = 'c',
  BinGet = 'h',
  LongBinGet = 'j',
  BinPut = 'q',
  LongBinPut = 'r',
  SetItem = 's',
  Tuple = 't',
  SetItems = 'u',
  EmptyDict = '}',
  Proto = 0x80,
  Tuple1 = 0x85,
  Tuple2 = 0x86,
  Tuple3 = 0x87,
  NewTrue = 0x88,
  NewFalse = 0x89,
  Long1 = 0x8A,
  ShortBinUnicode = 0x8C,
  StackGlobal = 0x93,
  Memoize = 0x94,
  Frame = 0x95,
};

enum class Maker : uint8_t { Dictionary, TypedTensor, UntypedTensor, Parameter };

struct Storage {
  std::string_view key;
  const ElementType* type = nullptr;
};

// Values refer to each other by plain pointers, so that neither depth nor cycles matter.
struct Value;
using Tuple = std::vector<Value*>;
using Dictionary = std::map<std::string_view, Value*>;

struct Value {
  std::variant<std::monostate, int64_t, std::string_view, Tuple, Dictionary, Maker, const ElementType*,
               Storage, const TensorRecord*>
      held;
};

class Unpickler {
 public:
  Unpickler(std::string_view pickle, std::string source_name)
      : rest_(pickle), source_name_(std::move(source_name)) {}

  std::map<std::string, TensorRecord> read() {
    for (Op op = next_op(); op != Op::Stop; op = next_op()) step(op);
    std::map<std::string, TensorRecord> records;
    for (const auto& [name, value] : as<Dictionary>(pop())) {
      const auto* record = std::get_if<const TensorRecord*>(&value->held);
      if (record == nullptr) refuse(fmt::format("entry {} is not a tensor", name));
      records.emplace(name, **record);
    }
    return records;
  }

 private:
  void step(Op op) {
    switch (op) {
      case Op::Proto:
        take(1);
        return;
      case Op::Frame:
        take(8);
        return;
      case Op::Mark:
        return marks_.push_back(stack_.size());
      case Op::None:
      case Op::NewTrue:
      case Op::NewFalse:
        return push(std::monostate());
      case Op::BinInt:
        return push(signed_number(4));
      case Op::BinInt1:
        return push(static_cast<int64_t>(number(1)));
      case Op::BinInt2:
        return push(static_cast<int64_t>(number(2)));
      case Op::Long1:
        return push(signed_number(number(1)));
      case Op::BinUnicode:
        return push(text(number(4)));
      case Op::ShortBinUnicode:
        return push(text(number(1)));
      case Op::EmptyTuple:
        return push(Tuple());
      case Op::Tuple1:
        return push(pop(1));
      case Op::Tuple2:
        return push(pop(2));
      case Op::Tuple3:
        return push(pop(3));
      case Op::Tuple:
        return push(pop_to_mark());
      case Op::EmptyDict:
        return push(Dictionary());
      case Op::SetItem:
        return set_items(pop(2));
      case Op::SetItems:
        return set_items(pop_to_mark());
      case Op::BinPut:
        return remember(number(1));
      case Op::LongBinPut:
        return remember(number(4));
      case Op::Memoize:
        return remember(memo_.size());
      case Op::BinGet:
        return recall(number(1));
      case Op::LongBinGet:
        return recall(number(4));
      case Op::Global: {
        const std::string_view module = line();
        return push_global(module, line());
      }
      case Op::StackGlobal: {
        const Tuple names = pop(2);
        return push_global(as<std::string_view>(names[0]), as<std::string_view>(names[1]));
      }
      case Op::BinPersId:
        return push_storage(as<Tuple>(pop()));
      case Op::Reduce: {
        const Tuple call = pop(2);
        return push_made(as<Maker>(call[0]), as<Tuple>(call[1]));
      }
      case Op::Build:  // A state dictionary's attributes: its modules' versions.
        pop();
        as<Dictionary>(top());
        return;
      default:
        refuse(fmt::format("opcode {:#04x} is no part of a tensor record", static_cast<int>(op)));
    }
  }

  void push_global(std::string_view module, std::string_view name) {
    const std::string whole = fmt::format("{}.{}", module, name);
    if (whole == "collections.OrderedDict") return push(Maker::Dictionary);
    if (whole == "torch._utils._rebuild_tensor_v2") return push(Maker::TypedTensor);
    if (whole == "torch._utils._rebuild_tensor_v3") return push(Maker::UntypedTensor);
    if (whole == "torch._utils._rebuild_parameter" || whole == "torch._utils._rebuild_parameter_with_state") {
      return push(Maker::Parameter);
    }
    if (whole == "torch.storage.UntypedStorage") return push(find_element_type(&ElementType::name, "U8"));
    for (const auto spelling : {&ElementType::torch_storage, &ElementType::torch_dtype}) {
      const ElementType* type = find_element_type(spelling, name);
      if (module == "torch" && type != nullptr) return push(type);
    }
    refuse(fmt::format("it names {}, and only tensor records are accepted", whole));
  }

  // ("storage", type, key, device, size)
  void push_storage(const Tuple& id) {
    if (id.size() != 5 || as<std::string_view>(id[0]) != "storage") refuse("a storage's id is malformed");
    push(Storage{as<std::string_view>(id[2]), as<const ElementType*>(id[1])});
  }

  void push_made(Maker maker, const Tuple& arguments) {
    if (maker == Maker::Dictionary && arguments.empty()) return push(Dictionary());
    if (maker == Maker::Parameter && !arguments.empty()) return push(as<const TensorRecord*>(arguments[0]));
    // (storage, offset, shape, strides, requires_grad, hooks[, dtype])
    const bool typed = maker == Maker::TypedTensor && arguments.size() == 6;
    const bool untyped = maker == Maker::UntypedTensor && arguments.size() == 7;
    if (!typed && !untyped) refuse("a record has the wrong number of fields");
    const auto& storage = as<Storage>(arguments[0]);
    const ElementType* type = typed ? storage.type : as<const ElementType*>(arguments[6]);
    tensors_.push_back(
        {std::string(storage.key), type, count(arguments[1]), counts(arguments[2]), counts(arguments[3])});
    if (tensors_.back().shape.size() != tensors_.back().strides.size())
      refuse("a tensor's strides do not match its shape");
    push(&std::as_const(tensors_).back());
  }

  void set_items(const Tuple& items) {
    auto& dictionary = as<Dictionary>(top());
    if (items.size() % 2 != 0) refuse("a key has no value");
    for (size_t i = 0; i < items.size(); i += 2) dictionary[as<std::string_view>(items[i])] = items[i + 1];
  }

  int64_t count(Value* value) const {
    if (as<int64_t>(value) < 0) refuse("a size is negative");
    return as<int64_t>(value);
  }

  Shape counts(Value* tuple) const {
    if (as<Tuple>(tuple).size() > kMaxDimensions) refuse("a tensor has too many dimensions");
    Shape values;
    for (Value* item : as<Tuple>(tuple)) values.push_back(count(item));
    return values;
  }

  template <class Held>
  Held& as(Value* value) const {
    auto* held = std::get_if<Held>(&value->held);
    if (held == nullptr) refuse("a value has the wrong type");
    return *held;
  }

  template <class Held>
  void push(Held held) {
    stack_.push_back(&values_.emplace_back(Value{std::move(held)}));
  }

  Tuple pop(size_t count) {
    if (count > stack_.size()) refuse("its stack runs empty");
    Tuple items(stack_.end() - static_cast<ptrdiff_t>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  Value* pop() { return pop(1).front(); }

  Value* top() const {
    if (stack_.empty()) refuse("its stack runs empty");
    return stack_.back();
  }

  Tuple pop_to_mark() {
    if (marks_.empty() || marks_.back() > stack_.size()) refuse("a mark is missing");
    const size_t mark = marks_.back();
    marks_.pop_back();
    return pop(stack_.size() - mark);
  }

  void remember(uint64_t index) { memo_[index] = top(); }

  void recall(uint64_t index) {
    if (!memo_.contains(index)) refuse("it refers to a value that it never stored");
    stack_.push_back(memo_[index]);
  }

  std::string_view take(uint64_t bytes) {
    if (bytes > rest_.size()) refuse("it ends too soon");
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(bytes);
    return taken;
  }

  Op next_op() { return static_cast<Op>(number(1)); }
  uint64_t number(uint64_t bytes) { return little_endian(take(bytes)); }

  int64_t signed_number(uint64_t bytes) {
    if (bytes > 8) refuse("an integer is too large");
    if (bytes == 0) return 0;
    const uint64_t unused_bits = 64 - 8 * bytes;
    return static_cast<int64_t>(number(bytes) << unused_bits) >> unused_bits;
  }

  std::string_view text(uint64_t bytes) {
    if (bytes > kMaxTextBytes) refuse("a name is too long");
    return take(bytes);
  }

  std::string_view line() {
    const std::string_view name = text(std::min(rest_.find('\n'), rest_.size()));
    take(1);
    return name;
  }

  [[noreturn]] void refuse(std::string_view cause) const {
    throw InputError(fmt::format("{}: not a plain dictionary of tensors: {}", source_name_, cause));
  }

  std::string_view rest_;
  std::string source_name_;
  std::deque<Value> values_;
  std::deque<TensorRecord> tensors_;
  Tuple stack_;
  std::vector<size_t> marks_;
  std::map<uint64_t, Value*> memo_;
};

}  // namespace

std::map<std::string, TensorRecord> read_tensor_pickle(std::string_view pickle,
                                                       const std::string& source_name) {
  return Unpickler(pickle, source_name).read();
}

}  // namespace gorgon
