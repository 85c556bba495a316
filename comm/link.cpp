#include "comm/link.h"

#include <fmt/core.h>
#include <mpi.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <list>
#include <mutex>
#include <thread>

#include "comm/launcher.h"
#include "core/errors.h"

namespace gorgon {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

// A busy engine sends its next plan sooner than this, so its ranks never sleep.
constexpr auto kIdleAfter = 100ms;
constexpr auto kSpinInCollective = 2ms;
constexpr auto kSpinWhenCrowded = 200us;
// A sleep is at most this share of the wait so far, which bounds the time lost to it.
constexpr int kSleepDivisor = 16;
constexpr auto kLongestSleep = 1ms;
constexpr auto kNoteDelivery = 500ms;
constexpr size_t kLongestMessage = size_t{1} << 30;  // MPI counts in ints.

// Most broadcasts fit in here whole, and so take one message.
struct Opening {
  uint64_t size = 0;
  std::array<char, 1016> bytes{};
};

struct OutgoingNote {
  Note note;
  MPI_Request request = MPI_REQUEST_NULL;
};

int count_of(size_t bytes) {
  if (bytes > kLongestMessage) throw std::runtime_error("a step is too large for MPI; lower --max-step-rows");
  return static_cast<int>(bytes);
}

bool is_done(MPI_Request& request) {
  int done = 0;
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

}  // namespace

class Link::State {
 public:
  // Starts an operation and waits for it.
  template <class Start>
  void complete(Start start, Clock::duration spin, const std::function<void()>& when_idle = {}) {
    MPI_Request request = MPI_REQUEST_NULL;
    {
      const auto lock = lock_unless_severed();
      start(&request);
    }
    if (crowded) spin = kSpinWhenCrowded;
    const auto started = Clock::now();
    auto next_idle_call = started + kIdleAfter;
    while (!has_completed(request)) {
      const auto now = Clock::now();
      if (when_idle && now >= next_idle_call) {
        when_idle();
        next_idle_call = Clock::now() + kIdleAfter;
      } else if (now - started < spin) {
        std::this_thread::yield();
      } else {
        std::this_thread::sleep_for(
            std::min<Clock::duration>((now - started) / kSleepDivisor, kLongestSleep));
      }
    }
  }

  void broadcast(void* data, size_t bytes, Clock::duration spin,
                 const std::function<void()>& when_idle = {}) {
    complete(
        [&](MPI_Request* request) {
          MPI_Ibcast(data, static_cast<int>(bytes), MPI_BYTE, 0, MPI_COMM_WORLD, request);
        },
        spin, when_idle);
  }

  void forget_sent_notes() {
    outgoing.remove_if([](OutgoingNote& sending) { return is_done(sending.request); });
  }

  void deliver_notes() {
    const auto deadline = Clock::now() + kNoteDelivery;
    while (!outgoing.empty() && Clock::now() < deadline) {
      std::this_thread::sleep_for(kLongestSleep);
      forget_sent_notes();
    }
  }

  bool launched = started_by_launcher();
  int rank = 0;
  int size = 1;
  std::atomic<bool> crowded{false};
  Opening opening;  // Here, since it is still being received if `when_idle` throws.

  std::mutex mutex;  // Held for every call of MPI, and guards the rest.
  // After this MPI is never called again: it would write to the buffers of abandoned waits.
  std::optional<std::string> severed;
  std::list<OutgoingNote> outgoing;

 private:
  std::unique_lock<std::mutex> lock_unless_severed() {
    std::unique_lock lock(mutex);
    if (severed) throw LinkSevered(*severed);
    return lock;
  }

