#pragma once

#include <memory>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/http/exchange.h"
#include "coordinator/api/openai/body.h"

namespace gorgon::http {

// Submits a body's requests and answers as they go on. Throws RequestError if one is refused at once;
// then the others are cancelled and nothing has been sent.
void start_completion(Gateway& gateway, openai::Body body, const std::shared_ptr<Responder>& responder);

}  // namespace gorgon::http
