#include "coordinator/api/grpc/sampling_message.h"

#include <stdexcept>

#include <fmt/core.h>
#include <google/protobuf/reflection.h>
#include <nlohmann/json.hpp>

#include "coordinator/request/request_json.h"
#include "coordinator/request/sampling_fields.h"

namespace gorgon::rpc {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Reflection;
using nlohmann::json;

// Reflection's accessors for one type of value.
template <class Value>
struct Accessors {
  Value (Reflection::*get)(const google::protobuf::Message&, const FieldDescriptor*) const;
  void (Reflection::*set)(google::protobuf::Message*, const FieldDescriptor*, Value) const;
};

template <class Action>
void with_accessors(const FieldDescriptor& field, Action action) {
  switch (field.cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return action(Accessors<int32_t>{&Reflection::GetInt32, &Reflection::SetInt32});
    case FieldDescriptor::CPPTYPE_UINT64:
      return action(Accessors<uint64_t>{&Reflection::GetUInt64, &Reflection::SetUInt64});
    case FieldDescriptor::CPPTYPE_FLOAT:
      return action(Accessors<float>{&Reflection::GetFloat, &Reflection::SetFloat});
    case FieldDescriptor::CPPTYPE_BOOL:
      return action(Accessors<bool>{&Reflection::GetBool, &Reflection::SetBool});
    case FieldDescriptor::CPPTYPE_STRING:
      return action(Accessors<std::string>{&Reflection::GetString, &Reflection::SetString});
    default:
      throw std::logic_error(fmt::format("{} has a type that no sampling field has", field.full_name()));
  }
}

const FieldDescriptor& descriptor_of(const SamplingField& field) {
  const FieldDescriptor* found = v1::Sampling::descriptor()->FindFieldByName(std::string(field.name));
  if (found == nullptr) throw std::logic_error(fmt::format("gorgon.v1.Sampling lacks {}", field.name));
  return *found;
}

// Null if unset.
json read_field(const v1::Sampling& message, const FieldDescriptor& field) {
  const Reflection& reflection = *v1::Sampling::GetReflection();
  const size_t count = field.is_repeated() ? reflection.FieldSize(message, &field)
                                           : static_cast<int>(reflection.HasField(message, &field));
  if (count > kMaxJsonValues) refuse(fmt::format("{} has more than {} items", field.name(), kMaxJsonValues));
  json value;
  if (count == 0) return value;
  if (field.number() == v1::Sampling::kLogitBiasFieldNumber) {
    for (const auto& [token, bias] : message.logit_bias()) value[std::to_string(token)] = bias;
    return value;
  }
  with_accessors(field, [&]<class Value>(Accessors<Value> accessors) {
    if (field.is_repeated()) {
      for (const Value& item : reflection.GetRepeatedFieldRef<Value>(message, &field)) value.push_back(item);
    } else {
      value = (reflection.*accessors.get)(message, &field);
    }
  });
  return value;
}

void write_field(v1::Sampling& message, const FieldDescriptor& field, const json& value) {
  const Reflection& reflection = *v1::Sampling::GetReflection();
  if (field.number() == v1::Sampling::kLogitBiasFieldNumber) {
    for (const auto& [token, bias] : value.items()) {
      (*message.mutable_logit_bias())[std::stoi(token)] = bias.get<float>();
    }
    return;
  }
  with_accessors(field, [&]<class Value>(Accessors<Value> accessors) {
    if (field.is_repeated()) {
      const auto list = reflection.GetMutableRepeatedFieldRef<Value>(&message, &field);
      for (const json& item : value) list.Add(item.get<Value>());
    } else {
      (reflection.*accessors.set)(&message, &field, value.get<Value>());
    }
  });
}

}  // namespace

SamplingParams read_sampling(const v1::Sampling& message) {
  SamplingParams params;
  for (const SamplingField& field : sampling_fields()) {
    set_sampling_field(params, field, read_field(message, descriptor_of(field)));
  }
  return params;
}

void write_sampling(const SamplingParams& params, v1::Sampling& message) {
  const SamplingParams defaults;
  for (const SamplingField& field : sampling_fields()) {
    const json value = get_sampling_field(params, field);
    if (value != get_sampling_field(defaults, field)) write_field(message, descriptor_of(field), value);
  }
}

}  // namespace gorgon::rpc
