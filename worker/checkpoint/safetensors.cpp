#include "worker/checkpoint/safetensors.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <ostream>

#include "core/ids.h"
#include "core/io/json_file.h"
#include "core/io/replace_file.h"

namespace gorgon {
namespace {

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // The format's own limit.

StoredTensor read_entry(const std::shared_ptr<const TensorFile>& file, const std::string& name,
                        const JsonField& entry, uint64_t data_start) {
  const std::string type = entry["dtype"].text();
  StoredTensor tensor{name, file, find_element_type(&ElementType::name, type), {}};
  if (tensor.type == nullptr) tensor.refuse(fmt::format("has type {}, which is not supported", type));
  if (!entry["shape"]) entry["shape"].refuse("is missing");
  for (const JsonField& extent : entry["shape"].items()) tensor.shape.push_back(extent.integer(0, INT64_MAX));

  const auto offsets = entry["data_offsets"].items();
  if (offsets.size() != 2) entry["data_offsets"].refuse("must be two offsets");
  const int64_t begin = offsets[0].integer(0, INT64_MAX);
  const uint64_t bytes = offsets[1].integer(begin, INT64_MAX) - begin;
  if (bytes != tensor.bytes()) {
    tensor.refuse(fmt::format("has {} bytes, but its shape and type take {}", bytes, tensor.bytes()));
  }
  tensor.offset = data_start + begin;
  file->require(tensor.offset, bytes, "tensor " + name);
  return tensor;
}

std::string header_of(const std::vector<HostTensor>& tensors) {
  std::string header = R"({"__metadata__":{"format":"pt"})";
  size_t begin = 0;
  for (const HostTensor& tensor : tensors) {
    const int64_t elements =
        std::accumulate(tensor.shape.begin(), tensor.shape.end(), int64_t{1}, std::multiplies());
    if (elements != std::ssize(tensor.values) + std::ssize(tensor.integers) ||
        tensor.name.find_first_of("\"\\") != std::string::npos) {
      throw std::invalid_argument(fmt::format("tensor {} has a bad name or shape", tensor.name));
    }
    const auto* type =
        std::find_if(kElementTypes.begin(), kElementTypes.end(), [&](const ElementType& known) {
          return tensor.integers.empty() ? known.dtype == tensor.dtype : known.name == "I64";
        });
    const size_t end = begin + elements * type->bytes;
    header += fmt::format(R"(,"{}":{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", tensor.name,
                          type->name, fmt::join(tensor.shape, ","), begin, end);
    begin = end;
  }
  header += '}';
  header.resize(round_up(header.size(), kLengthBytes), ' ');
  return header;
}

}  // namespace

TensorTable read_safetensors(const std::shared_ptr<const TensorFile>& file) {
  const uint64_t header_bytes = little_endian(file->read(0, kLengthBytes, "the header's length"));
  if (header_bytes > kMaxHeaderBytes) file->refuse("not a safetensors file");
  const JsonField header =
      JsonField::parse(file->read(kLengthBytes, header_bytes, "the header"), file->path());
  TensorTable tensors;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__")
      tensors.emplace(name, read_entry(file, name, header[name], kLengthBytes + header_bytes));
  }
  return tensors;
}

void write_safetensors(const std::filesystem::path& file, const std::vector<HostTensor>& tensors) {
  const std::string header = header_of(tensors);
  replace_file(file, [&](std::ostream& stream) {
    const auto put = [&](uint64_t number) {
      for (uint64_t i = 0; i < kLengthBytes; ++i) stream.put(static_cast<char>(number >> (8 * i)));
    };
    put(header.size());
    stream << header;
    for (const HostTensor& tensor : tensors) {
      std::string stored(tensor.values.size() * size_of(tensor.dtype), '\0');
      from_floats(tensor.values.data(), stored.data(), tensor.dtype, tensor.values.size());
      stream << stored;
      std::ranges::for_each(tensor.integers, put);
    }
  });
}

}  // namespace gorgon
