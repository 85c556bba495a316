#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>

// Who may call a listener, and how the calls are protected on the way.
namespace gorgon {

inline constexpr const char* kTokenVariable = "GORGON_TOKEN";

// From the file if one is named, else from GORGON_TOKEN; empty if there is neither. Throws InputError.
std::string load_token(const std::filesystem::path& file);

// Whether an Authorization header carries this token. An empty token admits everybody.
bool bears_token(std::string_view authorization, std::string_view token);

// Both in PEM form.
struct TlsIdentity {
  std::string certificate_chain;
  std::string private_key;
};

// Nothing if neither file is named. Throws InputError unless they are a certificate and its key.
std::optional<TlsIdentity> load_tls_identity(const std::filesystem::path& certificate,
                                             const std::filesystem::path& key);

// The PEM certificates that a client is to trust. Throws InputError.
std::string load_trusted_certificates(const std::filesystem::path& file);

}  // namespace gorgon
