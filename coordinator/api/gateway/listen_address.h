#pragma once

#include <string>
#include <string_view>

namespace gorgon {

struct ListenAddress {
  std::string ip;  // Numeric, so that a listener binds exactly one address.
  int port = 0;    // 0 lets the system pick one.
  bool loopback = false;

  // From HOST:PORT, [IPV6]:PORT, or a port alone, which means loopback. Throws InputError.
  static ListenAddress resolve(std::string_view text);

  std::string to_string() const;

  // Whether listening on one takes the other's port.
  bool overlaps(const ListenAddress& other) const;

  // Throws InputError with the system's reason if the address cannot be bound right now.
  void check_free() const;

  // Returns a non-blocking socket that listens, and fills in the port that was picked. Throws InputError.
  int listen();
};

}  // namespace gorgon
