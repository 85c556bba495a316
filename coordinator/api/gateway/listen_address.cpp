#include "coordinator/api/gateway/listen_address.h"

#include <netdb.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <charconv>
#include <cstdint>
#include <memory>
#include <system_error>

#include <fmt/core.h>

#include "core/errors.h"

namespace gorgon {
namespace {

using AddressList = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

AddressList look_up(const std::string& host, int port) {
  addrinfo hints{};
  hints.ai_socktype = SOCK_STREAM;
  hints.ai_flags = AI_NUMERICSERV;
  addrinfo* list = nullptr;
  if (const int error = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &list)) {
    throw InputError(fmt::format("cannot resolve '{}': {}", host, gai_strerror(error)));
  }
  return {list, &freeaddrinfo};
}

// More clients reach a name by IPv4 than by IPv6.
const addrinfo& preferred(const addrinfo& list) {
  for (const addrinfo* entry = &list; entry != nullptr; entry = entry->ai_next) {
    if (entry->ai_family == AF_INET) return *entry;
  }
  return list;
}

}  // namespace

ListenAddress ListenAddress::resolve(std::string_view text) {
  const size_t colon = text.rfind(':');
  const bool has_colon = colon != std::string_view::npos;
  std::string_view host = has_colon ? text.substr(0, colon) : "";
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);

  const std::string_view digits = has_colon ? text.substr(colon + 1) : text;
  uint16_t port = 0;
  const auto [end, error] = std::from_chars(digits.begin(), digits.end(), port);
  if (error != std::errc{} || end != digits.end()) {
    throw InputError(fmt::format("'{}' is not HOST:PORT with a port from 0 to 65535", text));
  }

  const AddressList list = look_up(host.empty() ? "127.0.0.1" : std::string(host), port);
  const addrinfo& entry = preferred(*list);
  std::array<char, NI_MAXHOST> numeric{};
  getnameinfo(entry.ai_addr, entry.ai_addrlen, numeric.data(), numeric.size(), nullptr, 0, NI_NUMERICHOST);
  const std::string ip = numeric.data();
  return {ip, port, ip.starts_with("127.") || ip == "::1"};
}

std::string ListenAddress::to_string() const {
  return ip.find(':') == std::string::npos ? fmt::format("{}:{}", ip, port)
                                           : fmt::format("[{}]:{}", ip, port);
}

bool ListenAddress::overlaps(const ListenAddress& other) const {
  const auto is_wildcard = [](const std::string& text) { return text == "0.0.0.0" || text == "::"; };
  return port != 0 && port == other.port && (ip == other.ip || is_wildcard(ip) || is_wildcard(other.ip));
}

void ListenAddress::check_free() const { close(ListenAddress(*this).listen()); }

int ListenAddress::listen() {
  const AddressList entry = look_up(ip, port);
  const int listener = socket(entry->ai_family, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0);
  const int enable = 1;
  const int disable = 0;
  if (entry->ai_family == AF_INET6) setsockopt(listener, IPPROTO_IPV6, IPV6_V6ONLY, &disable, sizeof disable);
  if (listener < 0 || setsockopt(listener, SOL_SOCKET, SO_REUSEADDR, &enable, sizeof enable) != 0 ||
      bind(listener, entry->ai_addr, entry->ai_addrlen) != 0 || ::listen(listener, SOMAXCONN) != 0) {
    const int error = errno;
    if (listener >= 0) close(listener);
    throw InputError(
        fmt::format("cannot listen on {}: {}", to_string(), std::generic_category().message(error)));
  }
  sockaddr_in6 bound{};  // An IPv4 address has its port in the same place.
  socklen_t size = sizeof bound;
  getsockname(listener, reinterpret_cast<sockaddr*>(&bound), &size);
  port = ntohs(bound.sin6_port);
  return listener;
}

}  // namespace gorgon
