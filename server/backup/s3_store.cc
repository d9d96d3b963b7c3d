#include "server/backup/s3_store.h"

#include <openssl/sha.h>

#include <algorithm>
#include <array>
#include <boost/property_tree/xml_parser.hpp>
#include <map>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/http/http_client.h"
#include "server/net/host_port.h"

namespace stepwell::server {
namespace {

using Xml = boost::property_tree::ptree;

constexpr int kTries = 7;
constexpr absl::Duration kFirstPause = absl::Milliseconds(100);  // It doubles with each try.
// The most that one request moves, unless an object would then have too many parts.
constexpr uint64_t kPartBytes = uint64_t{8} << 20;
constexpr uint64_t kMostParts = 10'000;  // S3's limit.
// S3 may take several minutes to join the parts, and sends only a space now and then meanwhile.
constexpr absl::Duration kLongestCompletion = absl::Minutes(10);

bool IsUnreserved(char c) { return absl::ascii_isalnum(c) || absl::StrContains("-._~", c); }

// Encodes as Signature Version 4 requires. libcurl 7.88 signs a URL exactly as it is given.
std::string PercentEncode(const std::string& text, bool keep_slashes) {
  std::string encoded;
  for (const char c : text) {
    if (IsUnreserved(c) || (c == '/' && keep_slashes)) {
      encoded += c;
    } else {
      absl::StrAppendFormat(&encoded, "%%%02X", static_cast<unsigned char>(c));
    }
  }
  return encoded;
}

std::string Sha256InHex(std::string_view bytes) {
  std::array<char, SHA256_DIGEST_LENGTH> digest{};
  SHA256(reinterpret_cast<const unsigned char*>(bytes.data()), bytes.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return absl::BytesToHexString({digest.data(), digest.size()});
}

// Empty if `text` is not XML.
Xml ParseXml(const std::string& text) {
  Xml xml;
  try {
    std::istringstream stream(text);
    boost::property_tree::read_xml(stream, xml);
  } catch (const boost::property_tree::xml_parser_error&) {
    xml.clear();
  }
  return xml;
}

// The error for a response that is not a success. Only Unavailable is worth a retry.
absl::Status RefusalIn(const HttpClient::Response& response) {
  const Xml xml = ParseXml(response.body);
  const std::string code = xml.get("Error.Code", "");
  std::string message = absl::StrCat("S3 answered ", response.code);
  if (!code.empty()) {
    absl::StrAppend(&message, " ", Quoted(code + ": " + xml.get("Error.Message", "")));
  } else if (response.code < 300) {
    message += ", but not with what was asked for";
  }
  if (code == "NoSuchKey" || code == "NoSuchUpload") return NotFound(message);
  if (response.code == 416) return StateLost("it ends early");
  if (response.code == 507) return ResourceExhausted(message);
  if (response.code < 300 || response.code >= 500 || response.code == 408 || response.code == 429 ||
      code == "RequestTimeout" || code == "OperationAborted") {
    return Unavailable(message);
  }
  const auto region = response.headers.find("x-amz-bucket-region");
  if (region != response.headers.end() && response.code <= 400) {
    absl::StrAppend(&message, "; the bucket's AWS_REGION is ", Quoted(region->second));
  }
  return InvalidArgument(message);
}

absl::Status CheckEndpoint(const std::string& endpoint, bool insecure) {
  absl::string_view rest = endpoint;
  const bool plain = absl::ConsumePrefix(&rest, "http://");
  // The endpoint is not quoted here, since it may have a password.
  if ((!plain && !absl::ConsumePrefix(&rest, "https://")) || rest.empty() || rest.front() == '/' ||
      !IsPrintable(endpoint) || rest.find_first_of("@?#\\ ") != absl::string_view::npos) {
    return InvalidArgument("the endpoint for S3 must be https://HOST[:PORT] or http://HOST[:PORT]");
  }
  const std::string authority(rest.substr(0, rest.find('/')));
  absl::StatusOr<HostPort> host = HostPort::Parse(authority);
  if (!host.ok()) host = HostPort::Parse(authority + ":80");
  if (!plain || insecure || (host.ok() && host->IsLoopback())) return absl::OkStatus();
  return InvalidArgument("the endpoint ", Quoted(endpoint),
                         " is on another machine and has no TLS; use https://, or pass --insecure");
}

class S3Store final : public ObjectStore {
 public:
  S3Store(S3Address address, Variables variables, const absl::Notification& cancelled)
      : address_(std::move(address)), variables_(std::move(variables)), cancelled_(cancelled) {}

  absl::Status Put(const std::string& key, uint64_t bytes, Source source) override {
    if (bytes > kPartBytes) return PutInParts(key, bytes, source);
    std::string body(bytes, '\0');
    RETURN_IF_ERROR(source(std::as_writable_bytes(std::span(body))));
    return Send({.method = "PUT", .key = key, .body = body}).status();
  }

  absl::Status Get(const std::string& key, uint64_t bytes, Sink sink) override {
    for (uint64_t offset = 0; offset < bytes; offset += kPartBytes) {
      const uint64_t size = std::min(kPartBytes, bytes - offset);
      const std::string range = absl::StrCat("Range: bytes=", offset, "-", offset + size - 1);
      ASSIGN_OR_RETURN(const Answer answer, Send({.key = key, .headers = {range}}));
      const std::string& body = answer.response.body;
      if (body.size() < size) return StateLost("it ends early");
      if (body.size() > size) return InvalidArgument("the endpoint does not serve ranges of bytes");
      RETURN_IF_ERROR(sink(std::as_bytes(std::span(body))));
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Listing> List(const std::string& folder, const std::string& prefix) override {
    const std::string above = absl::StrCat(address_.prefix, folder, "/");
    Call call{.query = {{"list-type", "2"}, {"prefix", above + prefix}},
              .result = "ListBucketResult"};
    Listing listing;
    while (true) {
      ASSIGN_OR_RETURN(const Answer page, Send(call));
      for (const auto& [tag, object] : page.result) {
        const std::string key = object.get("Key", "");
        if (tag != "Contents" || !key.starts_with(above)) continue;
        if (!absl::SimpleAtoi(object.get("Size", ""), &listing[key.substr(above.size())])) {
          return Unavailable("S3 listed an object without its size");
        }
      }
      if (page.result.get("IsTruncated", "") != "true") return listing;
      const std::string token = page.result.get("NextContinuationToken", "");
      if (token.empty() || std::exchange(call.query["continuation-token"], token) == token) {
        return Unavailable("S3 cut a listing short, and did not say where it goes on");
      }
    }
  }

  absl::Status Remove(const std::string& key) override {
    const absl::Status status = Send({.method = "DELETE", .key = key}).status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

 private:
  struct Call {
    std::string method = "GET";
    std::string key;                           // Empty for the bucket itself.
    std::map<std::string, std::string> query;  // A signature needs it sorted.
    std::vector<std::string> headers;
    std::string_view body;
    const char* result = nullptr;  // The root element that a good answer has, if it is XML.
    bool cleanup = false;  // It is sent even after a cancellation, so it gets a short timeout.
    bool slow = false;     // S3 may work on it for minutes.
  };

  struct Answer {
    HttpClient::Response response;
    Xml result;
  };

  absl::Status PutInParts(const std::string& key, uint64_t bytes, Source source) {
    ASSIGN_OR_RETURN(const Answer begun, Send({.method = "POST",
                                               .key = key,
                                               .query = {{"uploads", ""}},
                                               .result = "InitiateMultipartUploadResult"}));
    const std::string id = begun.result.get("UploadId", "");
    if (id.empty()) return Unavailable("S3 began an upload without an id");
    // The parts take up room in the bucket, unlisted, until the upload is completed or aborted.
    absl::Cleanup abort = [&] {
      SendOnce({.method = "DELETE", .key = key, .query = {{"uploadId", id}}, .cleanup = true})
          .IgnoreError();
    };

    const uint64_t part_bytes = std::max(kPartBytes, (bytes - 1) / kMostParts + 1);
    Xml parts;
    std::string body;
    for (uint64_t offset = 0; offset < bytes; offset += part_bytes) {
      body.resize(std::min(part_bytes, bytes - offset));
      RETURN_IF_ERROR(source(std::as_writable_bytes(std::span(body))));
      const std::string number = absl::StrCat(offset / part_bytes + 1);
      ASSIGN_OR_RETURN(Answer sent, Send({.method = "PUT",
                                          .key = key,
                                          .query = {{"partNumber", number}, {"uploadId", id}},
                                          .body = body}));
      Xml& part = parts.add("CompleteMultipartUpload.Part", "");
      part.put("PartNumber", number);
      part.put("ETag", sent.response.headers["etag"]);
    }
    std::ostringstream list;
    boost::property_tree::write_xml(list, parts);
    absl::Status status = Send({.method = "POST",
                                .key = key,
                                .query = {{"uploadId", id}},
                                .body = list.view(),
                                .result = "CompleteMultipartUploadResult",
                                .slow = true})
                              .status();
    // NoSuchUpload may mean that an earlier try completed the upload, and its response was lost.
    if (!status.ok() && !(absl::IsNotFound(status) && Has(key, bytes))) return status;
    std::move(abort).Cancel();
    return absl::OkStatus();
  }

  bool Has(const std::string& key, uint64_t bytes) {
    const std::pair<std::string, std::string> parts = absl::StrSplit(key, '/');
    return List(parts.first, parts.second).value_or(Listing())[parts.second] == bytes;
  }

  absl::StatusOr<Answer> Send(const Call& call) {
    absl::StatusOr<Answer> answer;
    absl::Duration pause;
    for (int tries = 0; tries < kTries; ++tries) {
      if (cancelled_.WaitForNotificationWithTimeout(pause)) {
        return absl::CancelledError("the transfer was cancelled");
      }
      answer = SendOnce(call);
      if (!absl::IsUnavailable(answer.status())) break;
      pause = std::max(kFirstPause, 2 * pause);
    }
    return answer;
  }

  absl::StatusOr<Answer> SendOnce(const Call& call) {
    ASSIGN_OR_RETURN(const HttpClient::Request request, Prepare(call));
    absl::StatusOr<HttpClient::Response> response = http_.Send(request);
    if (!response.ok()) {
      // Stepwell's clients would take PermissionDenied for a refusal of their own credentials.
      const absl::Status failure = Annotate(response.status(), address_.bucket_url);
      return absl::IsPermissionDenied(failure) ? InvalidArgument(failure.message()) : failure;
    }
    if (response->code < 200 || response->code >= 300) return RefusalIn(*response);
    if (call.result == nullptr) return Answer{*std::move(response)};
    // S3 sends 200 before it has completed an upload, so a later error is only in the body.
    Xml xml = ParseXml(response->body);
    const auto result = xml.find(call.result);
    if (result == xml.not_found()) return RefusalIn(*response);
    return Answer{*std::move(response), result->second};
  }

  absl::StatusOr<HttpClient::Request> Prepare(const Call& call) const {
    ASSIGN_OR_RETURN(const AwsSettings settings, AwsSettings::Load(variables_));
    HttpClient::Request request;
    request.method = call.method;
    request.url = address_.bucket_url + "/";
    if (!call.key.empty()) {
      request.url += PercentEncode(address_.prefix + call.key, /*keep_slashes=*/true);
    }
    const char* separator = "?";
    for (const auto& [name, value] : call.query) {
      absl::StrAppend(&request.url, std::exchange(separator, "&"), name, "=",
                      PercentEncode(value, /*keep_slashes=*/false));
    }
    request.headers = call.headers;
    // libcurl 7.88 does not add this. With it, S3 refuses a body that was damaged on its way.
    request.headers.push_back("x-amz-content-sha256: " + Sha256InHex(call.body));
    if (!settings.session_token.empty()) {
      request.headers.push_back("x-amz-security-token: " + settings.session_token);
    }
    request.body = call.body;
    request.ca = settings.ca_bundle;
    request.signing = absl::StrCat("aws:amz:", settings.region, ":s3");
    request.access_key = settings.access_key;
    request.secret_key = settings.secret_key;
    if (call.slow) request.stall = kLongestCompletion;
    if (call.cleanup) {
      request.timeout = absl::Seconds(cancelled_.HasBeenNotified() ? 1 : 10);
    } else {
      request.cancelled = [this] { return cancelled_.HasBeenNotified(); };
    }
    return request;
  }

  const S3Address address_;
  const Variables variables_;
  const absl::Notification& cancelled_;
  HttpClient http_;
};

}  // namespace

absl::StatusOr<S3Address> S3Address::Resolve(const std::string& location,
                                             const AwsSettings& settings, bool insecure) {
  const std::pair<std::string, std::string> parts =
      absl::StrSplit(absl::StripPrefix(location, kS3Scheme), absl::MaxSplits('/', 1));
  const std::string& bucket = parts.first;
  if (bucket.empty() || !absl::ascii_isalnum(bucket.front()) ||
      !std::ranges::all_of(bucket, IsUnreserved)) {
    return InvalidArgument("give s3://BUCKET/PREFIX, with letters, digits, dots and dashes in the ",
                           "bucket's name");
  }
  S3Address address;
  for (const absl::string_view segment : absl::StrSplit(parts.second, '/', absl::SkipEmpty())) {
    if (segment == "." || segment == "..") return InvalidArgument("a prefix cannot have . or ..");
    absl::StrAppend(&address.prefix, segment, "/");
  }
  if (!settings.endpoint.empty()) {
    RETURN_IF_ERROR(CheckEndpoint(settings.endpoint, insecure));
    address.bucket_url = absl::StrCat(absl::StripSuffix(settings.endpoint, "/"), "/", bucket);
    return address;
  }
  const std::string host = absl::StrCat("s3.", settings.region, ".amazonaws.com",
                                        settings.region.starts_with("cn-") ? ".cn" : "");
  // Amazon's wildcard certificate covers a bucket in the host name only if it is a single DNS
  // label.
  const auto fits = [](char c) {
    return absl::ascii_islower(c) || absl::ascii_isdigit(c) || c == '-';
  };
  address.bucket_url = std::ranges::all_of(bucket, fits)
                           ? absl::StrCat("https://", bucket, ".", host)
                           : absl::StrCat("https://", host, "/", bucket);
  return address;
}

absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3Store(const std::string& location, bool insecure,
                                                         Variables variables,
                                                         const absl::Notification& cancelled) {
  ASSIGN_OR_RETURN(const AwsSettings settings, AwsSettings::Load(variables));
  ASSIGN_OR_RETURN(S3Address address, S3Address::Resolve(location, settings, insecure));
  return std::make_unique<S3Store>(std::move(address), std::move(variables), cancelled);
}

}  // namespace stepwell::server
