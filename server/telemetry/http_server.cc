// The only file that includes Beast, which is slow to compile.

#include "server/telemetry/http_server.h"

#include <algorithm>
#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/ssl/context.hpp>
#include <boost/asio/ssl/stream.hpp>
#include <boost/asio/steady_timer.hpp>
#include <boost/beast/core/flat_buffer.hpp>
#include <boost/beast/http/empty_body.hpp>
#include <boost/beast/http/parser.hpp>
#include <boost/beast/http/read.hpp>
#include <boost/beast/http/string_body.hpp>
#include <boost/beast/http/write.hpp>
#include <list>
#include <memory>
#include <optional>
#include <utility>

#include "server/net/descriptor_budget.h"
#include "server/net/listener.h"

namespace stepwell::server {
namespace {

namespace asio = boost::asio;
namespace http = boost::beast::http;
using asio::ip::tcp;
using boost::system::error_code;

constexpr char kTlsHandshake = 0x16;  // The first byte of one.

bool IsFromLoopback(const tcp::socket& socket) {
  error_code gone;
  const asio::ip::address from = socket.remote_endpoint(gone).address();
  if (from.is_v4() || !from.to_v6().is_v4_mapped()) return from.is_loopback();
  return asio::ip::make_address_v4(asio::ip::v4_mapped, from.to_v6()).is_loopback();
}

class Connection;

// What the listener shares with its connections.
struct Site {
  HttpHandler handler;
  HttpOptions options;
  std::list<Connection*> connections;  // Those that are open, oldest first.
};

// One request and its response. Its pending read or write keeps it alive.
class Connection : public std::enable_shared_from_this<Connection> {
 public:
  Connection(tcp::socket socket, std::shared_ptr<Site> site)
      : site_(std::move(site)), socket_(std::move(socket)), deadline_(socket_.get_executor()) {
    site_->connections.push_back(this);
  }
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection() { Close(); }

  void Close() {
    site_->connections.remove(this);
    error_code ignored;
    socket_.close(ignored);
  }

  void Start() {
    deadline_.expires_after(absl::ToChronoNanoseconds(site_->options.timeout));
    deadline_.async_wait([weak = weak_from_this()](error_code) {
      if (const auto self = weak.lock()) self->Close();
    });
    parser_.header_limit(site_->options.request_bytes);
    socket_.async_receive(asio::buffer(discarded_, 1), tcp::socket::message_peek,
                          [self = shared_from_this()](error_code error, size_t) {
                            if (error) return;
                            const bool tls = self->discarded_[0] == kTlsHandshake;
                            tls ? self->ShakeHands() : self->Serve(self->socket_);
                          });
  }

 private:
  void ShakeHands() {
    error_code error;
    asio::ssl::context context(asio::ssl::context::tls_server);
    SSL_CTX_set_min_proto_version(context.native_handle(), TLS1_2_VERSION);
    context.set_password_callback([](size_t, auto) { return std::string(); });
    context.use_certificate_chain_file(site_->options.cert, error);
    if (!error) context.use_private_key_file(site_->options.key, asio::ssl::context::pem, error);
    if (!error && !site_->options.client_ca.empty()) {
      context.set_verify_mode(asio::ssl::verify_peer);  // A client may still show none.
      X509_VERIFY_PARAM_set_flags(SSL_CTX_get0_param(context.native_handle()),
                                  X509_V_FLAG_PARTIAL_CHAIN);
      context.load_verify_file(site_->options.client_ca, error);
    }
    if (error) return;
    auto& stream = tls_.emplace(socket_, context);  // It keeps a reference of its own.
    stream.async_handshake(asio::ssl::stream_base::server,
                           [self = shared_from_this(), &stream](error_code failure) {
                             if (!failure) self->Serve(stream);
                           });
  }

  template <typename Stream>
  void Serve(Stream& stream) {
    http::async_read_header(
        stream, buffer_, parser_, [self = shared_from_this(), &stream](error_code error, size_t) {
          self->Prepare(self->Answer(error));
          http::async_write(stream, self->response_, [self](error_code failure, size_t) {
            if (failure) return;
            self->socket_.shutdown(tcp::socket::shutdown_send, failure);
            self->DiscardInput();
          });
        });
  }

  // The handshake has failed if the client showed a certificate that does not verify.
  bool IsCertified() { return tls_ && SSL_get0_peer_certificate(tls_->native_handle()) != nullptr; }

  HttpResponse Answer(error_code read_error) {
    if (read_error == http::error::header_limit) return {431, "The request is too large.\n"};
    if (read_error && read_error != http::error::body_limit)
      return {400, "The request is not HTTP/1.\n"};
    const auto& request = parser_.get();
    if (request.method() != http::verb::get && request.method() != http::verb::head) {
      return {405, "Only GET and HEAD are served.\n"};
    }
    if (read_error || !parser_.is_done()) return {413, "A request may have no body.\n"};
    const auto path = request.target().substr(0, request.target().find('?'));
    const auto authorization = request[http::field::authorization];
    return site_->handler({.path = {path.data(), path.size()},
                           .authorization = {authorization.data(), authorization.size()},
                           .confidential = tls_.has_value() || IsFromLoopback(socket_),
                           .certified = IsCertified()});
  }

  void Prepare(HttpResponse answer) {
    response_.result(answer.code);
    response_.keep_alive(false);
    response_.set(http::field::allow, "GET, HEAD");
    response_.set(http::field::content_type, answer.content_type);
    for (const auto& [name, value] : answer.headers) response_.set(name, value);
    response_.content_length(answer.body.size());
    if (parser_.get().method() != http::verb::head) response_.body() = std::move(answer.body);
  }

  // Closing with input unread resets the connection, and the client could lose the response.
  void DiscardInput() {
    socket_.async_read_some(asio::buffer(discarded_),
                            [self = shared_from_this()](error_code error, size_t) {
                              if (!error) self->DiscardInput();
                            });
  }

  const std::shared_ptr<Site> site_;
  tcp::socket socket_;
  std::optional<asio::ssl::stream<tcp::socket&>> tls_;
  asio::steady_timer deadline_;
  boost::beast::flat_buffer buffer_;
  http::request_parser<http::empty_body> parser_;
  http::response<http::string_body> response_;
  std::array<char, 4096> discarded_{};
};

// The oldest connection makes way, so that a crowd of silent ones cannot keep the probes out.
void Admit(tcp::socket socket, const std::shared_ptr<Site>& site) {
  const size_t most = std::min(site->options.connections, AdminConnectionShare());
  while (site->connections.size() >= most) site->connections.front()->Close();
  std::make_shared<Connection>(std::move(socket), site)->Start();
}

}  // namespace

absl::StatusOr<int> ServeHttp(asio::io_context& io, const std::string& host, int port,
                              HttpHandler handler, const HttpOptions& options) {
  const auto site = std::make_shared<Site>(Site{std::move(handler), options});
  return Listen(io, {host, port},
                [site](tcp::socket socket, int /*listener*/) { Admit(std::move(socket), site); });
}

}  // namespace stepwell::server
