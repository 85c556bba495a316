#pragma once

#include "coordinator/request/prepared_request.h"

// Estimates of the memory that requests and their answers take.
namespace gorgon {

size_t bytes_of(const Request& request);

// What the update adds to an earlier one of its request.
size_t bytes_of(const Update& update);

RequestCost cost_of(const PreparedRequest& prepared);

}  // namespace gorgon
