#pragma once

#include <string>
#include <vector>

#include "coordinator/api/http/exchange.h"

// Lets pages from the origins of --allow-origin call the routes from a browser.
namespace gorgon::http {

// Throws InputError unless each is "*", or a scheme and a host without a path.
void check_origins(const std::vector<std::string>& origins);

// A browser's question whether it may send a request. It carries no token.
bool is_allowed_preflight(const RequestHead& head, const std::vector<std::string>& origins);

// Whole header lines, for any response to this request.
std::string cors_headers(const RequestHead& head, const std::vector<std::string>& origins);

}  // namespace gorgon::http
