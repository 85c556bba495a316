#include "coordinator/api/http/posted_json.h"

#include <algorithm>
#include <utility>

#include <nlohmann/json.hpp>

#include "coordinator/api/http/errors.h"
#include "coordinator/request/request_json.h"
#include "coordinator/text/json_string.h"

namespace gorgon::http {
namespace {

// What the text takes at most as a tree, together with the requests that are read from that.
size_t parsed_bytes(std::string_view text) {
  constexpr size_t kValueBytes = 48;
  constexpr size_t kStringBytes = 64;
  constexpr size_t kNodeBytes = 96;  // Of a list, an object or a member.
  size_t bytes = 3 * text.size();
  size_t values = 0;
  size_t nesting = 0;
  // The parser refuses what has more of these than it allows, before it makes a tree.
  for (size_t at = 0; at < text.size() && values <= kMaxJsonValues && nesting <= kMaxJsonDepth; ++at) {
    const char letter = text[at];
    if (letter == '"') {
      at = closing_quote(text, at);
      bytes += kStringBytes;
    } else if (letter == ',') {
      ++values;
    } else if (letter == ':' || letter == '[' || letter == '{') {
      bytes += kNodeBytes;
      if (letter != ':') ++nesting;
    } else if ((letter == ']' || letter == '}') && nesting > 0) {
      --nesting;
    }
  }
  return bytes + values * kValueBytes;
}

}  // namespace

PostedJson::PostedJson(Gateway& owner, std::shared_ptr<Responder> client)
    : gateway(owner), responder(std::move(client)), call(responder->call()), outbox(owner.open_outbox(call)) {
  responder->on_disconnect([box = outbox] { box->close({ErrorCode::Cancelled, "the client has gone"}); });
}

void PostedJson::start(Gateway& gateway, RequestBody body, std::shared_ptr<Responder> responder,
                       Handler handle) {
  const std::shared_ptr<PostedJson> posted(new PostedJson(gateway, std::move(responder)));
  const Lane lane = lane_for(body.text.size());
  posted->work(lane, [posted, received = std::move(body), then = std::move(handle)]() mutable {
    const std::shared_ptr<Charge> charge = std::move(received.charge);
    charge->resize(parsed_bytes(received.text));
    const nlohmann::json parsed = parse_request_json(received.text, "the body");
    std::string().swap(received.text);
    then(posted, parsed);
  });
}

void PostedJson::work(Lane lane, std::function<void()> job) {
  gateway.pool().post(lane, [self = shared_from_this(), run = std::move(job)] {
    try {
      if (const std::optional<RequestError> reason = self->outbox->close_reason())
        throw RequestError(*reason);
      run();
    } catch (const std::exception& error) {
      self->outbox->close({ErrorCode::Cancelled, "another request of the call was refused"});
      self->respond(refusal_response(error));
    }
  });
}

void PostedJson::respond(Response response) {
  if (response.status == 200) {
    response.charge = call->new_charge();
    response.charge->resize(response.body.size(), Claim::Answer);
  }
  responder->post(
      [client = responder, answer = std::move(response)]() mutable { client->respond(std::move(answer)); });
}

}  // namespace gorgon::http
