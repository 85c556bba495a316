#pragma once

#include <memory>

#include "coordinator/api/http/posted_json.h"
#include "coordinator/api/openai/body.h"

namespace gorgon::http {

// On the pool: submits a body's requests, and answers as they go on. If one is refused, the others are
// cancelled before anything has been sent. Throws RequestError.
void start_completion(const std::shared_ptr<PostedJson>& posted, openai::Body body);

}  // namespace gorgon::http
