#pragma once

#include <string>

#include "coordinator/api/gateway/gateway.h"

namespace gorgon::http {

// In Prometheus's text format, under vLLM's names where it has one.
std::string metrics_text(const std::string& model_name, const EngineStats& stats,
                         const GatewayStats& gateway);

}  // namespace gorgon::http
