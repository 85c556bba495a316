#include "comm/collectives/exchange_trial.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>
#include <vector>

#include "comm/link.h"
#include "kernels/shared/ops.h"

namespace gorgon {
namespace {

constexpr int kDepth = 1024;  // Enough that an exchange which did not wait would meet half a product.
constexpr int kRounds = 4;    // More than any exchange has buffers.
constexpr int kReplays = 3;
constexpr uint64_t kRecordingKey = ~uint64_t{0};
constexpr double kAnyOrderError = 0.05;

void wait_for(Backend& backend, Collectives& exchange) {
  const Mark done = backend.mark();
  while (!backend.reached(done)) {
    exchange.check();
    std::this_thread::yield();
  }
  exchange.check();
}

bool agree(const std::vector<float>& actual, const std::vector<float>& expected, SumOrder order) {
  if (order == SumOrder::ByRank) return actual == expected;
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  return std::sqrt(error) <= kAnyOrderError * std::sqrt(norm);
}

// The products and sums of a few layers.
class Layers {
 public:
  Layers(Backend& backend, Collectives& exchange, const ExchangeShape& shape, int rows)
      : backend_(&backend), arena_(backend), weight_(arena_.matrix(shape.width, kDepth, shape.dtype)) {
    fill_random(backend, weight_, 1 / std::sqrt(float{kDepth}), 0);
    const Matrix scales = arena_.matrix(1, shape.width, DType::F32);
    fill_random(backend, scales, 1, 1);
    NormArgs norm{.residual = arena_.matrix(rows, shape.width, DType::F32),
                  .delta = summed_matrix(rows, shape.width, shape.dtype, arena_, exchange),
                  .weight = scales.row<float>(0),
                  .epsilon = 1e-5F,
                  .out = {}};
    for (int round = 0; round < kRounds; ++round) {
      inputs_.push_back(arena_.matrix(rows, kDepth, shape.dtype));
      fill_random(backend, inputs_.back(), 1, 2 + round + kRounds * exchange.rank());
      norm.out = arena_.matrix(rows, shape.width, round % 2 == 0 ? shape.dtype : DType::FP8);
      norm.starts_residual = round == 0;
      norms_.push_back(norm);
    }
  }

  void run(const std::function<void(const NormArgs&)>& sum_and_norm) const {
    for (int round = 0; round < kRounds; ++round) {
      backend_->linear(inputs_[round], weight_, norms_[round].delta);
      sum_and_norm(norms_[round]);
    }
  }

  // Leaves noise behind, so that a later run cannot pass by writing nothing.
  std::vector<float> take_results() const {
    std::vector<float> all;
    for (const NormArgs& norm : norms_) {
      std::ranges::copy(read_matrix(*backend_, norm.out), std::back_inserter(all));
      fill_random(*backend_, norm.out, 1, 0);
    }
    return all;
  }

 private:
  Backend* backend_;
  Arena arena_;
  Matrix weight_;
  std::vector<Matrix> inputs_;
  std::vector<NormArgs> norms_;
};

std::string try_sums(World& world, Backend& backend, Collectives& exchange, const ExchangeShape& shape,
                     SumOrder order, int rows) {
  const Layers layers(backend, exchange, shape, rows);
  layers.run([&](const NormArgs& norm) { plain_sum_and_norm(world, backend, norm); });
  const std::vector<float> expected = layers.take_results();
  const auto fused = [&] {
    layers.run([&](const NormArgs& norm) {
      if (!norm.starts_residual) return exchange.sum_and_norm(backend, norm);
      exchange.all_reduce(norm.delta);  // As EAGLE-3 needs it.
      backend.add_norm(norm);
    });
  };
  std::string failure = world.first_failure([&] {
    // A wrong sum ends nothing early, since the other ranks would wait for this one.
    bool right = true;
    for (int run = 0; run <= kReplays; ++run) {
      if (run == 0) {
        fused();  // NCCL connects on first use, which a recording would not allow.
      } else {
        backend.replay(kRecordingKey, fused);
      }
      wait_for(backend, exchange);
      right &= agree(layers.take_results(), expected, order);
    }
    if (!right) throw std::runtime_error(fmt::format("its sum of {} rows is wrong", rows));
  });
  backend.forget_recordings();
  return failure;
}

void try_gathers(Backend& backend, Collectives& exchange) {
  constexpr size_t kWords = 10'000;
  const size_t ranks = exchange.size();
  const size_t rank = exchange.rank();
  const size_t round_words = ranks * kWords;
  // A rank sends the numbers from rank * sent.size() on, as [round, receiver, word].
  std::vector<uint32_t> sent(kRounds * round_words);
  std::iota(sent.begin(), sent.end(), rank * sent.size());
  Arena arena(backend);
  const uint32_t* source = arena.copy_of(sent);
  auto* gathered = arena.array<uint32_t>(sent.size());
  auto* scattered = arena.array<uint32_t>(sent.size());
  backend.overlap("trial", [&] {
    for (size_t first = 0; first < sent.size(); first += round_words) {
      exchange.all_gather(source + first, gathered + first, kWords * sizeof(uint32_t));
      exchange.all_to_all(source + first, scattered + first, kWords * sizeof(uint32_t));
    }
  });
  wait_for(backend, exchange);
  for (const auto& [target, receiver] : {std::pair{gathered, size_t{0}}, std::pair{scattered, rank}}) {
    const std::vector<uint32_t> words = read_array(backend, target, sent.size());
    for (size_t i = 0; i < words.size(); ++i) {
      const size_t sender = i % round_words / kWords;
      if (words[i] != sender * sent.size() + i / round_words * round_words + receiver * kWords + i % kWords)
        throw std::runtime_error(fmt::format("what it got from rank {} is wrong", sender));
    }
  }
}

}  // namespace

void plain_sum_and_norm(World& world, Backend& backend, const NormArgs& args) {
  const size_t bytes = args.delta.rows * args.delta.row_bytes();
  const std::vector<std::byte> own = read_array(backend, args.delta.row(0), bytes);
  std::vector<std::byte> all(bytes * world.size());
  world.link().all_gather(own.data(), all.data(), bytes);
  Arena arena(backend);
  backend.run({SumParts{arena.copy_of(all), world.size(), args.delta}});
  backend.add_norm(args);
  backend.synchronize();
}

std::string try_exchange(World& world, Backend& backend, Collectives& exchange, const ExchangeShape& shape,
                         SumOrder order) {
  // One row, a few, and more than any rank count sums in one hop.
  for (const int rows : {1, 3, 67}) {
    std::string failure = try_sums(world, backend, exchange, shape, order, std::min(rows, shape.rows));
    if (!failure.empty()) return failure;
  }
  return world.first_failure([&] { try_gathers(backend, exchange); });
}

}  // namespace gorgon
