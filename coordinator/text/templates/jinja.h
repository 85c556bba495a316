#pragma once

#include <memory>
#include <stop_token>
#include <string>

#include "coordinator/text/ordered_json.h"

namespace jinja {
struct program;
}

namespace gorgon {

struct RenderLimits {
  int max_steps = 4'000'000;
  std::stop_token abandoned = {};
};

// A Jinja template, with the settings and functions that Transformers gives it. Thread-safe.
// Errors are std::runtime_errors of one line. A template that nests too deeply or runs too long is one.
class JinjaTemplate {
 public:
  explicit JinjaTemplate(const std::string& source);

  // `variables` is an object.
  std::string render(const OrderedJson& variables, const RenderLimits& limits) const;

 private:
  std::shared_ptr<const jinja::program> program_;
};

}  // namespace gorgon
