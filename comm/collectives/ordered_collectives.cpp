#include "comm/collectives/ordered_collectives.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

// Allocated once, because recorded steps keep its address. Larger matrices go through it in slices.
constexpr size_t kScratchBytes = size_t{32} << 20;
// Up to here one trip that brings every rank everything takes less time than two small ones.
constexpr size_t kGatheredBytes = size_t{32} << 10;
constexpr size_t kPieceBytes = 1024;  // What one team sums.

class OrderedCollectives : public Collectives {
 public:
  OrderedCollectives(Backend& backend, std::unique_ptr<Collectives> transport)
      : backend_(&backend), transport_(std::move(transport)), scratch_(backend.allocate(kScratchBytes)) {}

  int rank() const override { return transport_->rank(); }
  int size() const override { return transport_->size(); }
  size_t minimum(size_t value) override { return transport_->minimum(value); }
  void check() override { transport_->check(); }

  void all_gather(const void* source, void* target, size_t bytes) override {
    transport_->all_gather(source, target, bytes);
  }

  void all_to_all(const void* source, void* target, size_t bytes) override {
    transport_->all_to_all(source, target, bytes);
  }

  void all_reduce(const Matrix& matrix) override {
    const size_t ranks = size();
    std::byte* next = matrix.row(0);
    for (size_t left = matrix.rows * matrix.row_bytes(); left > 0;) {
      const size_t pieces_each = std::min(left / ranks, kScratchBytes / (ranks + 1)) / kPieceBytes;
      const bool scatters = left > kGatheredBytes && pieces_each > 0;
      const size_t done = scatters ? pieces_each * kPieceBytes * ranks : left;
      if (scatters) {
        scatter_and_gather(next, pieces_each, matrix.dtype);
      } else {
        gather_all(next, left, matrix.dtype);
      }
      next += done;
      left -= done;
    }
  }

 private:
  static Matrix as_rows(void* data, size_t rows, size_t row_bytes, DType dtype) {
    const auto cols = static_cast<int>(row_bytes / size_of(dtype));
    return {data, dtype, static_cast<int>(rows), cols, cols};
  }

  void scatter_and_gather(std::byte* data, size_t pieces_each, DType dtype) {
    const size_t bytes_each = pieces_each * kPieceBytes;
    std::byte* sums = static_cast<std::byte*>(scratch_.get()) + size() * bytes_each;
    transport_->all_to_all(data, scratch_.get(), bytes_each);
    backend_->run({SumParts{scratch_.get(), size(), as_rows(sums, pieces_each, kPieceBytes, dtype)}});
    transport_->all_gather(sums, data, bytes_each);
  }

  void gather_all(std::byte* data, size_t bytes, DType dtype) {
    const size_t piece = std::gcd(bytes, kPieceBytes);
    transport_->all_gather(data, scratch_.get(), bytes);
    backend_->run({SumParts{scratch_.get(), size(), as_rows(data, bytes / piece, piece, dtype)}});
  }

  Backend* backend_;
  std::unique_ptr<Collectives> transport_;
  Buffer scratch_;
};

}  // namespace

std::unique_ptr<Collectives> make_ordered_collectives(Backend& backend,
                                                      std::unique_ptr<Collectives> transport) {
  return std::make_unique<OrderedCollectives>(backend, std::move(transport));
}

}  // namespace gorgon
