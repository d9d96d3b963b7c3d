#include "tests/fuzz/targets/admin_port.h"

#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <array>
#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <chrono>
#include <csignal>
#include <fstream>
#include <memory>

#include "base/check.h"
#include "server/app/exposure.h"
#include "tests/fuzz/targets/target.h"
#include "tests/support/temp_dir.h"

namespace stepwell::fuzz {
namespace {

using boost::asio::ip::tcp;

template <typename T>
using SslOwned = std::unique_ptr<T, void (*)(T*)>;

// The Security of each Guard, and the files behind them. One certificate is the server's, the
// client's and their CA.
class Guards {
 public:
  Guards() {
    std::signal(SIGPIPE, SIG_IGN);  // OpenSSL may write to a socket that has been shut down.
    WriteCertificate();
    const std::filesystem::path tokens = folder_.path() / "tokens";
    std::ofstream(tokens) << kTokenForAll << " admin\n"
                          << kTokenForTeam << " read " << kTeamPrefix << "\n"
                          << kTokenForPeers << " peer\n";
    const std::array<server::SecurityOptions, 4> all = {{
        {},
        {.tokens = tokens},
        {.cert = cert_, .key = key_, .tokens = tokens},
        {.cert = cert_, .key = key_, .client_ca = cert_},
    }};
    for (const server::SecurityOptions& options : all) {
      securities_.push_back(server::Security::Load(options, /*cluster=*/{}).value());
    }
  }

  const server::Security& SecurityOf(Guard guard) const {
    return securities_.at(static_cast<size_t>(guard));
  }

  // A filter that speaks TLS as a client, and trusts any server.
  BIO* NewTlsFilter(bool shows_certificate) const {
    const SslOwned<SSL_CTX> context(SSL_CTX_new(TLS_client_method()), SSL_CTX_free);
    if (shows_certificate) {
      STEPWELL_CHECK(SSL_CTX_use_certificate_chain_file(context.get(), cert_.c_str()) == 1);
      STEPWELL_CHECK(SSL_CTX_use_PrivateKey_file(context.get(), key_.c_str(), SSL_FILETYPE_PEM) ==
                     1);
    }
    return BIO_new_ssl(context.get(), /*client=*/1);
  }

 private:
  void WriteCertificate() const {
    constexpr long kYear = 365L * 24 * 3600;
    const SslOwned<EVP_PKEY> key(EVP_PKEY_Q_keygen(nullptr, nullptr, "ED25519"), EVP_PKEY_free);
    const SslOwned<X509> cert(X509_new(), X509_free);
    X509_NAME* const name = X509_get_subject_name(cert.get());
    X509_NAME_add_entry_by_txt(name, "CN", MBSTRING_ASC,
                               reinterpret_cast<const unsigned char*>("localhost"), -1, -1, 0);
    X509_set_issuer_name(cert.get(), name);
    X509_gmtime_adj(X509_getm_notBefore(cert.get()), -kYear);
    X509_gmtime_adj(X509_getm_notAfter(cert.get()), kYear);
    X509_set_pubkey(cert.get(), key.get());
    STEPWELL_CHECK(X509_sign(cert.get(), key.get(), nullptr) > 0);

    const SslOwned<BIO> cert_file(BIO_new_file(cert_.c_str(), "w"), BIO_free_all);
    const SslOwned<BIO> key_file(BIO_new_file(key_.c_str(), "w"), BIO_free_all);
    STEPWELL_CHECK(PEM_write_bio_X509(cert_file.get(), cert.get()) == 1);
    STEPWELL_CHECK(PEM_write_bio_PrivateKey(key_file.get(), key.get(), nullptr, nullptr, 0, nullptr,
                                            nullptr) == 1);
  }

  const testing::TempDir folder_;
  const std::filesystem::path cert_ = folder_.path() / "cert";
  const std::filesystem::path key_ = folder_.path() / "key";
  std::vector<server::Security> securities_;
};

// A client that lets the server on `io` run whenever it would otherwise block.
class Visitor {
 public:
  // Takes ownership of `tls_filter`, which is null for plain HTTP.
  Visitor(boost::asio::io_context& io, int port, BIO* tls_filter) : io_(io), socket_(io) {
    socket_.connect({boost::asio::ip::address_v4::loopback(), static_cast<uint16_t>(port)});
    socket_.set_option(tcp::no_delay(true));
    // Closing then resets the connection. In TIME_WAIT, a long run's would use up the ports.
    socket_.set_option(tcp::socket::linger(true, 0));
    socket_.non_blocking(true);
    stream_.reset(BIO_push(tls_filter, BIO_new_socket(socket_.native_handle(), BIO_NOCLOSE)));
  }

  // Stops early if the server has closed the connection.
  void Send(std::string_view bytes) {
    while (!bytes.empty()) {
      ERR_clear_error();
      const int put = BIO_write(stream_.get(), bytes.data(), static_cast<int>(bytes.size()));
      if (put <= 0 && !BIO_should_retry(stream_.get())) return;
      if (put > 0) bytes.remove_prefix(put);
      io_.poll();
    }
  }

  // Reads until the server has no more to send.
  std::string Receive() {
    std::string reply;
    for (std::array<char, 16384> block{};;) {
      const bool idle = io_.poll() == 0;
      ERR_clear_error();
      const int got = BIO_read(stream_.get(), block.data(), block.size());
      if (got > 0) {
        reply.append(block.data(), got);
      } else if (!BIO_should_retry(stream_.get())) {
        return reply;
      } else if (idle && reply.empty()) {  // The server is waiting for the rest of the request.
        boost::system::error_code ignored;
        socket_.shutdown(tcp::socket::shutdown_send, ignored);
      }
    }
  }

 private:
  boost::asio::io_context& io_;
  tcp::socket socket_;
  SslOwned<BIO> stream_{nullptr, BIO_free_all};
};

}  // namespace

Exchange MakeVisit(const Visit& visit, const server::AdminPages& pages) {
  static const Guards guards;
  const server::Security& security = guards.SecurityOf(visit.guard);
  Exchange exchange;
  const auto answer = [&](server::HttpRequest request) {
    STEPWELL_CHECK(!exchange.request);  // A connection gets one answer.
    exchange.request = request;
    if (visit.remote) request.confidential = visit.tls;
    return server::AnswerAdmin(request, pages, security, /*exposed=*/true);
  };
  // With such a timeout, only the client's going can close the connection.
  const server::HttpOptions options{.cert = security.options().cert,
                                    .key = security.options().key,
                                    .client_ca = security.options().client_ca,
                                    .timeout = absl::Hours(1)};
  boost::asio::io_context io;
  const int port = server::ServeHttp(io, "127.0.0.1", 0, answer, options).value();
  const size_t sockets = CountDescriptors("socket:");
  {
    Visitor visitor(io, port, visit.tls ? guards.NewTlsFilter(visit.shows_certificate) : nullptr);
    for (const std::string& part : visit.parts) visitor.Send(part);
    exchange.reply = visitor.Receive();
  }
  io.poll();
  while (CountDescriptors("socket:") > sockets) {
    const bool server_is_closing = io.run_one_for(std::chrono::seconds(30)) > 0;
    STEPWELL_CHECK(server_is_closing);
  }
  ERR_clear_error();
  return exchange;
}

}  // namespace stepwell::fuzz
