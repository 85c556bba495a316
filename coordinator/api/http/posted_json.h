#pragma once

#include <nlohmann/json_fwd.hpp>

#include "coordinator/api/gateway/gateway.h"
#include "coordinator/api/http/exchange.h"

namespace gorgon::http {

// An open call whose body has been received. Its work runs on the gateway's pool.
class PostedJson : public std::enable_shared_from_this<PostedJson> {
 public:
  using Handler = std::function<void(const std::shared_ptr<PostedJson>&, const nlohmann::json& body)>;

  // Opens the call, and has the pool parse its body for the handler. Throws RequestError.
  static void start(Gateway& gateway, RequestBody body, std::shared_ptr<Responder> responder, Handler handle);

  // Runs the job on the pool, unless the call has ended. What it throws refuses the request.
  void work(Lane lane, std::function<void()> job);

  // From a job. Throws Refusal if the budget has no room for the body.
  void respond(Response response);

  Gateway& gateway;
  const std::shared_ptr<Responder> responder;
  const std::shared_ptr<CallRecord> call;
  const std::shared_ptr<Outbox> outbox;  // Closed once the client has gone.

 private:
  PostedJson(Gateway& owner, std::shared_ptr<Responder> client);
};

}  // namespace gorgon::http
