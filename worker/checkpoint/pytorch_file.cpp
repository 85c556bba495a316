#include "worker/checkpoint/pytorch_file.h"

#include <fmt/core.h>

#include "worker/checkpoint/pickle.h"
#include "worker/checkpoint/zip_directory.h"

namespace gorgon {
namespace {

constexpr uint64_t kMaxPickleBytes = 4 << 20;  // A tensor's record takes about 150.

// The shape's product must be known not to overflow.
bool is_row_major(const TensorRecord& record) {
  int64_t dense_stride = 1;
  for (size_t axis = record.shape.size(); axis-- > 0;) {
    if (record.shape[axis] > 1 && record.strides[axis] != dense_stride) return false;
    dense_stride *= record.shape[axis];
  }
  return true;
}

void place(StoredTensor& tensor, const TensorRecord& record, ByteRange storage) {
  const uint64_t capacity = storage.bytes / record.type->bytes;
  const uint64_t first = record.first_element;
  if (tensor.elements() > 0 && !is_row_major(record))
    tensor.refuse("is not contiguous; save it after .contiguous()");
  if (first > capacity || tensor.elements() > capacity - first) tensor.refuse("does not fit in its storage");
  tensor.offset = storage.offset + first * record.type->bytes;
}

}  // namespace

TensorTable read_pytorch_file(const std::shared_ptr<const TensorFile>& file) {
  const std::string magic = file->read(0, 2, "the first header");
  if (magic.starts_with('\x80'))
    file->refuse("a bare pickle, as PyTorch wrote before 1.6; save it again with a newer torch.save");
  if (magic != "PK") file->refuse("not a PyTorch archive");

  const auto members = read_zip_directory(*file);
  // All members lie in one folder, of any name.
  const std::string first = members.empty() ? "" : members.begin()->first;
  const std::string folder = first.substr(0, first.find('/') + 1);
  const auto member = [&](const std::string& name) {
    if (!members.contains(folder + name)) file->refuse(fmt::format("the archive lacks {}{}", folder, name));
    return members.at(folder + name);
  };
  const auto contents = [&](const std::string& name) {
    const ByteRange range = member(name);
    if (range.bytes > kMaxPickleBytes)
      file->refuse(fmt::format("{} is too large for a list of tensors", name));
    return file->read(range.offset, range.bytes, name);
  };
  if (members.contains(folder + "byteorder") && contents("byteorder") != "little")
    file->refuse("its tensors are not little-endian");

  TensorTable tensors;
  for (const auto& [name, record] : read_tensor_pickle(contents("data.pkl"), file->path())) {
    StoredTensor tensor{name, file, record.type, record.shape};
    place(tensor, record, member("data/" + record.storage));
    tensors.emplace(name, std::move(tensor));
  }
  return tensors;
}

}  // namespace gorgon
