#include "core/io/report.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

namespace gorgon {
namespace {

using Json = nlohmann::ordered_json;

std::string dump(const Json& value) { return value.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string inline_text(const Json& value) {
  if (value.is_number_float()) return fmt::format("{:.3f}", value.get<double>());
  if (value.is_string()) return value.get<std::string>();
  if (!value.is_object()) return dump(value);
  std::string text;
  for (const auto& field : value.items()) {
    text += fmt::format("{}{} {}", text.empty() ? "" : ", ", field.key(), inline_text(field.value()));
  }
  return text;
}

std::string line(const std::string& label, const std::string& text) {
  return text.empty() ? label + "\n" : fmt::format("{:<26} {}\n", label, text);
}

}  // namespace

Report::Report() : fields_(std::make_unique<Json>(Json::object())) {}
Report::Report(Report&&) noexcept = default;
Report& Report::operator=(Report&&) noexcept = default;
Report::~Report() = default;

Report& Report::add(const std::string& key, bool value) {
  (*fields_)[key] = value;
  return *this;
}

Report& Report::add(const std::string& key, std::nullptr_t) {
  (*fields_)[key] = nullptr;
  return *this;
}

Report& Report::add(const std::string& key, int64_t value) {
  (*fields_)[key] = value;
  return *this;
}

Report& Report::add(const std::string& key, double value) {
  (*fields_)[key] = value;
  return *this;
}

Report& Report::add(const std::string& key, const std::string& value) {
  (*fields_)[key] = value;
  return *this;
}

Report& Report::add(const std::string& key, const std::vector<std::string>& values) {
  (*fields_)[key] = values;
  return *this;
}

Report& Report::add(const std::string& key, const std::vector<int>& values) {
  (*fields_)[key] = values;
  return *this;
}

Report& Report::add(const std::string& key, const Report& part) {
  (*fields_)[key] = *part.fields_;
  return *this;
}

Report& Report::add(const std::string& key, const std::vector<Report>& parts) {
  Json& list = (*fields_)[key] = Json::array();
  for (const Report& part : parts) list.push_back(*part.fields_);
  return *this;
}

Report& Report::add_json(const std::string& key, const std::string& json) {
  (*fields_)[key] = Json::parse(json);
  return *this;
}

std::string Report::spaced_json() const {
  std::vector<std::string> fields;
  for (const auto& field : fields_->items()) fields.push_back(dump(field.key()) + ": " + dump(field.value()));
  return fmt::format("{{{}}}\n", fmt::join(fields, ", "));
}

std::string Report::json() const { return dump(*fields_) + "\n"; }

std::string Report::text(size_t most_items) const {
  std::string text;
  for (const auto& field : fields_->items()) {
    const Json& value = field.value();
    if (value.empty()) continue;
    text += line(field.key(), value.is_structured() ? "" : inline_text(value));
    if (value.is_object()) {
      for (const auto& part : value.items()) text += line("  " + part.key(), inline_text(part.value()));
    } else if (value.is_array()) {
      for (size_t i = 0; i < std::min(value.size(), most_items); ++i)
        text += "  " + inline_text(value[i]) + "\n";
      if (value.size() > most_items) text += fmt::format("  and {} more\n", value.size() - most_items);
    }
  }
  return text;
}

}  // namespace gorgon
