#include "launch/hub/blob.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <random>
#include <thread>

#include "core/errors.h"

namespace gorgon::hub {
namespace {

namespace fs = std::filesystem;
using std::chrono::milliseconds;

constexpr int kMaxFruitlessTries = 4;
constexpr milliseconds kFirstRetryDelay{250};
constexpr milliseconds kLockPollInterval{100};

[[noreturn]] void fail_to_write(const fs::path& file) {
  throw std::system_error(errno, std::generic_category(), "cannot write " + file.string());
}

class FileLock {
 public:
  FileLock(const fs::path& file, const std::function<void()>& while_waiting)
      : descriptor_(open(file.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail_to_write(file);
    while (flock(descriptor_, LOCK_EX | LOCK_NB) != 0) {
      if (errno != EWOULDBLOCK && errno != EINTR) return;
      while_waiting();
      std::this_thread::sleep_for(kLockPollInterval);
    }
    held_ = true;
  }
  ~FileLock() { close(descriptor_); }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

  bool held() const { return held_; }  // Some cluster file systems have no locks.

 private:
  int descriptor_;
  bool held_ = false;
};

fs::path partial_of(const fs::path& blob) { return blob.string() + ".incomplete"; }

int64_t size_or_zero(const fs::path& file) {
  std::error_code error;
  const auto size = fs::file_size(file, error);
  return error ? 0 : static_cast<int64_t>(size);
}

bool has_hash(const fs::path& path, const RemoteFile& file) {
  const bool in_git = file.hash.size() == kSha1Digits;
  const std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> state(EVP_MD_CTX_new(), EVP_MD_CTX_free);
  if (!state || EVP_DigestInit(state.get(), in_git ? EVP_sha1() : EVP_sha256()) != 1) {
    throw std::runtime_error("OpenSSL cannot hash the download");
  }
  if (in_git) {
    const std::string header = fmt::format("blob {}", file.size);
    EVP_DigestUpdate(state.get(), header.c_str(), header.size() + 1);
  }
  std::ifstream stream(path, std::ios::binary);
  std::vector<char> buffer(1 << 20);
  while (stream.read(buffer.data(), std::ssize(buffer)).gcount() > 0) {
    EVP_DigestUpdate(state.get(), buffer.data(), stream.gcount());
  }
  std::array<unsigned char, EVP_MAX_MD_SIZE> digest{};
  unsigned length = 0;
  EVP_DigestFinal(state.get(), digest.data(), &length);
  return fmt::format("{:02x}", fmt::join(digest.begin(), digest.begin() + length, "")) == file.hash;
}

// Appends to the partial file for as long as one connection lasts.
HttpResult continue_download(const BlobDownload& download, const fs::path& partial,
                             const std::function<void(int64_t)>& report) {
  std::ofstream stream(partial, std::ios::binary | std::ios::app);
  if (!stream) fail_to_write(partial);
  int64_t present = size_or_zero(partial);
  if (present >= download.file.size) return {};
  HttpRequest request = download.request;
  request.first_byte = present;
  HttpResult result = http_get(request, [&](std::string_view bytes) {
    present += std::ssize(bytes);
    if (present > download.file.size) throw std::runtime_error(request.url + ": is longer than the hub says");
    if (!stream.write(bytes.data(), std::ssize(bytes))) fail_to_write(partial);
    report(present);
  });
  stream.close();
  if (!stream) fail_to_write(partial);
  return result;
}

}  // namespace

int64_t BlobDownload::bytes_present() const {
  return exists(blob) ? file.size : std::min(file.size, size_or_zero(partial_of(blob)));
}

void BlobDownload::fetch(const std::function<void(int64_t)>& report) const {
  const FileLock guard(lock, [&] { report(bytes_present()); });
  const fs::path partial = partial_of(
      guard.held() ? blob.string() : fmt::format("{}.{:x}", blob.string(), std::random_device()()));

  int64_t furthest = size_or_zero(partial);
  for (int fruitless = 0; !exists(blob);) {
    HttpResult result = continue_download(*this, partial, report);
    if (!result.is_transient()) {
      const bool gated = result.status == 401 || result.status == 403;
      throw InputError(fmt::format("{}: the hub answers {}{}", request.url, result.status,
                                   gated ? "; accept the model's licence, and set HF_TOKEN" : ""));
    }
    const int64_t present = size_or_zero(partial);
    const bool whole = present >= file.size;
    if (whole && has_hash(partial, file)) {
      fs::rename(partial, blob);
      break;
    }
    if (whole || result.range_refused) fs::remove(partial);
    if (result.failure.empty()) result.failure = whole ? "its hash is wrong" : "it ends early";
    fruitless = present > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, present);
    if (fruitless == kMaxFruitlessTries) {
      throw std::runtime_error(
          fmt::format("{}: {}; running again resumes the download", request.url, result.failure));
    }
    if (fruitless > 0) std::this_thread::sleep_for(kFirstRetryDelay * (1 << (fruitless - 1)));
  }
  report(file.size);
}

}  // namespace gorgon::hub
