#include "server/http/http_client.h"

#include <curl/curl.h>
#include <openssl/crypto.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/synchronization/mutex.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"

namespace stepwell::server {
namespace {

// A handle keeps the connections that it has made.
using Handle = std::unique_ptr<CURL, decltype(&curl_easy_cleanup)>;
using HeaderList = std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)>;

CURLcode StartCurl() {
  // gRPC's threads use OpenSSL after main returns, so OpenSSL must not clean up at exit. It accepts
  // this option only when it is first initialized.
  OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, nullptr);
  return curl_global_init(CURL_GLOBAL_DEFAULT);
}

// CURLOPT_NOPROXY overrides the no_proxy variable, so the list must include the user's hosts.
std::string HostsWithoutProxy() {
  const char* lower = std::getenv("no_proxy");
  const absl::string_view theirs =
      absl::NullSafeStringView(lower != nullptr ? lower : std::getenv("NO_PROXY"));
  return theirs == "*" ? "*" : absl::StrCat("localhost,127.0.0.0/8,::1,", theirs);
}

// The system's CA bundle, or null for libcurl's default. The wheel ships Debian's libcurl, whose
// default path is wrong on other systems.
const char* SystemRoots() {
  const char* chosen = std::getenv("SSL_CERT_FILE");
  if (chosen != nullptr && *chosen != '\0') return chosen;
  for (const char* path : {"/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt",
                           "/etc/ssl/ca-bundle.pem"}) {
    if (std::error_code ignored; std::filesystem::exists(path, ignored)) return path;
  }
  return nullptr;
}

// `time` in whole units for a libcurl option, where zero means no limit.
long Limit(absl::Duration time, absl::Duration unit) {
  if (time == absl::InfiniteDuration()) return 0;
  return std::max<long>(1, absl::Ceil(time, unit) / unit);
}

// One request on a handle, and its response as that arrives. The destructor resets the handle.
class Transfer {
 public:
  Transfer(CURL* handle, const HttpClient::Request& request) : handle_(handle), request_(request) {}
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { curl_easy_reset(handle_); }

  absl::StatusOr<HttpClient::Response> Run() {
    RETURN_IF_ERROR(SetHeaders());
    SetTarget();
    SetCredentials();
    SetCallbacks();
    if (result_ == CURLE_OK) result_ = curl_easy_perform(handle_);
    RETURN_IF_ERROR(stopped_);
    if (result_ != CURLE_OK) return Failure();
    long code = 0;
    curl_easy_getinfo(handle_, CURLINFO_RESPONSE_CODE, &code);
    response_.code = static_cast<int>(code);
    return std::move(response_);
  }

 private:
  template <typename Value>
  void Set(CURLoption option, Value value) {
    if (result_ == CURLE_OK) result_ = curl_easy_setopt(handle_, option, value);
  }

  bool SendsBody() const {
    return !request_.body.empty() || request_.method == "PUT" || request_.method == "POST";
  }

  absl::Status SetHeaders() {
    std::vector<std::string> lines = request_.headers;
    const auto is_type = [](const std::string& line) {
      return absl::StartsWithIgnoreCase(line, "content-type:");
    };
    // Otherwise libcurl would label the body as a web form.
    if (SendsBody() && std::ranges::none_of(lines, is_type)) {
      lines.emplace_back("Content-Type: application/octet-stream");
    }
    for (const std::string& line : lines) {
      if (!IsPrintable(line)) return InvalidArgument("a header has a control character");
      curl_slist* first = curl_slist_append(headers_.get(), line.c_str());
      if (first == nullptr) return Unavailable("libcurl is out of memory");
      if (!headers_) headers_.reset(first);
    }
    Set(CURLOPT_HTTPHEADER, headers_.get());
    return absl::OkStatus();
  }

  void SetTarget() {
    Set(CURLOPT_URL, request_.url.c_str());
    Set(CURLOPT_PATH_AS_IS, 1L);
    Set(CURLOPT_PROTOCOLS_STR, "http,https");
    // HTTP/2 would keep a connection on which a request has timed out, though its peer is gone.
    Set(CURLOPT_HTTP_VERSION, long{CURL_HTTP_VERSION_1_1});
    Set(CURLOPT_NOPROXY, HostsWithoutProxy().c_str());
    Set(CURLOPT_CUSTOMREQUEST, request_.method.c_str());
    if (request_.method == "HEAD") Set(CURLOPT_NOBODY, 1L);
    if (SendsBody()) {
      Set(CURLOPT_POSTFIELDSIZE_LARGE, static_cast<curl_off_t>(request_.body.size()));
      // Given null, libcurl would read the body from standard input.
      Set(CURLOPT_POSTFIELDS, request_.body.empty() ? "" : request_.body.data());
    }
    Set(CURLOPT_NOSIGNAL, 1L);
    Set(CURLOPT_TIMEOUT_MS, Limit(request_.timeout, absl::Milliseconds(1)));
    Set(CURLOPT_CONNECTTIMEOUT_MS, Limit(request_.stall, absl::Milliseconds(1)));
    Set(CURLOPT_LOW_SPEED_LIMIT, 1L);
    Set(CURLOPT_LOW_SPEED_TIME, Limit(request_.stall, absl::Seconds(1)));
  }

