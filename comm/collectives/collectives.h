#pragma once

#include <cstddef>

#include "kernels/backend.h"

namespace gorgon {

// Joins the ranks' results, in the backend's queue and on its memory. Every rank makes the same calls.
class Collectives {
 public:
  virtual ~Collectives() = default;

  virtual int rank() const = 0;
  virtual int size() const = 0;

  // Memory that all_reduce is faster on, or null. Every caller gets the same, and it is not zeroed.
  virtual void* exchange_memory(size_t /*bytes*/) { return nullptr; }
  // Sums the matrix over the ranks, in place. Every rank gets the same bits.
  virtual void all_reduce(const Matrix& matrix) = 0;
  // target[r * bytes, (r + 1) * bytes) = rank r's source, which may be this rank's part of the target.
  virtual void all_gather(const void* source, void* target, size_t bytes) = 0;
  // target[r * bytes, (r + 1) * bytes) = rank r's source[rank() * bytes, (rank() + 1) * bytes).
  virtual void all_to_all(const void* source, void* target, size_t bytes) = 0;
  // all_reduce(args.delta) and add_norm(args), fused if that can be. Afterwards the delta is undefined,
  // and a row of the residual may be on just one rank: the same in all calls with as many rows of delta.
  virtual void sum_and_norm(Backend& backend, const NormArgs& args) {
    all_reduce(args.delta);
    backend.add_norm(args);
  }
  // The least of the ranks' host values. It waits, so it is for start-up.
  virtual size_t minimum(size_t value) = 0;
  // Throws if a peer has failed. Call it while waiting for the backend.
  virtual void check() {}
};

}  // namespace gorgon
