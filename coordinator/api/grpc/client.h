#pragma once

#include <memory>
#include <string>

#include "coordinator/service.h"

namespace gorgon::rpc {

struct ClientOptions {
  std::string address;  // HOST:PORT
  std::string token;    // Empty: none is sent.
  bool tls = false;
  std::string trusted_certificates;  // PEM. Empty: the system's.
};

struct ServerInfo {
  std::string model;
  std::string device;
  int ranks = 0;
  int vocab_size = 0;
  int context_length = 0;
  bool has_tokenizer = false;
};

// A server's engine, over gorgon.v1.Gorgon. Refusals come as last updates, as does all usage.
class Client : public Service {
 public:
  explicit Client(ClientOptions options);
  // Cancels the open requests, and waits for their last updates.
  ~Client() override;

  RequestId submit(Request request, UpdateHandler handler) override;
  void cancel(RequestId id) override;

  // These throw RequestError.
  ServerInfo info();
  std::vector<TokenId> tokenize(const Request& request);

 private:
  class Call;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon::rpc
