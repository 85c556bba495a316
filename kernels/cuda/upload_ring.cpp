#include "kernels/cuda/upload_ring.h"

#include <algorithm>
#include <cstring>

namespace gorgon::cuda {

UploadRing::UploadRing() : memory_(allocate_pinned(kSections * kSectionBytes)) {
  std::ranges::generate(drained_, make_event);
}

void UploadRing::upload(cudaStream_t stream, void* target, const void* host, size_t bytes) {
  for (size_t done = 0; done < bytes;) {
    if (used_ == kSectionBytes) {
      check(cudaEventRecord(drained_.at(section_).get(), stream), "upload");
      section_ = (section_ + 1) % kSections;
      used_ = 0;
      check(cudaEventSynchronize(drained_.at(section_).get()), "upload");
    }
    const size_t count = std::min(bytes - done, kSectionBytes - used_);
    char* staged = static_cast<char*>(memory_.get()) + section_ * kSectionBytes + used_;
    std::memcpy(staged, static_cast<const char*>(host) + done, count);
    check(cudaMemcpyAsync(static_cast<char*>(target) + done, staged, count, cudaMemcpyHostToDevice, stream),
          "upload");
    used_ += round_up<size_t>(count, 256);
    done += count;
  }
}

}  // namespace gorgon::cuda
