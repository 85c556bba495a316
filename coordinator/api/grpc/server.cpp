#include "coordinator/api/grpc/server.h"

#include <chrono>
#include <future>
#include <thread>

#include <grpcpp/impl/codegen/server_callback_handlers.h>
#include <grpcpp/impl/service_type.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include "coordinator/api/grpc/runtime.h"
#include "coordinator/api/grpc/server_call.h"

namespace gorgon::rpc {
namespace {

using namespace std::chrono_literals;

constexpr int64_t kLeastBufferedMessages = 4;
constexpr size_t kLeastBufferBytes = size_t{64} << 20U;

std::shared_ptr<grpc::ServerCredentials> credentials_of(const std::optional<TlsIdentity>& tls) {
  if (!tls) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions options;
  options.pem_key_cert_pairs.push_back({tls->private_key, tls->certificate_chain});
  return grpc::SslServerCredentials(options);
}

void tune(grpc::ServerBuilder& builder, const GatewayOptions& options) {
  builder.SetMaxReceiveMessageSize(options.max_message_bytes);
  builder.AddChannelArgument(GRPC_ARG_ENABLE_PER_MESSAGE_DECOMPRESSION, 0);  // See wire.h.
  // gRPC tells nothing of a message until it is whole, so it must bound half-received ones itself.
  const size_t buffers =
      std::max<int64_t>(options.max_request_memory / 2, kLeastBufferedMessages * options.max_message_bytes);
  builder.SetResourceQuota(grpc::ResourceQuota().Resize(std::max(buffers, kLeastBufferBytes)));
  // Its client connects again by itself, and meanwhile it takes no descriptor.
  builder.AddChannelArgument(GRPC_ARG_MAX_CONNECTION_IDLE_MS, 300'000);
  // Pings find peers that have vanished. The timeout also drops live clients that read nothing for as long.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, 120'000);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 60'000);
  // A client may ping as often as it likes while its request waits in the queue.
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PING_STRIKES, 0);
}

class TableService : public grpc::Service {
 public:
  explicit TableService(const std::shared_ptr<Gateway>& gateway) {
    using grpc::internal::RpcServiceMethod;
    using Handler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, grpc::ByteBuffer>;
    int index = 0;
    for (const std::vector<Method>& methods : {gorgon_methods(), kserve_methods(), standard_methods()}) {
      for (const Method& method : methods) {
        const auto make_call = method.kind <= MethodKind::Lookup ? make_lookup_call : make_outbox_call;
        AddMethod(new RpcServiceMethod(method.path, RpcServiceMethod::BIDI_STREAMING, nullptr));
        MarkMethodRawCallback(index++, new Handler([=](grpc::CallbackServerContext* context) {
                                const std::shared_ptr<ServerCall> call = make_call(gateway, method, *context);
                                call->start(*context);
                                return call.get();
                              }));
      }
    }
  }
};

}  // namespace

struct Server::Running {
  std::unique_ptr<grpc::Service> service;
  std::unique_ptr<grpc::experimental::ExternalConnectionAcceptor> acceptor;
  std::unique_ptr<grpc::Server> server;
};

Server::Server(const std::shared_ptr<Gateway>& gateway, const ListenAddress& address)
    : running_(std::make_unique<Running>()) {
  start_runtime();
  running_->service = std::make_unique<TableService>(gateway);

  grpc::ServerBuilder builder;
  tune(builder, gateway->options());
  builder.RegisterService(running_->service.get());
  // gRPC's own listener gives up for good the first time that descriptors run out.
  running_->acceptor = builder.experimental().AddExternalConnectionAcceptor(
      grpc::ServerBuilder::experimental_type::ExternalConnectionType::FROM_FD,
      credentials_of(gateway->options().tls));
  running_->server = builder.BuildAndStart();
  if (!running_->server) throw std::runtime_error("the gRPC server cannot start");
  listener_ = std::make_unique<Listener>(
      *gateway, address, HasProbes::No, [acceptor = running_->acceptor.get()](int socket) {
        grpc::experimental::ExternalConnectionAcceptor::NewConnectionParameters connection;
        connection.fd = socket;
        acceptor->HandleNewConnection(&connection);
      });
}

const ListenAddress& Server::address() const { return listener_->address(); }

Server::~Server() {
  listener_.reset();
  // A frozen client can hold Shutdown() far past its deadline, so it gets a thread that can be left behind.
  // The gateway has stopped by now: what calls remain no longer reach the engine.
  std::packaged_task<void()> shut_down([running = std::move(running_)]() mutable {
    running->server->Shutdown(std::chrono::system_clock::now() + 200ms);
    running.reset();
  });
  const std::future<void> done = shut_down.get_future();
  std::thread thread(std::move(shut_down));
  if (done.wait_for(1500ms) == std::future_status::ready) {
    thread.join();
  } else {
    thread.detach();
  }
}

}  // namespace gorgon::rpc
