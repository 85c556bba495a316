#pragma once

#include "coordinator/api/http/exchange.h"

// Errors in OpenAI's shape.
namespace gorgon::http {

// A refusal.
Response error_response(int status, const std::string& message, const std::string& code = {});

// For what kept a request from being admitted.
Response refusal_response(const std::exception& error);

// For what ended an admitted request.
Response failure_response(const std::exception& error);

}  // namespace gorgon::http
