#include "launch/hub/blob.h"

#include <fcntl.h>
#include <fmt/format.h>
#include <openssl/evp.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <fstream>
#include <memory>
#include <thread>

namespace gorgon::hub {
namespace {

namespace fs = std::filesystem;
using std::chrono::milliseconds;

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
  }
  ~FileLock() { close(descriptor_); }
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  int descriptor_;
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

// Processes may write one partial file at once, since each puts the same bytes in the same places.
class PartialFile {
 public:
  explicit PartialFile(fs::path path)
      : path_(std::move(path)), descriptor_(open(path_.c_str(), O_WRONLY | O_CREAT | O_CLOEXEC, 0666)) {
    if (descriptor_ < 0) fail_to_write(path_);
  }
  ~PartialFile() { close(descriptor_); }
  PartialFile(const PartialFile&) = delete;
  PartialFile& operator=(const PartialFile&) = delete;

  int64_t size() const {
    struct stat status {};
    if (fstat(descriptor_, &status) != 0) fail_to_write(path_);
    return status.st_size;
  }

  // What is there is never written again, since it may have been checked by now.
  void extend(int64_t offset, std::string_view bytes) const {
    const int64_t end = offset + std::ssize(bytes);
    for (int64_t next = std::max(offset, size()); next < end;) {
      const ssize_t written = pwrite(descriptor_, bytes.data() + (next - offset), end - next, next);
      if (written < 0) fail_to_write(path_);
      next += written;
    }
  }

 private:
  fs::path path_;
  int descriptor_;
};

struct FinishedElsewhere : std::exception {};

// Extends the partial file for as long as one connection lasts.
HttpResult continue_download(const BlobDownload& download, const std::function<void(int64_t)>& report) try {
  const PartialFile partial(partial_of(download.blob));
  int64_t present = partial.size();
  if (present >= download.file.size) return {};
  HttpRequest request = download.request;
  request.first_byte = present;
  return http_get(request, [&](std::string_view bytes) {
    if (exists(download.blob)) throw FinishedElsewhere();
    if (present + std::ssize(bytes) > download.file.size)
      throw std::runtime_error(request.url + ": is longer than the hub says");
    partial.extend(present, bytes);
    report(present += std::ssize(bytes));
  });
} catch (const FinishedElsewhere&) {
  return {};
}

// A link, unlike a renaming, never replaces the blob with a partial file that another process has just begun.
void publish(const fs::path& partial, const fs::path& blob) {
  std::error_code error;
  fs::create_hard_link(partial, blob, error);
  if (!exists(blob)) fs::rename(partial, blob, error);  // Some file systems have no links.
  if (!exists(blob)) throw std::system_error(error, "cannot write " + blob.string());
}

}  // namespace

int64_t BlobDownload::bytes_present() const {
  return exists(blob) ? file.size : std::min(file.size, size_or_zero(partial_of(blob)));
}

void BlobDownload::fetch(const std::function<void(int64_t)>& report) const {
  const FileLock guard(lock, [&] { report(bytes_present()); });
  const fs::path partial = partial_of(blob);

  int64_t furthest = size_or_zero(partial);
  for (int fruitless = 0; !exists(blob);) {
    HttpResult result = continue_download(*this, report);
    if (!result.is_transient()) {
      const bool gated = result.status == 401 || result.status == 403;
      throw Denied(fmt::format("{}: the hub answers {}{}", request.url, result.status,
                               gated ? "; accept the model's licence, and set HF_TOKEN" : ""));
    }
    const int64_t present = size_or_zero(partial);
    const bool whole = present >= file.size;
    if (whole && !exists(blob) && has_hash(partial, file)) publish(partial, blob);
    if (exists(blob) || whole || result.range_refused) fs::remove(partial);
    if (exists(blob)) break;
    if (result.failure.empty()) result.failure = whole ? "its hash is wrong" : "it ends early";
    fruitless = present > furthest ? 0 : fruitless + 1;
    furthest = std::max(furthest, present);
    if (fruitless >= result.tries_worth_making()) {
      throw std::runtime_error(
          fmt::format("{}: {}; running again resumes the download", request.url, result.failure));
    }
    if (fruitless > 0) back_off(result, fruitless);
  }
  report(file.size);
}

}  // namespace gorgon::hub
