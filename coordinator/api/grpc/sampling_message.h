#pragma once

#include <gorgon/v1/gorgon.pb.h>

#include "core/sampling_params.h"

// gorgon.v1.Sampling's fields are matched by name with those of coordinator/request/sampling_fields.h.
namespace gorgon::rpc {

// Throws RequestError.
SamplingParams read_sampling(const v1::Sampling& message);

// Fields at their defaults stay unset, so that an older server need not know them.
void write_sampling(const SamplingParams& params, v1::Sampling& message);

}  // namespace gorgon::rpc
