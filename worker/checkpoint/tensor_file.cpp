#include "worker/checkpoint/tensor_file.h"

#include <fcntl.h>
#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "core/errors.h"

namespace gorgon {

TensorFile::TensorFile(std::filesystem::path path) : path_(std::move(path)) {
  std::error_code error;
  size_ = file_size(path_, error);
  if (error) refuse(error.message());
  descriptor_ = open(path_.c_str(), O_RDONLY | O_CLOEXEC);
  if (descriptor_ < 0) refuse(std::generic_category().message(errno));
  posix_fadvise(descriptor_, 0, 0, POSIX_FADV_SEQUENTIAL);
}

TensorFile::~TensorFile() { close(descriptor_); }

void TensorFile::require(uint64_t offset, uint64_t bytes, std::string_view what) const {
  if (offset <= size_ && bytes <= size_ - offset) return;
  refuse(fmt::format("the file is truncated or damaged: {} takes {} bytes from byte {}, but the file has {}",
                     what, bytes, offset, size_));
}

std::string TensorFile::read(uint64_t offset, uint64_t bytes, std::string_view what) const {
  require(offset, bytes, what);
  std::string data(bytes, '\0');
  iovec buffer{data.data(), data.size()};
  if (bytes > 0) scatter(offset, {&buffer, 1});
  return data;
}

void TensorFile::scatter(uint64_t offset, std::span<iovec> buffers) const {
  while (!buffers.empty()) {
    const auto count = static_cast<int>(std::min<size_t>(buffers.size(), IOV_MAX));
    const ssize_t result = preadv(descriptor_, buffers.data(), count, static_cast<off_t>(offset));
    if (result < 0 && errno == EINTR) continue;
    if (result < 0) refuse(std::generic_category().message(errno));
    if (result == 0) refuse("the file was truncated while it was being read");
    auto filled = static_cast<size_t>(result);
    offset += filled;
    while (!buffers.empty() && filled >= buffers.front().iov_len) {
      filled -= buffers.front().iov_len;
      buffers = buffers.subspan(1);
    }
    if (filled > 0) {
      iovec& partial = buffers.front();
      partial = {static_cast<char*>(partial.iov_base) + filled, partial.iov_len - filled};
    }
  }
}

void TensorFile::prefetch(uint64_t offset, uint64_t bytes) const {
  posix_fadvise(descriptor_, static_cast<off_t>(offset), static_cast<off_t>(bytes), POSIX_FADV_WILLNEED);
}

void TensorFile::refuse(std::string_view cause) const {
  throw InputError(fmt::format("{}: {}", path_.string(), cause));
}

uint64_t little_endian(std::string_view bytes) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) value |= uint64_t{static_cast<uint8_t>(bytes[i])} << (8 * i);
  return value;
}

}  // namespace gorgon
