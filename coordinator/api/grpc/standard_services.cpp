#include <algorithm>
#include <array>

#include <google/protobuf/descriptor.pb.h>
#include <grpc/status.h>
#include <health.pb.h>
#include <reflection.pb.h>

#include "coordinator/api/grpc/services.h"
#include "coordinator/api/grpc/wire.h"

namespace gorgon::rpc {
namespace {

using google::protobuf::FileDescriptor;
using grpc::health::v1::HealthCheckRequest;
using grpc::health::v1::HealthCheckResponse;
using grpc::reflection::v1alpha::ServerReflectionRequest;
using grpc::reflection::v1alpha::ServerReflectionResponse;

constexpr std::array kServices{"gorgon.v1.Gorgon", "inference.GRPCInferenceService", "grpc.health.v1.Health",
                               "grpc.reflection.v1alpha.ServerReflection"};

HealthCheckResponse health_of(const Gateway& gateway, const std::string& bytes) {
  const std::string service = parsed<HealthCheckRequest>(bytes).service();
  HealthCheckResponse response;
  response.set_status(gateway.serving() ? HealthCheckResponse::SERVING : HealthCheckResponse::NOT_SERVING);
  if (!service.empty() && std::ranges::count(kServices, service) == 0)
    response.set_status(HealthCheckResponse::SERVICE_UNKNOWN);
  return response;
}

std::string answer_check(const Gateway& gateway, const std::string& bytes) {
  const HealthCheckResponse response = health_of(gateway, bytes);
  if (response.status() == HealthCheckResponse::SERVICE_UNKNOWN)
    throw Refusal(RefusalCause::NotFound, "there is no such service");
  return response.SerializeAsString();
}

std::string answer_watch(const Gateway& gateway, const std::string& bytes) {
  return health_of(gateway, bytes).SerializeAsString();
}

void add_file(const FileDescriptor& file, ServerReflectionResponse& response) {
  google::protobuf::FileDescriptorProto description;
  file.CopyTo(&description);
  response.mutable_file_descriptor_response()->add_file_descriptor_proto(description.SerializeAsString());
  for (int index = 0; index < file.dependency_count(); ++index) add_file(*file.dependency(index), response);
}

std::string answer_reflection(const Gateway& /*gateway*/, const std::string& bytes) {
  const auto request = parsed<ServerReflectionRequest>(bytes);
  const auto& pool = *google::protobuf::DescriptorPool::generated_pool();
  ServerReflectionResponse response;
  response.set_valid_host(request.host());
  *response.mutable_original_request() = request;
  const FileDescriptor* file = request.has_file_by_filename()
                                   ? pool.FindFileByName(request.file_by_filename())
                                   : pool.FindFileContainingSymbol(request.file_containing_symbol());
  if (file != nullptr) {
    add_file(*file, response);
  } else if (request.has_list_services()) {
    for (const char* name : kServices)
      response.mutable_list_services_response()->add_service()->set_name(name);
  } else if (pool.FindMessageTypeByName(request.all_extension_numbers_of_type()) != nullptr) {
    response.mutable_all_extension_numbers_response()->set_base_type_name(
        request.all_extension_numbers_of_type());
  } else {
    response.mutable_error_response()->set_error_code(GRPC_STATUS_NOT_FOUND);
    response.mutable_error_response()->set_error_message("there is no such file, symbol or extension");
  }
  return response.SerializeAsString();
}

}  // namespace

std::vector<Method> standard_methods() {
  using enum MethodKind;
  return {
      {"/grpc.health.v1.Health/Check", Probe, HealthCheckRequest::descriptor(), answer_check},
      {"/grpc.health.v1.Health/Watch", Watch, HealthCheckRequest::descriptor(), answer_watch},
      {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", Dialogue,
       ServerReflectionRequest::descriptor(), answer_reflection},
  };
}

}  // namespace gorgon::rpc
