#include "launch/hub/hub.h"

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <cctype>
#include <fstream>
#include <future>
#include <optional>
#include <random>
#include <utility>

#include "core/errors.h"
#include "core/io/log.h"
#include "core/io/progress.h"
#include "core/io/replace_file.h"
#include "launch/hub/blob.h"
#include "launch/hub/settings.h"

namespace gorgon::hub {
namespace {

namespace fs = std::filesystem;

constexpr size_t kParallelDownloads = 4;
constexpr std::chrono::seconds kLongestUnanswered{5};

// The hub gave no usable answer, so the cache has to do.
struct NoAnswer : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Such a path is safe in a URL, and cannot lead out of a folder.
bool is_plain_path(std::string_view path) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_./").find(static_cast<char>(letter)) != std::string::npos;
  };
  return !path.empty() && std::ranges::all_of(path, is_plain) && path.find("..") == std::string::npos &&
         path.front() != '/' && path.front() != '.' && path.back() != '/';
}

// These files only spare us the network later, so a cache that is read-only is no error.
void remember(const fs::path& file, const std::string& contents) {
  if (exists(file) && read_text_file(file) == contents) return;
  try {
    fs::create_directories(file.parent_path());
    replace_file(
        file, [&](std::ostream& stream) { stream << contents; },
        fmt::format(".{:x}", std::random_device()()));
  } catch (const std::system_error&) {
    return;
  }
}

// One revision of one repository, on the hub and in the cache.
class Repository {
 public:
  Repository(std::string id, std::string revision) : id_(std::move(id)), revision_(std::move(revision)) {
    const size_t slash = id_.find('/');
    folder_ = settings_.cache / fmt::format("models--{}--{}", id_.substr(0, slash), id_.substr(slash + 1));
  }

  fs::path resolve(Files files) const {
    if (settings_.offline) return from_cache(files, "HF_HUB_OFFLINE is set");
    try {
      return from_hub(files);
    } catch (const NoAnswer& reason) {
      fs::path folder = from_cache(files, reason.what());
      log::warn(fmt::format("using the cached {}, as {}", id_, reason.what()));
      return folder;
    }
  }

