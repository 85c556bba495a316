#include "kernels/cuda/queue.h"

#include <array>
#include <unordered_map>

namespace gorgon::cuda {
namespace {

void allow_shared_memory(const void* kernel, size_t bytes) {
  static std::unordered_map<const void*, size_t> allowed;
  const auto [entry, is_new] = allowed.try_emplace(kernel, 0);
  if (is_new) {
    // Kernels share a multiprocessor only if they agree on its split between L1 and shared memory.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "load a kernel");
  }
  if (bytes <= entry->second) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "give a kernel its shared memory");
  entry->second = bytes;
}

cudaLaunchAttribute cluster_of(const LaunchShape& shape) {
  cudaLaunchAttribute cluster{};
  cluster.id = cudaLaunchAttributeClusterDimension;
  cluster.val.clusterDim = {shape.cluster.x, shape.cluster.y, 1};
  return cluster;
}

}  // namespace

int resident_blocks(const void* kernel, const LaunchShape& shape) {
  allow_shared_memory(kernel, shape.shared_bytes);
  cudaLaunchAttribute cluster = cluster_of(shape);
  const cudaLaunchConfig_t config{
      shape.blocks, dim3(shape.threads), shape.shared_bytes, nullptr, &cluster, 1};
  int clusters = 0;
  check(cudaOccupancyMaxActiveClusters(&clusters, kernel, &config), "count its clusters");
  return clusters * static_cast<int>(shape.cluster.x * shape.cluster.y);
}

void launch_kernel(const Queue& queue, const void* kernel, const LaunchShape& shape, void* argument) {
  if (shape.blocks.x == 0 || shape.blocks.y == 0) return;
  allow_shared_memory(kernel, shape.shared_bytes);
  std::array<cudaLaunchAttribute, 3> attributes{};
  unsigned count = 0;
  if (queue.overlap) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (shape.cluster.x * shape.cluster.y > 1) {
    attributes[count++] = cluster_of(shape);
    attributes[count].id = cudaLaunchAttributeClusterSchedulingPolicyPreference;
    attributes[count++].val.clusterSchedulingPolicyPreference = cudaClusterSchedulingPolicyLoadBalancing;
  }
  const cudaLaunchConfig_t config{shape.blocks, dim3(shape.threads), shape.shared_bytes,
                                  queue.stream, attributes.data(),   count};
  check(cudaLaunchKernelExC(&config, kernel, &argument), "launch a kernel");
}

}  // namespace gorgon::cuda
