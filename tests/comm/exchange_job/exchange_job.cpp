// Soaks the ranks' exchange, or offers the start-up test a faulty one.

#include <array>
#include <random>

#include "cli/command.h"
#include "cli/flags/engine_flags.h"
#include "comm/collectives/exchange_trial.h"
#include "core/io/report.h"
#include "launch/rank_exchange.h"
#include "tests/comm/exchange_job/probes.h"

namespace gorgon {
namespace {

constexpr int kPoolRows = 400;
constexpr int kRounds = 4;

enum class Fault { None, Sum, Gather };

// On rank 1, gets two bytes wrong in sums of many rows, or in gathers.
class Faulty : public Collectives {
 public:
  Faulty(Backend& backend, Collectives& real, Fault fault)
      : backend_(&backend), real_(&real), fault_(real.rank() == 1 ? fault : Fault::None) {}

  int rank() const override { return real_->rank(); }
  int size() const override { return real_->size(); }
  size_t minimum(size_t value) override { return real_->minimum(value); }
  void* exchange_memory(size_t bytes) override { return real_->exchange_memory(bytes); }
  void all_reduce(const Matrix& matrix) override { real_->all_reduce(matrix); }
  void all_to_all(const void* source, void* target, size_t bytes) override {
    real_->all_to_all(source, target, bytes);
  }

  void all_gather(const void* source, void* target, size_t bytes) override {
    real_->all_gather(source, target, bytes);
    if (fault_ == Fault::Gather) spoil(target);
  }

  void sum_and_norm(Backend& backend, const NormArgs& args) override {
    real_->sum_and_norm(backend, args);
    if (fault_ == Fault::Sum && args.out.rows > 40) spoil(args.out.row(40));
  }

 private:
  void spoil(void* data) { backend_->copy(data, static_cast<char*>(data) + 4, 2); }

  Backend* backend_;
  Collectives* real_;
  Fault fault_;
};

// Each pass sums a random run of a pool's rows, whose right results are known.
class Soak {
 public:
  Soak(World& world, Backend& backend, Collectives& exchange, const ExchangeShape& shape)
      : backend_(&backend), exchange_(&exchange), arena_(backend), wrong_(arena_.array<uint32_t>(1)) {
    const auto matrix = [&](DType dtype) { return arena_.matrix(kPoolRows, shape.width, dtype); };
    const Matrix weight = arena_.matrix(1, shape.width, DType::F32);
    fill_random(backend, weight, 1, 0);
    norm_ = {matrix(DType::F32),
             summed_matrix(kPoolRows, shape.width, shape.dtype, arena_, exchange),
             weight.row<float>(0),
             1e-5F,
             {}};
    for (int round = 0; round < kRounds; ++round) {
      const DType type = round % 2 == 0 ? DType::FP8 : shape.dtype;
      Round& made =
          rounds_.at(round) = {matrix(shape.dtype), matrix(shape.dtype), matrix(type), matrix(type)};
      fill_random(backend, made.part, 1, 1 + round + kRounds * world.rank());
      backend.convert(made.part, made.sum, nullptr);
      plain_sum_and_norm(world, backend,
                         {norm_.residual, made.sum, norm_.weight, norm_.epsilon, made.expected, round == 0});
    }
    gathered_ = arena_.matrix(kPoolRows * world.size(), shape.width, shape.dtype);
  }

  // Every rank draws the same numbers.
  void queue_pass(std::mt19937& random) {
    const auto below = [&](int limit) { return static_cast<int>(random() % limit); };
    const int count = 1 + below(std::array{8, 8, 70, 70, 70, 300}.at(below(6)));
    const int first = below(kPoolRows - count);
    const Range rows{first, first + count};
    NormArgs norm = norm_;
    norm.delta = norm_.delta.first(count);
    for (const Round& round : rounds_) {
      const int late = below(8 * exchange_->size());
      const int microseconds = below(100);
      if (late == exchange_->rank()) queue_delay(*backend_, microseconds);
      backend_->convert(round.part.slice(rows), norm.delta, nullptr);
      norm.out = round.actual.first(count);
      norm.starts_residual = &round == &rounds_.front();
      exchange_->sum_and_norm(*backend_, norm);
      queue_comparison(*backend_, norm.out, round.expected.slice(rows), wrong_);
    }
    if (below(4) != 0) return;
    backend_->convert(rounds_[0].part.slice(rows), norm.delta, nullptr);
    exchange_->all_reduce(norm.delta);
    exchange_->all_gather(norm.delta.data, gathered_.data, count * norm.delta.row_bytes());
    const int sender = below(exchange_->size());
    queue_comparison(*backend_, gathered_.slice({sender * count, (sender + 1) * count}),
                     rounds_[0].sum.slice(rows), wrong_);
  }