  bool has_completed(MPI_Request& request) {
    const auto lock = lock_unless_severed();
    return is_done(request);
  }
};

Link::Link() : state_(std::make_unique<State>()) {
  if (!state_->launched) return;
  int provided = 0;
  MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided);
  if (provided < MPI_THREAD_SERIALIZED) throw std::runtime_error("this MPI lacks MPI_THREAD_SERIALIZED");
  MPI_Comm_rank(MPI_COMM_WORLD, &state_->rank);
  MPI_Comm_size(MPI_COMM_WORLD, &state_->size);
  if (state_->size == 1 && launched_tasks() > 1) {
    MPI_Finalize();
    throw InputError(
        fmt::format("the launcher started {} tasks, but MPI sees only one, so each would run the whole job; "
                    "use `srun --mpi=pmix`, or the mpirun of the MPI that Gorgon was built with",
                    launched_tasks()));
  }
}

Link::~Link() = default;

int Link::rank() const { return state_->rank; }
int Link::size() const { return state_->size; }
void Link::set_crowded(bool crowded) { state_->crowded = crowded; }

std::string Link::broadcast(std::string bytes, const std::function<void()>& when_idle) {
  if (size() == 1) return bytes;
  Opening& opening = state_->opening;
  opening.size = bytes.size();
  bytes.copy(opening.bytes.data(), opening.bytes.size());
  state_->broadcast(&opening, sizeof opening, kIdleAfter, when_idle);
  bytes.resize(opening.size);
  std::memcpy(bytes.data(), opening.bytes.data(), std::min(bytes.size(), opening.bytes.size()));
  for (size_t done = opening.bytes.size(); done < bytes.size(); done += kLongestMessage) {
    state_->broadcast(bytes.data() + done, std::min(bytes.size() - done, kLongestMessage), kIdleAfter);
  }
  return bytes;
}

void Link::all_gather(const void* source, void* target, size_t bytes) {
  if (size() == 1) {
    std::memmove(target, source, bytes);
    return;
  }
  const int count = count_of(bytes);
  const bool in_place = source == static_cast<char*>(target) + rank() * bytes;
  state_->complete(
      [&](MPI_Request* request) {
        MPI_Iallgather(in_place ? MPI_IN_PLACE : source, count, MPI_BYTE, target, count, MPI_BYTE,
                       MPI_COMM_WORLD, request);
      },
      kSpinInCollective);
}

void Link::all_to_all(const void* source, void* target, size_t bytes) {
  const int count = count_of(bytes);
  state_->complete(
      [&](MPI_Request* request) {
        MPI_Ialltoall(source, count, MPI_BYTE, target, count, MPI_BYTE, MPI_COMM_WORLD, request);
      },
      kSpinInCollective);
}

void Link::send_note(int target, Note note) {
  const std::lock_guard lock(state_->mutex);
  if (state_->severed) return;
  note.sender = rank();
  OutgoingNote& sending = state_->outgoing.emplace_back(OutgoingNote{note});
  MPI_Isend(&sending.note, sizeof(Note), MPI_BYTE, target, 0, MPI_COMM_WORLD, &sending.request);
  state_->forget_sent_notes();
}

std::optional<Note> Link::receive_note() {
  const std::lock_guard lock(state_->mutex);
  if (size() == 1 || state_->severed) return std::nullopt;
  // A probe looks before it lets MPI advance, so a note that has just come shows at the second one.
  for (int attempt = 0; attempt < 2; ++attempt) {
    int found = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Improbe(MPI_ANY_SOURCE, 0, MPI_COMM_WORLD, &found, &message, MPI_STATUS_IGNORE);
    if (found == 0) continue;
    Note note;
    MPI_Mrecv(&note, sizeof note, MPI_BYTE, &message, MPI_STATUS_IGNORE);
    return note;
  }
  return std::nullopt;
}

bool Link::sever(const std::string& reason) {
  const std::lock_guard lock(state_->mutex);
  if (state_->severed) return false;
  state_->deliver_notes();
  state_->severed = reason;
  return state_->outgoing.empty();
}

void Link::finalize() {
  sever("the job has ended");
  if (state_->launched) MPI_Finalize();
}

void Link::finalize_midway() {
  // For good: a wait that threw would free the buffers that MPI may still write.
  state_->mutex.lock();
  state_->deliver_notes();
  if (state_->launched && !state_->severed) MPI_Finalize();
}

}  // namespace gorgon
