#include "tools/batch/record_reader.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "core/errors.h"

namespace gorgon {
namespace {

using nlohmann::json;

constexpr size_t kStartBytes = 32;

// Over the bytes of one line, which it notes in the record.
struct LineIterator {
  using iterator_category = std::input_iterator_tag;
  using value_type = char;
  using difference_type = ptrdiff_t;
  using pointer = const char*;
  using reference = char;

  std::streambuf* file = nullptr;  // Null at the end.
  StoredRecord* record = nullptr;

  bool at_end() const { return file == nullptr || file->sgetc() == '\n' || file->sgetc() == EOF; }
  bool operator==(const LineIterator& other) const { return at_end() == other.at_end(); }

  // The parser would take a zero byte for the end of the text.
  char operator*() const { return file->sgetc() == 0 ? '\1' : static_cast<char>(file->sgetc()); }

  LineIterator& operator++() {
    const auto byte = static_cast<char>(file->sbumpc());
    if (record->start.size() < kStartBytes) record->start += byte;
    record->is_blank &= byte == ' ' || byte == '\t' || byte == '\r';
    ++record->bytes;
    return *this;
  }
};

class FieldPicker : public json::json_sax_t {
 public:
  explicit FieldPicker(StoredRecord& record) : record_(record) {}

  bool null() override { return true; }
  bool boolean(bool /*value*/) override { return note_value(); }
  bool number_integer(number_integer_t /*value*/) override { return note_value(); }
  bool number_unsigned(number_unsigned_t /*value*/) override { return note_value(); }
  bool number_float(number_float_t /*value*/, const string_t& /*text*/) override { return note_value(); }
  bool binary(binary_t& /*value*/) override { return note_value(); }

  bool string(string_t& value) override {
    if (path_.size() == 1 && path_[0] == "id") record_.id = value;
    if (path_.size() == 3 && path_[0] == "response" && path_[1] == "body" && path_[2] == "model")
      record_.model = value;
    return note_value();
  }

  bool key(string_t& name) override {
    path_.back() = name;
    return true;
  }

  bool start_object(size_t /*size*/) override { return enter(); }
  bool start_array(size_t /*size*/) override { return enter(); }
  bool end_object() override { return leave(); }
  bool end_array() override { return leave(); }

  bool parse_error(size_t /*position*/, const std::string& /*token*/,
                   const json::exception& /*error*/) override {
    return false;
  }

 private:
  bool note_value() {
    record_.failed |= path_.size() == 1 && path_[0] == "error";
    return true;
  }

  bool enter() {
    note_value();
    path_.emplace_back();
    return true;
  }

  bool leave() {
    path_.pop_back();
    return true;
  }

  StoredRecord& record_;
  std::vector<std::string> path_;
};

}  // namespace

RecordReader::RecordReader(const std::filesystem::path& path) : file_(path, std::ios::binary) {
  if (!file_) throw InputError("cannot read " + path.string());
}

std::optional<StoredRecord> RecordReader::next() {
  std::streambuf& file = *file_.rdbuf();
  if (file.sgetc() == EOF) return std::nullopt;
  StoredRecord record;
  record.number = ++lines_read_;
  record.offset = offset_;
  LineIterator line{&file, &record};
  FieldPicker picker(record);
  record.is_json = json::sax_parse(line, LineIterator{}, &picker);
  while (!line.at_end()) ++line;
  record.has_newline = file.sbumpc() == '\n';
  offset_ += record.bytes + 1;
  return record;
}

}  // namespace gorgon