  // Shows that the comparison can fail.
  void queue_mismatch() {
    queue_comparison(*backend_, rounds_[0].sum.first(1), rounds_[1].sum.first(1), wrong_);
  }

  int64_t wrong_words() const { return read_array(*backend_, wrong_, 1).front(); }

 private:
  struct Round {
    Matrix part;
    Matrix sum;
    Matrix expected;
    Matrix actual;
  };

  Backend* backend_;
  Collectives* exchange_;
  Arena arena_;
  uint32_t* wrong_;
  NormArgs norm_;
  std::array<Round, kRounds> rounds_;
  Matrix gathered_;
};

class ExchangeJob : public Command {
 public:
  void declare(OptionTable& options) override {
    options.add("exchanges", exchanges_, "Soak with this many fused sums");
    options.add("width", width_, "");
    options.add("absent-rank", absent_rank_, "Then sum once more without this rank");
    declare_devices(options, flags_);
  }

  ExitCode run(const Invocation& invocation) override {
    World& world = invocation.world;
    const RankDevice device = open_rank_device(world, flags_);
    Backend& backend = *device.backend;
    const ExchangeShape shape{kPoolRows, width_, backend.is_gpu() ? DType::BF16 : DType::F32};
    const RankExchange real = connect_ranks(world, device, flags_.exchange, shape);
    Report report;
    for (const auto& [name, fault] :
         {std::pair{"sound", Fault::None}, {"bad_sum", Fault::Sum}, {"bad_gather", Fault::Gather}}) {
      const RankExchange chosen = prefer_peers(
          world, backend, shape, {std::make_unique<Faulty>(backend, *real.collectives, fault), ""},
          {real.collectives, "fallback", "", false});
      report.add(name, world.all_gather(chosen.name + " " + chosen.why_not_peer));
    }
    if constexpr (kHasCuda) {
      if (exchanges_ > 0) soak(world, backend, *real.collectives, shape, report);
    }
    if (absent_rank_ >= 0)
      report.add("absence", world.all_gather(sum_without_a_rank(backend, *real.collectives, shape)));
    invocation.print(report.add("exchange", real.name).json());
    return ExitCode::Done;
  }

 private:
  void soak(World& world, Backend& backend, Collectives& exchange, const ExchangeShape& shape,
            Report& report) const {
    Soak passes(world, backend, exchange, shape);
    exchange.set_patience(20);
    std::mt19937 random(world.size());
    backend.overlap("soak", [&] {
      for (int done = 0; done < exchanges_; done += kRounds) {
        passes.queue_pass(random);
        exchange.check();
      }
    });
    report.add("wrong_words", world.all_gather(std::to_string(passes.wrong_words())));
    exchange.check();
    passes.queue_mismatch();
    report.add("after_a_mismatch", passes.wrong_words());
  }

  std::string sum_without_a_rank(Backend& backend, Collectives& exchange, const ExchangeShape& shape) const
      try {
    Arena arena(backend);
    exchange.set_patience(0.5);
    if (exchange.rank() != absent_rank_)
      exchange.all_reduce(summed_matrix(1, shape.width, shape.dtype, arena, exchange));
    backend.synchronize();
    exchange.check();
    return "";
  } catch (const std::runtime_error& error) {
    return error.what();
  }

  EngineFlags flags_;
  int exchanges_ = 0;
  int width_ = 8192;
  int absent_rank_ = -1;
};

}  // namespace
}  // namespace gorgon

int main(int argc, char** argv) {
  gorgon::ExchangeJob job;
  return gorgon::run_program(job, argc, argv);
}
