#include "coordinator/api/gateway/access.h"

#include <strings.h>

#include <algorithm>
#include <cstdlib>
#include <memory>

#include <fmt/core.h>
#include <openssl/crypto.h>
#include <openssl/pem.h>

#include "core/errors.h"
#include "core/io/json_file.h"
#include "core/io/log.h"

namespace gorgon {
namespace {

namespace fs = std::filesystem;

std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kSpace = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  return text.substr(0, text.find_last_not_of(kSpace) + 1);
}

std::string checked_token(std::string_view text, std::string_view source) {
  const std::string_view token = trimmed(text);
  if (token.empty()) throw InputError(fmt::format("the token in {} is empty", source));
  if (std::ranges::any_of(token, [](unsigned char letter) { return letter <= ' ' || letter > '~'; })) {
    throw InputError(fmt::format("the token in {} must be one word of printable ASCII", source));
  }
  return std::string(token);
}

// Null if the text holds no such object. An encrypted key fails instead of asking for its password.
template <auto kRead, auto kFree>
auto parse_pem(const std::string& text) {
  const std::unique_ptr<BIO, decltype(&BIO_free)> input(
      BIO_new_mem_buf(text.data(), static_cast<int>(text.size())), &BIO_free);
  auto* object = kRead(
      input.get(), nullptr, [](char*, int, int, void*) { return -1; }, nullptr);
  return std::unique_ptr<std::remove_pointer_t<decltype(object)>, decltype(kFree)>(object, kFree);
}

auto parse_certificate(const std::string& text, const fs::path& file) {
  auto certificate = parse_pem<&PEM_read_bio_X509, &X509_free>(text);
  if (!certificate) throw InputError(fmt::format("{} holds no PEM certificate", file.string()));
  return certificate;
}

}  // namespace

std::string load_token(const fs::path& file) {
  if (file.empty()) {
    const char* value = std::getenv(kTokenVariable);
    return value == nullptr ? "" : checked_token(value, kTokenVariable);
  }
  std::string token = checked_token(read_text_file(file), file.string());
  if ((fs::status(file).permissions() & fs::perms::others_read) != fs::perms::none) {
    log::warn(fmt::format("every user of this machine may read the token in {}", file.string()));
  }
  return token;
}

bool bears_token(std::string_view authorization, std::string_view token) {
  if (token.empty()) return true;
  constexpr std::string_view kScheme = "Bearer ";
  if (authorization.size() < kScheme.size() ||
      strncasecmp(authorization.data(), kScheme.data(), kScheme.size()) != 0) {
    return false;
  }
  const std::string_view given = trimmed(authorization.substr(kScheme.size()));
  return given.size() == token.size() && CRYPTO_memcmp(given.data(), token.data(), token.size()) == 0;
}

std::optional<TlsIdentity> load_tls_identity(const fs::path& certificate, const fs::path& key) {
  if (certificate.empty() && key.empty()) return std::nullopt;
  if (certificate.empty() || key.empty()) throw InputError("--tls-cert and --tls-key must be given together");
  TlsIdentity identity{read_text_file(certificate), read_text_file(key)};
  const auto leaf = parse_certificate(identity.certificate_chain, certificate);
  const auto secret = parse_pem<&PEM_read_bio_PrivateKey, &EVP_PKEY_free>(identity.private_key);
  if (!secret) throw InputError(fmt::format("{} holds no unencrypted PEM private key", key.string()));
  if (X509_check_private_key(leaf.get(), secret.get()) != 1) {
    throw InputError(fmt::format("{} is not the key of {}", key.string(), certificate.string()));
  }
  return identity;
}

std::string load_trusted_certificates(const fs::path& file) {
  std::string text = read_text_file(file);
  parse_certificate(text, file);
  return text;
}

}  // namespace gorgon
