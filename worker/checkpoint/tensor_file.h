#pragma once

#include <sys/uio.h>

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <string_view>

namespace gorgon {

// An open file of weights, which any thread may read at any offset. Throws InputError, naming the file.
class TensorFile {
 public:
  explicit TensorFile(std::filesystem::path path);
  ~TensorFile();
  TensorFile(const TensorFile&) = delete;
  TensorFile& operator=(const TensorFile&) = delete;

  const std::filesystem::path& path() const { return path_; }
  uint64_t size() const { return size_; }

  // Throws unless these bytes are in the file. `what` names them.
  void require(uint64_t offset, uint64_t bytes, std::string_view what) const;
  std::string read(uint64_t offset, uint64_t bytes, std::string_view what) const;
  // Fills the buffers, which it uses up, from consecutive bytes.
  void scatter(uint64_t offset, std::span<iovec> buffers) const;
  // Starts one large read into the page cache, ahead of many small ones.
  void prefetch(uint64_t offset, uint64_t bytes) const;

  [[noreturn]] void refuse(std::string_view cause) const;

 private:
  std::filesystem::path path_;
  uint64_t size_ = 0;
  int descriptor_ = -1;
};

// The number that up to 8 bytes spell, least significant first.
uint64_t little_endian(std::string_view bytes);

}  // namespace gorgon
