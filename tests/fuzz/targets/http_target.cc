// Sends any bytes to the admin port of a server whose models have any names. Besides not crashing,
// the server must keep to these:
//   - It gives one well-formed HTTP reply, unless a TLS handshake fails, and then lets the
//     connection go.
//   - Without the token or certificate that it asks for, it serves only the probes and the metrics
//     that name no model. With one, it shows exactly the models that the caller may see.
//   - Users' text stays text: it is only ever in JSON strings and in the labels of metrics, where
//     the models' names read back as they were given.

#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <span>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/check.h"
#include "base/errors.h"
#include "base/text.h"
#include "server/telemetry/page_files.h"
#include "tests/fuzz/targets/admin_port.h"
#include "tests/fuzz/targets/target.h"

namespace stepwell::fuzz {
namespace {

enum HttpKind : uint8_t {
  // Each of these two starts a connection. They differ only in whether a seed must get a 200.
  kGoodRequest,
  kBadRequest,
  kRestOfRequest,  // Goes on with the request before it. It may be kStretched.
  kSetGuard,       // Its flags are a Guard.
  kSetCondition,   // Its flags are a ServerCondition.
  kSetServerStatus,
  // Each of these has a ModelStatus.
  kAddModel,
  kAddFormingModel,
  kAddPartOfModel,
};

// The flags of a request.
constexpr uint8_t kOverTls = 1;
constexpr uint8_t kWithCertificate = 2;
constexpr uint8_t kFromAfar = 4;

enum ServerCondition : uint8_t { kServing, kStarting, kDiskFailed, kOutOfDescriptors, kCatchingUp };

// These keep an input quick. There are more models than the page shows in full, and fewer than a
// scrape leaves out, and a request may be twice as long as the server allows.
constexpr size_t kMostVisits = 16;
constexpr size_t kMostModels = 32;
constexpr size_t kMostRequestBytes = 32 << 10;

using Names = std::set<std::string>;

const google::protobuf::Message* HttpMessageOf(uint8_t kind) {
  if (kind == kSetServerStatus) return &v1::GetStatusResponse::default_instance();
  const bool model = kind >= kAddModel && kind <= kAddPartOfModel;
  return model ? &v1::ModelStatus::default_instance() : nullptr;
}

struct HttpReply {
  int code = 0;
  std::map<std::string, std::string> headers;
  std::string body;
};

// Aborts unless `bytes` are one whole response. That to a HEAD may lack its body.
HttpReply ParseReply(const std::string& bytes, bool to_head) {
  const size_t end = bytes.find("\r\n\r\n");
  STEPWELL_CHECK(end != std::string::npos);
  HttpReply reply{.body = bytes.substr(end + 4)};
  const std::vector<std::string> lines = absl::StrSplit(bytes.substr(0, end), "\r\n");
  STEPWELL_CHECK(std::ranges::all_of(lines, IsPrintable));
  const std::vector<std::string> words = absl::StrSplit(lines[0], absl::MaxSplits(' ', 2));
  STEPWELL_CHECK(words.size() == 3 && words[0] == "HTTP/1.1");
  STEPWELL_CHECK(absl::SimpleAtoi(words[1], &reply.code));
  for (const std::string& line : std::span(lines).subspan(1)) {
    const size_t colon = line.find(": ");
    STEPWELL_CHECK(colon != std::string::npos);
    STEPWELL_CHECK(reply.headers.emplace(line.substr(0, colon), line.substr(colon + 2)).second);
  }
  STEPWELL_CHECK(reply.headers["Connection"] == "close");
  STEPWELL_CHECK(reply.headers["Content-Length"] == std::to_string(reply.body.size()) ||
                 (to_head && reply.body.empty()));
  return reply;
}

// Consumes the name of a metric or a label.
absl::string_view TakeIdentifier(absl::string_view& text) {
  const absl::string_view name =
      text.substr(0, text.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_"));
  STEPWELL_CHECK(!name.empty());
  text.remove_prefix(name.size());
  return name;
}

// Consumes a label's value and its closing quote, and returns it without its escapes.
std::string TakeLabelValue(absl::string_view& text) {
  std::string value;
  while (!absl::ConsumePrefix(&text, "\"")) {
    if (absl::ConsumePrefix(&text, "\\n")) {
      value += '\n';
      continue;
    }
    const bool escaped = absl::ConsumePrefix(&text, "\\");
    STEPWELL_CHECK(!text.empty() && (!escaped || text[0] == '\\' || text[0] == '"'));
    value += text[0];
    text.remove_prefix(1);
  }
  return value;
}

// Aborts unless `scrape` is in Prometheus's text format.
Names ModelsInScrape(const std::string& scrape) {
  Names models;
  for (absl::string_view line : absl::StrSplit(scrape, '\n', absl::SkipEmpty())) {
    if (absl::StartsWith(line, "# HELP stepwell_") || absl::StartsWith(line, "# TYPE stepwell_")) {
      continue;
    }
    STEPWELL_CHECK(absl::StartsWith(TakeIdentifier(line), "stepwell_"));
    if (absl::ConsumePrefix(&line, "{")) {
      do {
        const absl::string_view label = TakeIdentifier(line);
        STEPWELL_CHECK(absl::ConsumePrefix(&line, "=\""));
        const std::string value = TakeLabelValue(line);
        if (label == "model") models.insert(value);
      } while (absl::ConsumePrefix(&line, ","));
      STEPWELL_CHECK(absl::ConsumePrefix(&line, "}"));
    }
    double number = 0;
    STEPWELL_CHECK(absl::ConsumePrefix(&line, " ") && absl::SimpleAtod(line, &number));
  }
  return models;
}

// Throws unless `text` is the status page's JSON.
Names ModelsInPageData(const std::string& text) {
  const nlohmann::json data = nlohmann::json::parse(text);
  Names models;
  for (const auto& model : data.at("models")) models.insert(model.at("name").get<std::string>());
  for (const auto& part : data.at("parts")) models.insert(part.at("model").get<std::string>());
  return models;
}

bool ShowsToken(const std::string& authorization, const char* token) {
  const std::pair<std::string, std::string> words =
      absl::StrSplit(authorization, absl::MaxSplits(absl::ByAnyChar(" \t"), 1));
  const absl::string_view credentials = absl::StripAsciiWhitespace(words.second);
  if (absl::EqualsIgnoreCase(words.first, "Bearer")) return credentials == token;
  std::string login;
  return absl::EqualsIgnoreCase(words.first, "Basic") &&
         absl::Base64Unescape(credentials, &login) && absl::EndsWith(login, token);
}

// What the names start with of the models that the visitor may see. Unset if it may see none.
std::optional<std::string> VisiblePrefix(const Visit& visit, const std::string& authorization) {
  if (visit.guard == Guard::kNone) return "";
  if (visit.guard == Guard::kClientCertificates) {
    if (visit.tls && visit.shows_certificate) return "";
    return std::nullopt;
  }
  if (visit.guard == Guard::kTokensAndTls && visit.remote && !visit.tls) return std::nullopt;
  if (ShowsToken(authorization, kTokenForAll)) return "";
  if (ShowsToken(authorization, kTokenForTeam)) return kTeamPrefix;
  return std::nullopt;
}

class AdminUnderTest {
 public:
  AdminUnderTest() { SetCondition(kServing); }

  // Whether each request got a 200 or did not, as its kind says.
  bool Play(const Input& script) {
    bool accepted = true;
    size_t visits = 0;
    for (auto piece = script.begin(); piece != script.end(); ++piece) {
      if (piece->kind > kBadRequest) {
        accepted &= Arrange(*piece);
      } else if (++visits <= kMostVisits) {
        accepted &= IsServed(VisitOf({piece, script.end()})) == (piece->kind == kGoodRequest);
      }
    }
    return accepted;
  }

 private:
  bool Arrange(const Piece& piece) {
    if (piece.kind == kSetGuard) guard_ = static_cast<Guard>(piece.flags % 4);
    if (piece.kind == kSetCondition) SetCondition(piece.flags);
    if (HttpMessageOf(piece.kind) == nullptr) return true;
    if (piece.kind == kSetServerStatus) {
      v1::GetStatusResponse status;
      if (!status.ParseFromString(piece.bytes)) return false;
      overview_.server = status;
      return true;
    }
    v1::ModelStatus model;
    if (!model.ParseFromString(piece.bytes) || names_.size() == kMostModels) return false;
    if (names_.insert(model.name()).second) AddModel(piece.kind, model);
    return true;
  }

  void SetCondition(uint8_t condition) {
    ready_ = condition != kStarting;
    if (!ready_) return pages_.SetNotReady();
    const auto health = [condition]() -> absl::Status {
      return condition == kDiskFailed ? Unavailable("the disk has failed") : absl::OkStatus();
    };
    pages_.SetReady({.overview = [this] { return overview_; },
                     .health = health,
                     .has_room = [condition] { return condition != kOutOfDescriptors; },
                     .in_service = [condition] { return condition != kCatchingUp; }});
  }

  void AddModel(uint8_t kind, const v1::ModelStatus& model) {
    if (kind == kAddPartOfModel) return overview_.parts.push_back({.model = model.name()});
    v1::Checkpoint checkpoint;
    checkpoint.set_name(model.run_id());
    overview_.models.push_back({.status = model,
                                .forming = kind == kAddFormingModel,
                                .checkpoints = {.count = 1, .latest = {checkpoint}}});
    if (model.workers().empty()) return;
    metrics_.OnStep(model.name(), {.wait = absl::Seconds(1),
                                   .last_worker = model.workers(0).name(),
                                   .last_worker_delay = absl::Seconds(1),
                                   .outcome = &model.last_outcome()});
  }

  // `pieces` starts with a request.
  Visit VisitOf(std::span<const Piece> pieces) const {
    const uint8_t flags = pieces.front().flags;
    Visit visit{.guard = guard_,
                .tls = (flags & kOverTls) != 0,
                .shows_certificate = (flags & kWithCertificate) != 0,
                .remote = (flags & kFromAfar) != 0};
    size_t room = kMostRequestBytes;
    for (size_t i = 0; i < pieces.size() && room > 0; ++i) {
      if (i > 0 && pieces[i].kind != kRestOfRequest) break;
      const std::string part =
          (i == 0 ? pieces[i].bytes : Concatenate({pieces[i]})).substr(0, room);
      room -= part.size();
      if (!part.empty()) visit.parts.push_back(part);
    }
    return visit;
  }

  // Makes the visit, checks the reply, and returns whether it was a 200.
  bool IsServed(const Visit& visit) const {
    if (visit.parts.empty()) return false;
    const Exchange exchange = MakeVisit(visit, pages_);
    const std::string sent = absl::StrJoin(visit.parts, "");
    const bool has_tls = guard_ == Guard::kTokensAndTls || guard_ == Guard::kClientCertificates;
    if (visit.tls ? !has_tls : sent.starts_with('\x16')) {  // A handshake that cannot succeed.
      STEPWELL_CHECK(!exchange.request);
      return false;
    }

    const bool head = sent.starts_with("HEAD ");
    HttpReply reply = ParseReply(exchange.reply, head);
    if (exchange.request) {
      STEPWELL_CHECK(head ? reply.body.empty() : sent.starts_with("GET "));
      CheckAnswer(visit, *exchange.request, reply, head);
    } else {
      STEPWELL_CHECK(reply.code == 400 || reply.code == 405 || reply.code == 413 ||
                     reply.code == 431);
    }
    if (reply.code == 200) return true;
    STEPWELL_CHECK(reply.headers["Content-Type"].starts_with("text/plain;"));
    STEPWELL_CHECK(!absl::StrContains(reply.body, kTeamPrefix));
    return false;
  }

  void CheckAnswer(const Visit& visit, const server::HttpRequest& request, HttpReply& reply,
                   bool head) const {
    const std::string& path = request.path;
    if (path == "/healthz" || path == "/readyz") {
      return STEPWELL_CHECK(reply.code == 503 ||
                            (reply.code == 200 && (head || reply.body == "ok\n")));
    }
    const std::optional<std::string> prefix = VisiblePrefix(visit, request.authorization);
    if (reply.code != 200) {
      // A caller who may not come in does not even learn which pages exist.
      const bool kept_out = reply.code == 401 || reply.code == 403;
      return STEPWELL_CHECK(kept_out || (prefix && (reply.code == 404 || reply.code == 503)));
    }
    if (path == "/metrics") {
      return STEPWELL_CHECK(head || ModelsInScrape(reply.body) == ModelsUnder(prefix));
    }

    STEPWELL_CHECK(prefix.has_value());
    STEPWELL_CHECK(reply.headers["X-Content-Type-Options"] == "nosniff");
    STEPWELL_CHECK(reply.headers["Content-Security-Policy"].starts_with("default-src 'none';"));
    if (head) return;
    if (reply.headers["Content-Type"] == "application/json") {
      STEPWELL_CHECK(ModelsInPageData(reply.body) == ModelsUnder(prefix));
    } else {
      STEPWELL_CHECK(server::PageFile(path == "/" ? "index.html" : path.substr(1)) == reply.body);
    }
  }

  Names ModelsUnder(const std::optional<std::string>& prefix) const {
    Names models = names_;
    std::erase_if(models, [&](const std::string& name) {
      return !ready_ || !prefix || !name.starts_with(*prefix);
    });
    return models;
  }

  Guard guard_ = Guard::kNone;
  bool ready_ = true;
  Names names_;  // Of the models and parts in `overview_`.
  server::Overview overview_;
  server::Metrics metrics_;
  server::AdminPages pages_{metrics_};
};

Piece Get(HttpKind kind, const std::string& path, const std::string& authorization = "",
          uint8_t flags = 0) {
  const std::string header =
      authorization.empty() ? "" : "Authorization: " + authorization + "\r\n";
  return {kind, flags, "GET " + path + " HTTP/1.1\r\nHost: localhost\r\n" + header + "\r\n"};
}

std::string Bearer(const char* token) { return absl::StrCat("Bearer ", token); }

// Sets the guard, and adds models in and out of the team, with text that would be markup.
Input WithModels(Guard guard, const Input& requests) {
  const std::string details = R"( run_id: '<c>' step: 3 optimizer: 'adam' waiting_for: '<w>'
      mode { sync { workers: 3 } } workers { name: '"} 1\n<w>' }
      workers { name: 'late' pushed: true turned_away: 100 }
      last_outcome { step: 3 contributors: 'late' grad_norm: inf
                     scalars { key: 'loss' value: nan } scalars { key: '\\"' value: 1 } }
      tables { name: '</script>' rows: 1 max_rows: 2 cache_hits: 1 lookups: [1, 2] })";
  Input script = {
      {kSetGuard, static_cast<uint8_t>(guard)},
      PieceOf(HttpMessageOf, kAddModel, 0, R"(name: 'team/<b>"\\n')" + details),
      PieceOf(HttpMessageOf, kAddModel, 0, "name: 'other' problem: '<p>' unloaded: true"),
      PieceOf(HttpMessageOf, kAddFormingModel, 0, "name: 'team/new' workers { name: '0' }"),
      PieceOf(HttpMessageOf, kAddPartOfModel, 0, "name: 'part'")};
  script.insert(script.end(), requests.begin(), requests.end());
  return script;
}

Input EveryRoute() {
  Input requests = {{kGoodRequest, 0, "HEAD /metrics HTTP/1.0\r\n\r\n"},
                    Get(kBadRequest, "/status.json/6"),
                    Get(kBadRequest, "/../<b>")};
  for (const char* path : {"/", "/status.js", "/status.css", "/icon.svg", "/status.json?at=1",
                           "/status.json/6f74686572", "/metrics", "/healthz", "/readyz"}) {
    requests.push_back(Get(kGoodRequest, path));
  }
  return WithModels(Guard::kNone, requests);
}

Input EveryCondition() {
  return {{kSetCondition, kStarting},         Get(kBadRequest, "/readyz"),
          Get(kBadRequest, "/status.json"),   Get(kGoodRequest, "/metrics"),
          {kSetCondition, kDiskFailed},       Get(kBadRequest, "/healthz"),
          {kSetCondition, kOutOfDescriptors}, Get(kBadRequest, "/readyz"),
          {kSetCondition, kCatchingUp},       Get(kBadRequest, "/readyz")};
}

Input InCluster(const std::string& role) {
  const std::string status = R"(version: '1' storage_error: '<e>'
      shards { address: 'a:1' problem: '<p>' }
      backup { destination: 's3://b' problem: '<p>' last { name: 'n' } }
      replication { term: 2 copies { address: 'a:1' role: )" +
                             role + " } copies { address: 'b:1' role: ROLE_CATCHING_UP } }";
  return {PieceOf(HttpMessageOf, kSetServerStatus, 0, status), Get(kGoodRequest, "/metrics"),
          Get(kGoodRequest, "/status.json")};
}

Input OddRequests() {
  return {{kGoodRequest, 0, "GET /hea"},
          {kRestOfRequest, 0, "lthz HTTP/1.1\r\nA: b\r\n c\r\n\r"},
          {kRestOfRequest, 0, "\nGET /readyz HTTP/1.1\r\n\r\n"},
          {kBadRequest, 0, "GET / HTTP/1.1\r\nHost"},
          {kBadRequest, 0, "PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"},
          {kBadRequest, 0, "POST / HTTP/1.1\r\nContent-Length: 1\r\n\r\na"},
          {kBadRequest, 0, "GET / HTTP/1.1\r\nContent-Length: 99999999\r\n\r\n"},
          {kBadRequest, 0, "GET / HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n"},
          {kBadRequest, 0, "GET /"},
          {kRestOfRequest, kStretched, "0123456789abcdef"},
          {kBadRequest, 0, "\x16\x03\x01"},
          {kSetGuard, static_cast<uint8_t>(Guard::kTokensAndTls)},
          {kBadRequest, 0, "\x16\x03\x01"}};
}

std::vector<Input> HttpSeeds() {
  const std::string all = Bearer(kTokenForAll);
  const std::string team = "Basic " + absl::Base64Escape(absl::StrCat("me:", kTokenForTeam));
  return {
      EveryRoute(),
      EveryCondition(),
      InCluster("ROLE_PRIMARY"),
      InCluster("ROLE_IN_SYNC"),
      OddRequests(),
      {Get(kGoodRequest, "/healthz")},
      WithModels(Guard::kTokens,
                 {Get(kGoodRequest, "/healthz"), Get(kGoodRequest, "/metrics"),
                  Get(kGoodRequest, "/metrics", team), Get(kGoodRequest, "/status.json", team),
                  Get(kGoodRequest, "/status.json", all), Get(kBadRequest, "/"),
                  Get(kBadRequest, "/metrics", Bearer(kTokenForPeers))}),
      WithModels(Guard::kTokensAndTls,
                 {Get(kGoodRequest, "/status.json", all, kFromAfar | kOverTls),
                  Get(kBadRequest, "/status.json", all, kFromAfar)}),
      WithModels(Guard::kClientCertificates,
                 {Get(kGoodRequest, "/status.json", "", kOverTls | kWithCertificate),
                  Get(kBadRequest, "/status.json", "", kOverTls), Get(kGoodRequest, "/metrics")})};
}

}  // namespace

Target HttpTarget() {
  return {"http", [](const Input& script) { return AdminUnderTest().Play(script); }, HttpSeeds,
          HttpMessageOf};
}

}  // namespace stepwell::fuzz