 private:
  bool is_pinned() const { return is_hex(revision_, kSha1Digits); }
  fs::path ref_file() const { return folder_ / "refs" / revision_; }
  fs::path snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }
  // Ours alone: it tells an interrupted download from a whole one.
  fs::path listing_file(const std::string& commit) const { return folder_ / ".gorgon" / (commit + ".json"); }

  std::string cached_commit() const {
    std::string commit = revision_;
    if (!is_pinned()) std::ifstream(ref_file()) >> commit;
    return is_hex(commit, kSha1Digits) && exists(snapshot(commit)) ? commit : "";
  }

  bool has_all(const std::string& commit, const std::vector<RemoteFile>& files) const {
    return !commit.empty() && !files.empty() && std::ranges::all_of(files, [&](const RemoteFile& file) {
      return exists(snapshot(commit) / file.name);
    });
  }

  std::string ask(const std::string& route, Files files) const {
    // With all that is needed in the cache, a hub in trouble is not worth waiting for.
    const std::string cached = cached_commit();
    const bool patient =
        !has_all(cached, select_files(JsonField::read_if_present(listing_file(cached)), files));
    const auto start = std::chrono::steady_clock::now();
    std::string body;
    HttpResult result;
    for (int failures = 1;; ++failures) {
      body.clear();
      result = http_get({.url = fmt::format("{}/api/models/{}/{}", settings_.endpoint, id_, route),
                         .token = settings_.token,
                         .timeout_seconds = settings_.metadata_timeout_seconds},
                        [&](std::string_view bytes) { body += bytes; });
      const bool has_no_route =
          result.status == 0 && std::chrono::steady_clock::now() - start > kLongestUnanswered;
      if (result.failure.empty() || !result.is_transient() || !patient || has_no_route ||
          failures >= result.tries_worth_making()) {
        break;
      }
      back_off(result, failures);
    }
    if (!result.is_transient()) {
      throw NoAnswer(
          fmt::format("the hub answers {} for revision {} (a private or gated model needs HF_TOKEN)",
                      result.status, revision_));
    }
    if (!result.failure.empty()) throw NoAnswer("the hub cannot be reached: " + result.failure);
    return body;
  }

  std::string ask_for_commit(Files files) const {
    const std::string answer = ask("revision/" + url_escape(revision_), files);
    try {
      const JsonField commit = JsonField::parse(answer, settings_.endpoint)["sha"];
      if (!is_hex(commit.text(), kSha1Digits)) commit.refuse("is not a commit");
      return commit.text();
    } catch (const InputError& error) {
      throw NoAnswer(fmt::format("the hub's answer makes no sense ({})", error.what()));
    }
  }

  fs::path from_hub(Files files) const {
    const std::string commit = is_pinned() ? revision_ : ask_for_commit(files);
    const fs::path known = listing_file(commit);
    const std::string listing = exists(known) ? read_text_file(known) : ask("tree/" + commit, files);
    const JsonField entries = JsonField::parse(listing, "the hub's listing of " + id_);
    const std::vector<RemoteFile> wanted = select_files(entries, files);
    if (wanted.empty()) throw InputError(fmt::format("{}: has no config, tokenizer or weights to use", id_));
    // A listing made without a token may lack the hashes of the weights; it must not outlive that.
    if (listing.find("\"****") == std::string::npos) remember(known, listing);

    try {
      std::vector<BlobDownload> downloads;
      for (const RemoteFile& file : wanted) {
        if (!exists(snapshot(commit) / file.name)) downloads.push_back(plan_download(commit, file));
      }
      if (!downloads.empty()) download(downloads, snapshot(commit));
    } catch (const Denied& refusal) {
      if (has_all(cached_commit(), wanted)) throw NoAnswer(refusal.what());
      throw;
    }
    if (!is_pinned()) remember(ref_file(), commit);
    return snapshot(commit);
  }

  fs::path from_cache(Files files, const std::string& reason) const {
    const std::string commit = cached_commit();
    if (commit.empty()) {
      throw InputError(fmt::format("{}: is not a folder, it is not in the cache {}, and {}", id_,
                                   settings_.cache.string(), reason));
    }
    for (const RemoteFile& file : select_files(JsonField::read_if_present(listing_file(commit)), files)) {
      if (exists(snapshot(commit) / file.name)) continue;
      throw InputError(fmt::format("{}: {} is not in the cache, and {}", id_, file.name, reason));
    }
    return snapshot(commit);
  }

  BlobDownload plan_download(const std::string& commit, const RemoteFile& file) const {
    if (file.hash.empty()) {
      throw Denied(
          fmt::format("{}: the hub hides {}; accept the model's licence, and set HF_TOKEN", id_, file.name));
    }
    return {.file = file,
            .request = {.url = fmt::format("{}/{}/resolve/{}/{}", settings_.endpoint, id_, commit,
                                           url_escape(file.name)),
                        .token = settings_.token,
                        .timeout_seconds = settings_.download_timeout_seconds},
            .blob = folder_ / "blobs" / file.hash,
            .lock = settings_.cache / ".locks" / folder_.filename() / (file.hash + ".lock")};
  }

  void download(const std::vector<BlobDownload>& downloads, const fs::path& snapshot_folder) const {
    for (const fs::path& folder :
         {snapshot_folder, downloads[0].blob.parent_path(), downloads[0].lock.parent_path()}) {
      std::error_code error;
      fs::create_directories(folder, error);
      if (error)
        throw InputError(fmt::format("{}: {}; HF_HOME moves the cache", folder.string(), error.message()));
    }
    int64_t total = 0;
    int64_t present = 0;
    std::vector<int64_t> counted;
    for (const BlobDownload& item : downloads) {
      total += item.file.size;
      present += counted.emplace_back(item.bytes_present());
    }
    std::optional<Progress> progress;
    if (settings_.show_progress) progress.emplace("downloading", total, Progress::kBytes, present);
    if (present < total)
      log::info(fmt::format("downloading {} ({:.1f} MB) to {}", id_,
                            static_cast<double>(total - present) / 1e6, settings_.cache.string()));

    std::atomic<size_t> next = 0;
    const auto work = [&] {
      for (size_t i = next++; i < downloads.size(); i = next++) {
        try {
          downloads[i].fetch([&](int64_t bytes) {
            if (progress) progress->advance(bytes - std::exchange(counted[i], bytes));
          });
          link(downloads[i].file, snapshot_folder);
        } catch (...) {
          next = downloads.size();
          throw;
        }
      }
    };
    std::vector<std::future<void>> workers(std::min(kParallelDownloads, downloads.size()));
    for (auto& worker : workers) worker = std::async(std::launch::async, work);
    for (auto& worker : workers) worker.get();
  }

  static void link(const RemoteFile& file, const fs::path& snapshot_folder) {
    const fs::path target = fs::path("../../blobs") / file.hash;
    std::error_code error;
    fs::create_symlink(target, snapshot_folder / file.name, error);
    // Another process may have been first; and some file systems have no links.
    if (!exists(snapshot_folder / file.name))
      fs::copy_file(snapshot_folder / target, snapshot_folder / file.name);
  }

  Settings settings_ = Settings::from_environment();
  std::string id_;
  std::string revision_;
  fs::path folder_;
};

}  // namespace

fs::path resolve(const std::string& name, Files files) {
  if (std::error_code ignored; fs::exists(name, ignored)) return name;
  const size_t at = name.find('@');
  const std::string id = name.substr(0, at);
  const std::string revision = at == std::string::npos ? "main" : name.substr(at + 1);
  if (std::ranges::count(id, '/') != 1 || !is_plain_path(id) || !is_plain_path(revision)) {
    throw InputError(fmt::format("{}: is neither a folder nor a hub name of the form ORG/NAME", name));
  }
  return Repository(id, revision).resolve(files);
}

}  // namespace gorgon::hub
