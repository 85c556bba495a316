#pragma once

#include <memory>
#include <string>

#include "coordinator/service.h"
#include "coordinator/text/tokenizer/tokenizer.h"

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
  bool has_chat_template = false;
  int max_batch_size = 0;
  bool adapts_tree = false;  // It drafts, and the tree's size follows the load.
};

// What becomes of a call for which the server has no room just now.
enum class WhenFull { Fail, Wait };

// A server's engine, over gorgon.v1.Gorgon. Refusals come as last updates, as does all usage.
class Client : public Service {
 public:
  explicit Client(ClientOptions options, WhenFull when_full = WhenFull::Fail);
  // Cancels the open requests, and waits for their last updates.
  ~Client() override;

  RequestId submit(Request request, UpdateHandler handler) override;
  void cancel(RequestId id) override;

  // These throw RequestError.
  ServerInfo info();
  std::vector<TokenId> tokenize(const Request& request);
  Tokenizer decoder();  // It cannot encode.

 private:
  class Call;
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace gorgon::rpc
