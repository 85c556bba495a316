#pragma once

#include <variant>

#include "kernels/shared/matrix_ops.h"

namespace gorgon {

// Every operator of the form that team.h describes.
struct SharedOp {
  std::variant<FillRandom, SumParts> op;
};

}  // namespace gorgon
