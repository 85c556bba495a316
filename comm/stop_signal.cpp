#include "comm/stop_signal.h"

#include <atomic>
#include <csignal>

namespace gorgon {
namespace {

std::atomic<int> latest_signal{0};

}  // namespace

void catch_stop_signals() {
  for (const int signal : {SIGUSR1, SIGTERM, SIGINT}) {
    struct sigaction action {};
    action.sa_handler = note_stop_signal;
    action.sa_flags = signal == SIGINT ? static_cast<int>(SA_RESTART | SA_RESETHAND) : SA_RESTART;
    sigaction(signal, &action, nullptr);
  }
}

int stop_signal() { return latest_signal; }

void note_stop_signal(int signal) {
  if (signal != SIGUSR1 || latest_signal == 0) latest_signal = signal;
}

}  // namespace gorgon
