#pragma once

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace minja {
class TemplateNode;
}

namespace gorgon {

// A Jinja template, with the settings and functions that Transformers gives it. Thread-safe.
// Errors are std::exceptions. This keeps minja, which is slow to compile, in one source file.
class JinjaTemplate {
 public:
  using Strings = std::map<std::string, std::string>;

  explicit JinjaTemplate(std::string_view source);

  std::string render(const std::vector<Strings>& messages, bool add_generation_prompt,
                     const Strings& variables) const;

 private:
  std::shared_ptr<minja::TemplateNode> root_;
};

}  // namespace gorgon
