#include "comm/collectives/mpi_collectives.h"

#include <algorithm>
#include <stdexcept>
#include <vector>

#include "comm/collectives/ordered_collectives.h"
#include "comm/link.h"

namespace gorgon {
namespace {

class MpiTransport : public Collectives {
 public:
  explicit MpiTransport(Link& link) : link_(&link) {}

  int rank() const override { return link_->rank(); }
  int size() const override { return link_->size(); }

  void all_reduce(const Matrix& /*matrix*/) override {
    throw std::logic_error("MPI only moves bytes: its own sums would change order with the row count");
  }

  void all_gather(const void* source, void* target, size_t bytes) override {
    link_->all_gather(source, target, bytes);
  }

  void all_to_all(const void* source, void* target, size_t bytes) override {
    link_->all_to_all(source, target, bytes);
  }

  size_t minimum(size_t value) override {
    std::vector<size_t> values(size());
    link_->all_gather(&value, values.data(), sizeof value);
    return std::ranges::min(values);
  }

 private:
  Link* link_;
};

}  // namespace

std::unique_ptr<Collectives> make_mpi_collectives(Backend& backend, World& world) {
  return make_ordered_collectives(backend, std::make_unique<MpiTransport>(world.link()));
}

}  // namespace gorgon
