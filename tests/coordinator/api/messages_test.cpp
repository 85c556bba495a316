#include "coordinator/api/grpc/messages.h"

#include <gtest/gtest.h>

#include <nlohmann/json.hpp>

#include "coordinator/request/sampling_fields.h"

namespace gorgon {
namespace {

// A value of the field's type that is not its default.
nlohmann::json other_value(const SamplingField& field) {
  for (const char* text :
       {"7", "true", "false", R"({"3": -0.25})", R"("never")", R"("typical")", "[[1, 2], [3]]"}) {
    try {
      SamplingParams params;
      set_sampling_field(params, field, nlohmann::json::parse(text));
      nlohmann::json value = get_sampling_field(params, field);
      if (value != get_sampling_field(SamplingParams(), field)) return value;
    } catch (const RequestError&) {
      continue;
    }
  }
  return nullptr;
}

TEST(Messages, EachSamplingFieldCrossesGrpcAloneUnderItsOwnName) {
  ASSERT_EQ(v1::Sampling::descriptor()->field_count(), std::ssize(sampling_fields()));
  for (const SamplingField& field : sampling_fields()) {
    SCOPED_TRACE(field.name);
    Request request;
    set_sampling_field(request.sampling, field, other_value(field));
    const v1::GenerateRequest message = rpc::to_message(request);
    std::vector<const google::protobuf::FieldDescriptor*> sent;
    v1::Sampling::GetReflection()->ListFields(message.sampling(), &sent);
    ASSERT_EQ(sent.size(), 1);
    EXPECT_EQ(sent.front()->name(), field.name);
    EXPECT_EQ(get_sampling_field(rpc::from_message(message).sampling, field).dump(),
              other_value(field).dump());
  }
}

TEST(Messages, TheLargestSeedIsKept) {
  Request request;
  request.sampling.seed = UINT64_MAX;
  EXPECT_EQ(rpc::from_message(rpc::to_message(request)).sampling.seed, UINT64_MAX);
}

}  // namespace
}  // namespace gorgon
