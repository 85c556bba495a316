#pragma once

#include "kernels/backend.h"

// Kernels that let a soak run without the host ever waiting.
namespace gorgon {

void queue_delay(Backend& backend, int microseconds);

// Adds the number of words and scales that differ to `count`.
void queue_comparison(Backend& backend, const Matrix& actual, const Matrix& expected, uint32_t* count);

}  // namespace gorgon
