#pragma once

#include <jinja/runtime.h>

#include <string>

#include "coordinator/text/templates/jinja.h"

// llama.cpp's engine has no limits, and differs from Jinja2 in scopes, printing and some lookups.
// This replaces those nodes of a parsed template.
namespace gorgon {

void mend_body(jinja::statements& body);

// Throws std::exception.
std::string run_mended(const jinja::statements& body, jinja::context& globals, const RenderLimits& limits);

}  // namespace gorgon
