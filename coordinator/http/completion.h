#pragma once

#include <memory>

#include "coordinator/http/exchange.h"
#include "coordinator/openai/body.h"
#include "coordinator/serving/gateway.h"

namespace gorgon::http {

// Submits a body's requests and answers as they go on. Throws RequestError if one is refused at once;
// then the others are cancelled and nothing has been sent.
void start_completion(Gateway& gateway, openai::Body body, const std::shared_ptr<Responder>& responder);

}  // namespace gorgon::http
