#pragma once

#include <memory>

#include "kernels/backend.h"

namespace gorgon {

// Its calls finish before they return. It takes every type in every operator, so it is also the
// reference for the CUDA operators.
std::unique_ptr<Backend> make_cpu_backend(int threads);

}  // namespace gorgon
