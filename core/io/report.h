#pragma once

#include <cstdint>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <string>
#include <vector>

namespace gorgon {

// Named figures, in the order added, for people or for programs.
class Report {
 public:
  Report();
  Report(Report&&) noexcept;
  Report& operator=(Report&&) noexcept;
  ~Report();

  Report& add(const std::string& key, bool value);
  Report& add(const std::string& key, size_t value) { return add(key, static_cast<int64_t>(value)); }
  Report& add(const std::string& key, const char* value) { return add(key, std::string(value)); }
  Report& add(const std::string& key, std::nullptr_t);
  Report& add(const std::string& key, int value) { return add(key, int64_t{value}); }
  Report& add(const std::string& key, int64_t value);
  Report& add(const std::string& key, double value);  // In JSON, null unless it is finite.
  Report& add(const std::string& key, const std::string& value);
  Report& add(const std::string& key, const std::vector<std::string>& values);
  Report& add(const std::string& key, const std::vector<int>& values);
  Report& add(const std::string& key, const Report& part);
  Report& add(const std::string& key, const std::vector<Report>& parts);
  Report& add_json(const std::string& key, const std::string& json);

  // All end with a newline.
  std::string json() const;
  std::string spaced_json()
      const;  // With a space after each colon and comma, which shell scripts may expect.
  std::string text(size_t most_items = 8) const;  // Of each list.

 private:
  std::unique_ptr<nlohmann::ordered_json> fields_;
};

}  // namespace gorgon
