#pragma once

#include <memory>
#include <string>

#include "coordinator/text/ordered_json.h"

namespace jinja {
struct program;
}

namespace gorgon {

// A Jinja template, with the settings and functions that Transformers gives it. Thread-safe.
// Errors are std::runtime_errors of one line. A template that nests too deeply or runs too long is one.
class JinjaTemplate {
 public:
  static constexpr int kMaxSteps = 4'000'000;

  explicit JinjaTemplate(const std::string& source);

  // `variables` is an object.
  std::string render(const OrderedJson& variables, int max_steps = kMaxSteps) const;

 private:
  std::shared_ptr<const jinja::program> program_;
};

}  // namespace gorgon
