#pragma once

#include <array>

#include "kernels/cuda/handles.h"

namespace gorgon::cuda {

// Copies uploads through pinned memory, so that the caller neither waits for the stream nor has to keep
// its bytes. It waits only when a whole ring of uploads is still pending.
class UploadRing {
 public:
  UploadRing();
  void upload(cudaStream_t stream, void* target, const void* host, size_t bytes);

 private:
  static constexpr size_t kSections = 8;
  static constexpr size_t kSectionBytes = size_t{4} << 20;

  Buffer memory_;
  std::array<Event, kSections> drained_;
  size_t section_ = 0;
  size_t used_ = 0;
};

}  // namespace gorgon::cuda
