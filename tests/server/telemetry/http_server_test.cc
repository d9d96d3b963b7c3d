#include "server/telemetry/http_server.h"

#include <gtest/gtest.h>

#include <boost/asio/io_context.hpp>
#include <boost/asio/ip/tcp.hpp>
#include <boost/asio/read.hpp>
#include <boost/asio/write.hpp>
#include <cstdint>
#include <string>
#include <thread>

#include "base/errors.h"
#include "tests/support/eventually.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

namespace asio = boost::asio;
using asio::ip::tcp;
using ::testing::EndsWith;
using ::testing::HasSubstr;
using ::testing::StartsWith;

constexpr const char* kRequest = "GET /page HTTP/1.1\r\n\r\n";

HttpResponse EchoPath(const HttpRequest& request) { return {200, request.path, "text/x-path"}; }

// Sends `request`, and returns all that arrives before the server closes its side.
std::string Exchange(tcp::socket socket, const std::string& request) {
  boost::system::error_code closed;
  asio::write(socket, asio::buffer(request), closed);
  std::string reply;
  asio::read(socket, asio::dynamic_buffer(reply), closed);
  return reply;
}

class HttpServerTest : public ::testing::Test {
 protected:
  void TearDown() override {
    io_.stop();
    if (thread_.joinable()) thread_.join();
  }

  void Serve(const HttpOptions& limits = {.timeout = testing::kPatience}) {
    ASSERT_OK_AND_ASSIGN(port_, ServeHttp(io_, "127.0.0.1", 0, EchoPath, limits));
    thread_ = std::thread([this] { io_.run(); });
  }

  tcp::socket Connect() {
    tcp::socket socket(io_);
    socket.connect({asio::ip::address_v4::loopback(), static_cast<uint16_t>(port_)});
    return socket;
  }

  std::string Ask(const std::string& request) { return Exchange(Connect(), request); }

  asio::io_context io_;
  std::thread thread_;
  int port_ = 0;
};

TEST_F(HttpServerTest, GetGivesTheHandlerThePathWithoutItsQuery) {
  Serve();
  const std::string reply = Ask("GET /page?verbose=1 HTTP/1.1\r\nHost: localhost\r\n\r\n");
  EXPECT_THAT(reply, StartsWith("HTTP/1.1 200 OK\r\n"));
  EXPECT_THAT(reply, HasSubstr("Content-Type: text/x-path\r\n"));
  EXPECT_THAT(reply, EndsWith("\r\n\r\n/page"));
}

TEST_F(HttpServerTest, HeadGetsTheLengthButNoBody) {
  Serve();
  EXPECT_THAT(Ask("HEAD /page HTTP/1.0\r\n\r\n"), EndsWith("Content-Length: 5\r\n\r\n"));
}

TEST_F(HttpServerTest, ABadRequestIsRefusedAndTheNextIsServed) {
  Serve();
  const std::string padding(1 << 20, 'x');
  EXPECT_THAT(Ask("not http at all\r\n\r\n"), StartsWith("HTTP/1.1 400"));
  EXPECT_THAT(Ask("POST / HTTP/1.1\r\n\r\n"), StartsWith("HTTP/1.1 405"));
  EXPECT_THAT(Ask("GET / HTTP/1.1\r\nContent-Length: 1\r\n\r\nx"), StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(Ask("GET / HTTP/1.1\r\nContent-Length: 9999999999\r\n\r\n"),
              StartsWith("HTTP/1.1 413"));
  EXPECT_THAT(Ask("GET / HTTP/1.1\r\nA: " + padding + "\r\n\r\n"), StartsWith("HTTP/1.1 431"));
  EXPECT_THAT(Ask(kRequest), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, ASilentClientDoesNotHoldUpAnother) {
  Serve();
  tcp::socket silent = Connect();
  EXPECT_THAT(Ask(kRequest), StartsWith("HTTP/1.1 200"));
  EXPECT_THAT(Exchange(std::move(silent), kRequest), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, AnUnfinishedRequestIsCutOff) {
  Serve({.timeout = absl::Milliseconds(20)});
  EXPECT_EQ(Ask("GET /page HTT"), "");
}

TEST_F(HttpServerTest, AConnectionOverTheCapClosesTheOldest) {
  Serve({.timeout = testing::kPatience, .connections = 2});
  tcp::socket oldest = Connect();
  tcp::socket newer = Connect();
  EXPECT_THAT(Ask(kRequest), StartsWith("HTTP/1.1 200"));
  EXPECT_EQ(Exchange(std::move(oldest), kRequest), "");
  EXPECT_THAT(Exchange(std::move(newer), kRequest), StartsWith("HTTP/1.1 200"));
}

TEST_F(HttpServerTest, ATakenPortIsAnError) {
  Serve();
  asio::io_context other;
  EXPECT_THAT(ServeHttp(other, "127.0.0.1", port_, EchoPath),
              testing::FailsWith(Unavailable.code, "in use"));
}

}  // namespace
}  // namespace stepwell::server
