#include <gtest/gtest.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <fstream>

#include "kernels/cpu/host_memory.h"
#include "kernels/cpu/thread_pool.h"

namespace gorgon::cpu {
namespace {

namespace fs = std::filesystem;

TEST(ThreadPool, RunsEachTaskOnceWithMoreThreadsThanCores) {
  ThreadPool pool(2 * static_cast<int>(std::thread::hardware_concurrency()) + 1);
  for (int loop = 0; loop < 500; ++loop) {
    std::vector<int> calls(loop % 23);
    pool.run(static_cast<int>(calls.size()), [&](int task) { ++calls[task]; });
    ASSERT_EQ(calls, std::vector<int>(calls.size(), 1));
  }
}

TEST(ThreadPool, WakesThreadsThatFellAsleep) {
  ThreadPool pool(2);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  std::atomic<int> arrived = 0;
  std::atomic<int> met = 0;
  // Only ends a hang: without a second thread, the first task waits in vain.
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(30);
  pool.run(2, [&](int /*task*/) {
    ++arrived;
    while (arrived < 2 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    if (arrived == 2) ++met;
  });
  EXPECT_EQ(met, 2);
}

TEST(HostMemory, UntouchedPagesAreNotResident) {
  constexpr size_t kBytes = size_t{64} << 20;
  const Buffer buffer = allocate_zeroed(kBytes);
  *static_cast<char*>(buffer.get()) = 1;
  std::vector<unsigned char> resident(kBytes / getpagesize());
  ASSERT_EQ(mincore(buffer.get(), kBytes, resident.data()), 0);
  EXPECT_LE(std::ranges::count(resident, 1), resident.size() / 16);
}

class AvailableMemory : public testing::Test {
 protected:
  void SetUp() override { write("proc/meminfo", "MemTotal: 99 kB\nMemAvailable: 50 kB\n"); }
  void TearDown() override { fs::remove_all(root); }

  void write(const fs::path& file, const char* text) {
    fs::create_directories((root / file).parent_path());
    std::ofstream(root / file) << text;
  }

  fs::path root = fs::temp_directory_path() / ("gorgon-memory-" + std::to_string(getpid()));
};

TEST_F(AvailableMemory, IsTheMachinesWithoutALimit) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  EXPECT_EQ(available_memory(root), 50 * 1024);
}

TEST_F(AvailableMemory, HeedsAnAncestorsLimitButNotItsFileCache) {
  write("proc/self/cgroup", "0::/job/task\n");
  write("sys/fs/cgroup/job/task/memory.max", "max\n");
  write("sys/fs/cgroup/job/memory.max", "9000\n");
  write("sys/fs/cgroup/job/memory.current", "5000\n");
  write("sys/fs/cgroup/job/memory.stat", "anon 4700\ninactive_file 200\nactive_file 100\n");
  EXPECT_EQ(available_memory(root), 4300);
}

TEST_F(AvailableMemory, HeedsVersionOne) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/other\n4:memory:/job\n");
  write("sys/fs/cgroup/memory/job/memory.limit_in_bytes", "9000\n");
  write("sys/fs/cgroup/memory/job/memory.usage_in_bytes", "1000\n");
  EXPECT_EQ(available_memory(root), 8000);
}

}  // namespace
}  // namespace gorgon::cpu
