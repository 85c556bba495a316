#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>

#include "core/errors.h"
#include "launch/hub/http.h"
#include "launch/hub/listing.h"

namespace gorgon::hub {

// The hub will not give us a file.
struct Denied : InputError {
  using InputError::InputError;
};

struct BlobDownload {
  RemoteFile file;
  HttpRequest request;
  std::filesystem::path blob;
  std::filesystem::path lock;  // Shared with huggingface_hub.

  // How much is on disk already, from this process or any other.
  int64_t bytes_present() const;

  // Makes sure that the blob exists, whole and checked against its hash. It resumes an earlier attempt,
  // and waits for any process that is at work on it. `report` gets the bytes present so far.
  // Throws Denied if the hub refuses. Locks only save work: on some cluster file systems, everybody gets
  // them.
  void fetch(const std::function<void(int64_t)>& report) const;
};

}  // namespace gorgon::hub
