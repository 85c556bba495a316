#include "coordinator/api/http/server.h"

#include <algorithm>
#include <array>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include <fmt/core.h>
#include <boost/asio/executor_work_guard.hpp>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/ssl.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/asio/strand.hpp>
#include <boost/asio/write.hpp>

#include "coordinator/api/gateway/listener.h"
#include "coordinator/api/http/connection.h"
#include "core/io/log.h"

namespace gorgon::http {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using boost::system::error_code;

class Socket : public Transport, public std::enable_shared_from_this<Socket> {
 public:
  // The socket's executor must be a strand.
  Socket(tcp::socket socket, IdleConnections& idle_connections)
      : executor_(socket.get_executor()),
        socket_(std::move(socket)),
        idle_connections_(idle_connections),
        timer_(executor_) {}

  void start(asio::ssl::context* tls, const Routes& routes) {
    if (tls == nullptr) return serve_connection(shared_from_this(), routes);
    tls_ = std::make_unique<asio::ssl::stream<tcp::socket&>>(socket_, *tls);
    set_deadline(kClientTimeout);
    set_idle(true);
    tls_->async_handshake(asio::ssl::stream_base::server,
                          [self = shared_from_this(), &routes](error_code error) {
                            if (!error) serve_connection(self, routes);
                          });
  }

  void post(std::function<void()> work) override { asio::post(executor_, std::move(work)); }

  void read(std::function<void(std::string_view)> received) override {
    auto done = [self = shared_from_this(), then = std::move(received)](error_code error, size_t bytes) {
      then({self->chunk_.data(), error ? 0 : bytes});
    };
    with_stream([&](auto& stream) { stream.async_read_some(asio::buffer(chunk_), std::move(done)); });
  }

  void write(std::string_view bytes, std::function<void(bool)> written) override {
    auto done = [self = shared_from_this(), then = std::move(written)](error_code error, size_t) {
      then(!error);
    };
    with_stream([&](auto& stream) { asio::async_write(stream, asio::buffer(bytes), std::move(done)); });
  }

  void set_deadline(std::chrono::seconds from_now) override {
    timer_.expires_after(from_now);
    timer_.async_wait([weak = weak_from_this()](error_code /*error*/) {
      // A wait that had already completed cannot be cancelled, so only the timer's own time counts.
      const auto self = weak.lock();
      if (self && self->timer_.expiry() <= Clock::now()) self->close();
    });
  }

  void clear_deadline() override { timer_.expires_at(Clock::time_point::max()); }

  void set_idle(bool idle) override {
    idle_ = idle && socket_.is_open() ? idle_connections_.add(socket_.native_handle()) : nullptr;
  }

  void stop_sending() override {
    error_code ignored;
    socket_.shutdown(tcp::socket::shutdown_send, ignored);
  }

  void close() override {
    idle_.reset();
    error_code ignored;
    socket_.close(ignored);
  }

 private:
  using Clock = asio::steady_timer::clock_type;

  template <class Action>
  void with_stream(Action action) {
    tls_ ? action(*tls_) : action(socket_);
  }

  const asio::any_io_executor executor_;
  tcp::socket socket_;
  IdleConnections& idle_connections_;
  IdleConnections::Ticket idle_;
  std::unique_ptr<asio::ssl::stream<tcp::socket&>> tls_;
  asio::steady_timer timer_;
  std::array<char, 16 << 10> chunk_{};
};

std::unique_ptr<asio::ssl::context> tls_context(const std::optional<TlsIdentity>& identity) {
  if (!identity) return nullptr;
  auto context = std::make_unique<asio::ssl::context>(asio::ssl::context::tls_server);
  SSL_CTX_set_min_proto_version(context->native_handle(), TLS1_2_VERSION);
  context->use_certificate_chain(asio::buffer(identity->certificate_chain));
  context->use_private_key(asio::buffer(identity->private_key), asio::ssl::context::pem);
  return context;
}

}  // namespace

class Server::Running {
 public:
  Running(const std::shared_ptr<Gateway>& gateway, const ListenAddress& address)
      : routes_(gateway),
        tls_(tls_context(gateway->options().tls)),
        protocol_(asio::ip::make_address(address.ip).is_v6() ? tcp::v6() : tcp::v4()),
        listener_(*gateway, address, HasProbes::Yes, [this](int socket) { take(socket); }) {
    threads_.resize(std::clamp(std::thread::hardware_concurrency() / 4, 2U, 8U));
    for (std::jthread& thread : threads_) thread = std::jthread([this] { run(); });
  }

  ~Running() { io_.stop(); }

  const ListenAddress& address() const { return listener_.address(); }

 private:
  void run() {
    while (!io_.stopped()) {
      try {
        io_.run();
      } catch (const std::exception& error) {
        log::warn(fmt::format("an HTTP connection failed: {}", error.what()));
      }
    }
  }

  void take(int descriptor) {
    tcp::socket socket(asio::make_strand(io_));
    if (error_code error; socket.assign(protocol_, descriptor, error)) {
      ::close(descriptor);
      return routes_.gateway().count_dropped_connections(1);
    }
    const auto client = std::make_shared<Socket>(std::move(socket), routes_.gateway().idle_connections());
    client->post([this, client] { client->start(tls_.get(), routes_); });
  }

  Routes routes_;
  std::unique_ptr<asio::ssl::context> tls_;
  asio::io_context io_;
  asio::executor_work_guard<asio::io_context::executor_type> keep_running_{io_.get_executor()};
  tcp protocol_;
  Listener listener_;
  std::vector<std::jthread> threads_;
};

Server::Server(const std::shared_ptr<Gateway>& gateway, const ListenAddress& address)
    : running_(std::make_unique<Running>(gateway, address)) {}

const ListenAddress& Server::address() const { return running_->address(); }

Server::~Server() = default;

}  // namespace gorgon::http
