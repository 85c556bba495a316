#pragma once

#include "worker/checkpoint/stored_tensor.h"

namespace gorgon {

// Lists the tensors in an archive that torch.save wrote, and checks that each lies within the file.
// Executes nothing. Throws InputError.
TensorTable read_pytorch_file(const std::shared_ptr<const TensorFile>& file);

}  // namespace gorgon
