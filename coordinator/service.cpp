#include "coordinator/service.h"

#include <future>
#include <memory>
#include <utility>

namespace gorgon {

Update complete(Service& service, Request request) {
  // Shared, since the handler may still be returning when this function does.
  struct Pending {
    Update whole;
    std::promise<void> done;
  };
  const auto pending = std::make_shared<Pending>();
  const std::future<void> done = pending->done.get_future();
  service.submit(std::move(request), [pending](Update update) {
    append(pending->whole, std::move(update));
    if (pending->whole.last) pending->done.set_value();
  });
  done.wait();
  if (pending->whole.error) throw RequestError(*pending->whole.error);
  return std::move(pending->whole);
}

}  // namespace gorgon
