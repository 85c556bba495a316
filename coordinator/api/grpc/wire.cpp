#include "coordinator/api/grpc/wire.h"

#include <zlib.h>

#include <algorithm>
#include <memory>

#include <fmt/core.h>
#include <google/protobuf/io/coded_stream.h>
#include <google/protobuf/wire_format_lite.h>

#include "coordinator/api/gateway/refusal.h"
#include "coordinator/request/request_json.h"

namespace gorgon::rpc {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Wire = google::protobuf::internal::WireFormatLite;

// Numbers and strings pass through a JSON list on their way into a request.
constexpr size_t kValueBytes = 56;
constexpr size_t kStringBytes = 192;
constexpr size_t kMessageBytes = 256;
constexpr size_t kInflateStep = size_t{256} << 10U;

size_t values_in(const FieldDescriptor& field, std::string_view bytes) {
  switch (field.type()) {
    case FieldDescriptor::TYPE_STRING:
      return 0;
    case FieldDescriptor::TYPE_BYTES:  // A raw tensor, or one of its elements.
      return std::min(bytes.size(), kMaxJsonValues);
    case FieldDescriptor::TYPE_FLOAT:
    case FieldDescriptor::TYPE_DOUBLE:
      return bytes.size() / sizeof(float);
    default:
      return std::ranges::count_if(bytes, [](unsigned char byte) { return byte < 0x80; });
  }
}

// It stops where the message is malformed, as the parser will.
size_t field_bytes(const Descriptor& type, std::string_view message, int depth) {
  google::protobuf::io::CodedInputStream input(reinterpret_cast<const uint8_t*>(message.data()),
                                               static_cast<int>(message.size()));
  size_t bytes = 0;
  while (const uint32_t tag = input.ReadTag()) {
    bytes += kValueBytes;
    const Wire::WireType wire_type = Wire::GetTagWireType(tag);
    if (wire_type == Wire::WIRETYPE_START_GROUP || depth > kMaxJsonDepth) {
      refuse(fmt::format("the request is not a valid {}: it has a group, or is nested too deeply",
                         type.full_name()));
    }
    if (wire_type != Wire::WIRETYPE_LENGTH_DELIMITED) {
      if (!Wire::SkipField(&input, tag)) break;
      continue;
    }
    int size = 0;
    if (!input.ReadVarintSizeAsInt(&size)) break;
    const std::string_view content = message.substr(input.CurrentPosition(), size);
    if (!input.Skip(size)) break;
    const FieldDescriptor* field = type.FindFieldByNumber(Wire::GetTagFieldNumber(tag));
    if (field != nullptr && field->message_type() != nullptr) {
      bytes += kMessageBytes + field_bytes(*field->message_type(), content, depth + 1);
    } else {
      bytes += kStringBytes + (field != nullptr ? values_in(*field, content) * kValueBytes : 0);
    }
  }
  return bytes;
}

}  // namespace

// The first bytes of gzip and of zlib's format. The one is no protobuf tag, and the other is that of a
// number in field 15, which no request has.
bool is_compressed(std::string_view message) {
  return message.starts_with("\x1F\x8B") || message.starts_with('\x78');
}

std::string inflated(std::string_view message, size_t max_bytes, Charge& charge) {
  constexpr int kEitherFormat = MAX_WBITS + 32;
  z_stream stream{};
  if (inflateInit2(&stream, kEitherFormat) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, decltype(&inflateEnd)> guard(&stream, &inflateEnd);
  stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(message.data()));
  stream.avail_in = message.size();
  std::string bytes;
  for (int status = Z_OK; status != Z_STREAM_END;) {
    const size_t step = std::min(std::max(4 * message.size(), bytes.size()), kInflateStep);
    charge.resize(message.size() + bytes.size() + step);
    bytes.resize(bytes.size() + step);
    stream.next_out = reinterpret_cast<Bytef*>(bytes.data() + stream.total_out);
    stream.avail_out = step;
    status = inflate(&stream, Z_NO_FLUSH);
    if (status != Z_OK && status != Z_STREAM_END)
      refuse("the request is neither protobuf nor validly compressed");
    bytes.resize(stream.total_out);
    if (bytes.size() > max_bytes) {
      throw Refusal(
          RefusalCause::TooLarge,
          fmt::format("the message inflates to more than {} bytes (--max-message-bytes)", max_bytes));
    }
  }
  return bytes;
}

size_t parsed_bytes(const Descriptor& type, std::string_view message) {
  return 3 * message.size() + field_bytes(type, message, 0);
}

void parse(const std::string& bytes, google::protobuf::Message& message) {
  if (message.ParseFromString(bytes)) return;
  refuse(fmt::format("the request is not a valid {}; its strings must be UTF-8", message.GetTypeName()));
}

}  // namespace gorgon::rpc
