#include "comm/collectives/ordered_collectives.h"

#include <algorithm>
#include <utility>

#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

// Allocated once, because recorded steps keep its address. Larger matrices go through it in slices.
constexpr size_t kGatherBytes = size_t{64} << 20;

class OrderedCollectives : public Collectives {
 public:
  OrderedCollectives(Backend& backend, std::unique_ptr<Collectives> transport)
      : backend_(&backend), transport_(std::move(transport)), parts_(backend.allocate(kGatherBytes)) {}

  int rank() const override { return transport_->rank(); }
  int size() const override { return transport_->size(); }
  size_t minimum(size_t value) override { return transport_->minimum(value); }
  void check() override { transport_->check(); }

  void all_gather(const void* source, void* target, size_t bytes) override {
    transport_->all_gather(source, target, bytes);
  }

  void all_reduce(const Matrix& matrix) override {
    if (size() == 1) return;
    const auto slice_rows = static_cast<int>(kGatherBytes / size() / matrix.row_bytes());
    for (int first = 0; first < matrix.rows; first += slice_rows) {
      const Matrix slice = matrix.slice({first, std::min(matrix.rows, first + slice_rows)});
      transport_->all_gather(slice.data, parts_.get(), slice.rows * slice.row_bytes());
      backend_->run({SumParts{parts_.get(), size(), slice}});
    }
  }

 private:
  Backend* backend_;
  std::unique_ptr<Collectives> transport_;
  Buffer parts_;
};

}  // namespace

std::unique_ptr<Collectives> make_ordered_collectives(Backend& backend,
                                                      std::unique_ptr<Collectives> transport) {
  return std::make_unique<OrderedCollectives>(backend, std::move(transport));
}

}  // namespace gorgon