  void SetCredentials() {
    if (!request_.ca.empty()) {
      Set(CURLOPT_CAINFO, request_.ca.c_str());
      Set(CURLOPT_CAPATH, static_cast<const char*>(nullptr));  // Trust no other CA.
      Set(CURLOPT_CA_CACHE_TIMEOUT, 0L);  // Or a replaced file would go unread for a day.
    } else if (const char* roots = SystemRoots()) {
      Set(CURLOPT_CAINFO, roots);
    }
    if (!request_.cert.empty()) Set(CURLOPT_SSLCERT, request_.cert.c_str());
    if (!request_.key.empty()) Set(CURLOPT_SSLKEY, request_.key.c_str());
    if (!request_.signing.empty()) {
      Set(CURLOPT_AWS_SIGV4, request_.signing.c_str());
      Set(CURLOPT_USERNAME, request_.access_key.c_str());
      Set(CURLOPT_PASSWORD, request_.secret_key.c_str());
    }
  }

  void SetCallbacks() {
    Set(CURLOPT_ERRORBUFFER, reason_.data());
    Set(CURLOPT_PREREQFUNCTION, &OnSend);
    Set(CURLOPT_HEADERFUNCTION, &OnHeader);
    Set(CURLOPT_WRITEFUNCTION, &OnBody);
    Set(CURLOPT_XFERINFOFUNCTION, &OnProgress);
    Set(CURLOPT_NOPROGRESS, 0L);
    for (const CURLoption option :
         {CURLOPT_PREREQDATA, CURLOPT_HEADERDATA, CURLOPT_WRITEDATA, CURLOPT_XFERINFODATA}) {
      Set(option, this);
    }
  }

  static int OnSend(void* self, char* /*to*/, char* /*from*/, int /*to_port*/, int /*from_port*/) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    const bool again = std::exchange(transfer.sent_, true);
    if (!again || !transfer.request_.at_most_once) return CURL_PREREQFUNC_OK;
    transfer.stopped_ = Unavailable("the connection closed before the answer");
    return CURL_PREREQFUNC_ABORT;
  }

  static size_t OnHeader(char* data, size_t /*one*/, size_t size, void* self) {
    auto& headers = static_cast<Transfer*>(self)->response_.headers;
    const absl::string_view line(data, size);
    if (absl::StartsWith(line, "HTTP/")) {
      headers.clear();  // Any so far came with a "100 Continue", or from a proxy.
    } else if (const size_t colon = line.find(':'); colon != absl::string_view::npos) {
      headers[absl::AsciiStrToLower(line.substr(0, colon))] =
          std::string(absl::StripAsciiWhitespace(line.substr(colon + 1)));
    }
    return size;
  }

  static size_t OnBody(char* data, size_t /*one*/, size_t size, void* self) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    const size_t most = transfer.request_.most_response_bytes;
    if (size > most - transfer.response_.body.size()) {
      transfer.stopped_ = Unavailable("the answer is over ", FormatBytes(most));
      return 0;
    }
    transfer.response_.body.append(data, size);
    return size;
  }

  static int OnProgress(void* self, curl_off_t /*to_get*/, curl_off_t /*got*/,
                        curl_off_t /*to_send*/, curl_off_t /*sent*/) {
    Transfer& transfer = *static_cast<Transfer*>(self);
    if (!transfer.request_.cancelled || !transfer.request_.cancelled()) return 0;
    transfer.stopped_ = absl::CancelledError("the request was cancelled");
    return 1;
  }

  absl::Status Failure() const {
    const char* reason = reason_[0] != '\0' ? reason_.data() : curl_easy_strerror(result_);
    switch (result_) {
      case CURLE_URL_MALFORMAT:
      case CURLE_UNSUPPORTED_PROTOCOL:
      case CURLE_SSL_CERTPROBLEM:
      case CURLE_SSL_CACERT_BADFILE:
        // libcurl also calls it an unsupported protocol when an answer is not HTTP.
        return sent_ ? Unavailable(reason) : InvalidArgument(reason);
      case CURLE_PEER_FAILED_VERIFICATION:
        // If this was libcurl's retry on a new connection, the first try may have been carried out.
        return sent_ ? Unavailable(reason) : absl::PermissionDeniedError(reason);
      default:
        return Unavailable(reason);
    }
  }

  CURL* const handle_;
  const HttpClient::Request& request_;
  HeaderList headers_{nullptr, curl_slist_free_all};
  std::array<char, CURL_ERROR_SIZE> reason_{};
  CURLcode result_ = CURLE_OK;
  bool sent_ = false;
  absl::Status stopped_;  // Why a callback ended the transfer.
  HttpClient::Response response_;
};

}  // namespace

// The handles that no request is using.
class HttpClient::Pool {
 public:
  // Null if libcurl cannot start.
  Handle Take() {
    static const CURLcode started = StartCurl();
    const absl::MutexLock lock(&mu_);
    if (idle_.empty()) return {started == CURLE_OK ? curl_easy_init() : nullptr, curl_easy_cleanup};
    Handle handle = std::move(idle_.back());
    idle_.pop_back();
    return handle;
  }

  void GiveBack(Handle handle) {
    const absl::MutexLock lock(&mu_);
    idle_.push_back(std::move(handle));
  }

 private:
  absl::Mutex mu_;
  std::vector<Handle> idle_ ABSL_GUARDED_BY(mu_);
};

HttpClient::HttpClient() : pool_(std::make_unique<Pool>()) {}
HttpClient::~HttpClient() = default;

absl::StatusOr<HttpClient::Response> HttpClient::Send(const Request& request) {
  Handle handle = pool_->Take();
  if (!handle) return Unavailable("libcurl cannot start");
  absl::StatusOr<Response> response = Transfer(handle.get(), request).Run();
  pool_->GiveBack(std::move(handle));
  return response;
}

}  // namespace stepwell::server
