#pragma once

#include <memory>
#include <optional>
#include <string>

#include "kernels/backend.h"

// Free of CUDA's headers. These exist only in builds that define GORGON_HAS_CUDA.
namespace gorgon {

namespace cuda {
struct Queue;
}

struct CudaDevices {
  int count = 0;
  std::string why_none;
};

// Safe on a machine without a driver.
CudaDevices find_cuda_devices();

// Names the card itself, so that ranks can tell whether they share one.
std::string cuda_device_uuid(int device);

// Such as "13.0, driver 13.0".
std::string cuda_versions();

// Use it from one thread at a time. By default it is deterministic if the card can be.
std::unique_ptr<Backend> make_cuda_backend(int device, std::optional<bool> deterministic);

// The stream of a CUDA backend. Also makes its device the calling thread's current one.
const cuda::Queue& cuda_queue_of(Backend& backend);

}  // namespace gorgon
