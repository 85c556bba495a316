#include "coordinator/api/grpc/runtime.h"

#include <mutex>
#include <string>

#include <grpc/grpc.h>
#include <grpc/support/log.h>

#include "core/io/log.h"

namespace gorgon::rpc {

void start_runtime() {
  static std::once_flag once;
  std::call_once(once, [] {
    gpr_set_log_function([](gpr_log_func_args* entry) { log::warn(std::string("gRPC: ") + entry->message); });
    // Never paired with grpc_shutdown(), which can wait six seconds for idle threads.
    grpc_init();
  });
}

}  // namespace gorgon::rpc
