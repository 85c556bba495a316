#pragma once

#include "comm/collectives/collectives.h"
#include "kernels/backend.h"

namespace gorgon {

// A rank with nobody to talk to. Told that there are more, it computes rank 0's share of their work,
// which is good for timing and for sizing memory, but gives no meaningful tokens.
class SoloCollectives : public Collectives {
 public:
  explicit SoloCollectives(Backend& backend, int size = 1) : backend_(&backend), size_(size) {}

  int rank() const override { return 0; }
  int size() const override { return size_; }
  void all_reduce(const Matrix& /*matrix*/) override {}
  void all_gather(const void* source, void* target, size_t bytes) override {
    if (target != source) backend_->copy(target, source, bytes);
  }
  void all_to_all(const void* source, void* target, size_t bytes) override {
    backend_->copy(target, source, size_ * bytes);
  }
  size_t minimum(size_t value) override { return value; }

 private:
  Backend* backend_;
  int size_;
};

}  // namespace gorgon
