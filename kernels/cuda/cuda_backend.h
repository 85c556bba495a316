#pragma once

#include <memory>
#include <string>

#include "kernels/backend.h"

// Free of CUDA's headers. These exist only in builds that define GORGON_HAS_CUDA.
namespace gorgon {

struct CudaDevices {
  int count = 0;
  std::string why_none;
};

// Safe on a machine without a driver.
CudaDevices find_cuda_devices();

// Names the card itself, so that ranks can tell whether they share one.
std::string cuda_device_uuid(int device);

// Use it from one thread at a time.
std::unique_ptr<Backend> make_cuda_backend(int device, bool deterministic);

// The cudaStream_t of a CUDA backend. Also makes its device the calling thread's current one.
void* cuda_stream_of(Backend& backend);

}  // namespace gorgon
