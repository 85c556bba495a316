#include "tools/bench/exchange_timing.h"

#include "tools/bench/timing.h"

namespace gorgon {
namespace {

double time_calls(Backend& backend, int calls, const std::function<void()>& call) {
  const auto repeat = [&] {
    for (int index = 0; index < calls; ++index) call();
  };
  call();
  const double seconds = median_of_runs(5, [&] {
    backend.replay(0, repeat);  // So that the timed one starts with the ranks in step.
    return device_seconds(backend, [&] { backend.replay(0, repeat); });
  });
  backend.forget_recordings();
  return seconds / calls;
}

}  // namespace

std::vector<ExchangeTime> time_exchange(Backend& backend, Collectives& collectives, int width, DType dtype) {
  Arena arena(backend);
  const Matrix delta = summed_matrix(kMostTimedRows, width, dtype, arena, collectives);
  const Matrix residual = arena.matrix(kMostTimedRows, width, DType::F32);
  const Matrix out = arena.matrix(kMostTimedRows, width, DType::FP8);
  const float* weight = arena.array<float>(width);
  fill_random(backend, delta, 0, 0);  // Anything else would double with every sum.
  std::vector<ExchangeTime> times;
  for (const int rows : {1, 16, 64, 256, kMostTimedRows}) {
    const int calls = !backend.is_gpu() ? 1 : rows <= 64 ? 32 : 4;
    const NormArgs norm{residual.first(rows), delta.first(rows), weight, 1e-5F, out.first(rows)};
    times.push_back({rows, time_calls(backend, calls, [&] { collectives.all_reduce(norm.delta); }),
                     time_calls(backend, calls, [&] { collectives.sum_and_norm(backend, norm); })});
    collectives.check();
  }
  return times;
}

}  // namespace gorgon
