#include "server/app/settings.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <csignal>
#include <functional>
#include <initializer_list>
#include <limits>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/machine_limits.h"
#include "server/app/quantities.h"
#include "server/memlog/log_file.h"
#include "server/partition/limits.h"
#include "server/replica/point.h"

namespace stepwell::server {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostCopies = 5;
constexpr int kMostCheckpoints = 1'000'000;

template <int kLowest, int kHighest>
absl::StatusOr<int> ParseCount(const std::string& text) {
  int count = 0;
  if (absl::SimpleAtoi(text, &count) && count >= kLowest && count <= kHighest) return count;
  return InvalidArgument("expected a whole number from ", kLowest, " to ", kHighest);
}

template <typename Value>
absl::StatusOr<Value> ParseChoice(const std::string& text,
                                  std::initializer_list<std::pair<const char*, Value>> choices) {
  for (const auto& [name, value] : choices) {
    if (absl::EqualsIgnoreCase(text, name)) return value;
  }
  const auto append_name = [](std::string* out, const auto& choice) { *out += choice.first; };
  return InvalidArgument("expected ", absl::StrJoin(choices, " or ", append_name));
}

absl::StatusOr<Durability> ParseDurability(const std::string& text) {
  return ParseChoice<Durability>(
      text, {{"journal", Durability::kJournal}, {"snapshot", Durability::kSnapshot}});
}

absl::StatusOr<LogFormat> ParseLogFormat(const std::string& text) {
  return ParseChoice<LogFormat>(text, {{"text", LogFormat::kText}, {"json", LogFormat::kJson}});
}

absl::StatusOr<bool> ParseTruth(const std::string& text) {
  if (bool truth = false; absl::SimpleAtob(text, &truth)) return truth;
  return InvalidArgument("expected true or false");
}

absl::StatusOr<std::string> ParseSimd(const std::string& text) {
  return absl::AsciiStrToLower(text);  // SelectSimdTarget judges it.
}

absl::StatusOr<std::filesystem::path> ParsePath(const std::string& text) {
  if (text.empty() || absl::StrContains(text, '\0')) return InvalidArgument("expected a path");
  // Taken as it stands, it would put the data in a directory named "~".
  if (text.front() == '~') return InvalidArgument("only a shell expands ~; write the path in full");
  return text;
}

absl::StatusOr<absl::Duration> ParseSnapshotInterval(const std::string& text) {
  ASSIGN_OR_RETURN(const absl::Duration interval, ParseInterval(text));
  if (interval == absl::ZeroDuration()) {
    return InvalidArgument("expected a duration above zero, as snapshots cannot be turned off");
  }
  return interval;
}

absl::StatusOr<uint64_t> ParseMemoryLimit(const std::string& text) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ParseByteSize(text));
  RETURN_IF_ERROR(PlanMemory(bytes).status());
  return bytes;
}

absl::StatusOr<uint64_t> ParseMemoryLogLimit(const std::string& text) {
  ASSIGN_OR_RETURN(const uint64_t bytes, ParseByteSize(text));
  if (bytes < MemoryLogFile::kSmallestLimit) return InvalidArgument("expected at least 4KiB");
  return bytes;
}

absl::StatusOr<std::string> ParseText(const std::string& text) {
  if (text.empty() || absl::StrContains(text, '\0')) return InvalidArgument("expected a value");
  return text;  // Whoever uses it judges it.
}

// An s3:// address, or a directory.
absl::StatusOr<std::string> ParseBackupPlace(const std::string& text) {
  RETURN_IF_ERROR(ParsePath(text).status());
  return text;
}

absl::StatusOr<absl::Duration> ParseLease(const std::string& text) {
  ASSIGN_OR_RETURN(const absl::Duration lease, ParseInterval(text));
  if (lease < absl::Milliseconds(200)) return InvalidArgument("expected at least 200ms");
  return lease;
}

absl::StatusOr<uint64_t> ParseTerm(const std::string& text) {
  if (uint64_t term = 0; absl::SimpleAtoi(text, &term) && term > 0) return term;
  return InvalidArgument("expected the term that the server's log names");
}

absl::StatusOr<HostPort> ParseReachable(const std::string& text) {
  absl::StatusOr<HostPort> parsed = HostPort::Parse(text);
  RETURN_IF_ERROR(Annotate(parsed.status(), Quoted(text)));
  if (parsed->port != 0 && !parsed->IsWildcard()) return parsed;
  return InvalidArgument("workers and other servers cannot connect to ", Quoted(text));
}

// Reads "a:7450, b:7450".
absl::StatusOr<std::vector<std::string>> ParseCluster(const std::string& text) {
  std::vector<std::string> addresses;
  for (const auto piece : absl::StrSplit(text, absl::ByAnyChar(",\n"), absl::SkipWhitespace())) {
    const std::string given(absl::StripAsciiWhitespace(piece));
    ASSIGN_OR_RETURN(const HostPort parsed, ParseReachable(given));
    const std::string address = absl::AsciiStrToLower(parsed.ToString());
    if (std::ranges::count(addresses, address) > 0) {
      return InvalidArgument(Quoted(given), " is listed twice");
    }
    addresses.push_back(address);
    if (addresses.size() > kMaxShards)
      return InvalidArgument("the limit is ", kMaxShards, " shards");
  }
  if (addresses.empty()) return InvalidArgument("expected HOST:PORT of each shard, with commas");
  return addresses;
}

// Reads "prepared:3". The function kills this process the third time that it is given that point.
absl::StatusOr<std::function<void(Point)>> ParseFailPoint(const std::string& text) {
  const std::pair<std::string, std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
  const auto* const name = std::ranges::find(kPointNames, parts.first);
  const absl::StatusOr<int> count = ParseCount<1, std::numeric_limits<int>::max()>(parts.second);
  if (name == kPointNames.end() || !count.ok()) {
    const auto append = [](std::string* out, std::string_view each) { *out += each; };
    return InvalidArgument("expected POINT:N, with one of ",
                           absl::StrJoin(kPointNames, ", ", append));
  }
  return [fatal = static_cast<Point>(name - kPointNames.begin()),
          left = std::make_shared<std::atomic<int>>(*count)](Point point) {
    if (point == fatal && --*left == 0) static_cast<void>(std::raise(SIGKILL));
  };
}

// Puts what `kParse` makes of `text` in the field that the members of `kPath` lead to.
template <auto kParse, auto... kPath>
absl::Status Store(const std::string& text, ServerConfig& config) {
  auto& field = (config.*....*kPath);  // As in config.*first.*second.
  ASSIGN_OR_RETURN(field, kParse(text));
  return absl::OkStatus();
}

constexpr auto kModels = &ServerConfig::models;
constexpr auto kArbiter = &ServerConfig::arbiter;
constexpr auto kCopy = &ServerConfig::copy;
constexpr auto kBackup = &ServerConfig::backup;
constexpr auto kRestore = &ServerConfig::restore;
constexpr auto kSecurity = &ServerConfig::security;

constexpr std::array kSettings = {
    Setting{"listen", "HOST:PORT", "Where to serve gRPC; port 0 picks one (127.0.0.1:7450)",
            Store<HostPort::Parse, &ServerConfig::listen>},
    Setting{"admin", "HOST:PORT", "Where to serve /metrics, /healthz and /readyz (127.0.0.1:7451)",
            Store<HostPort::Parse, &ServerConfig::admin>},
    Setting{"data-dir", "DIR", "Where models are stored; created if missing (stepwell-data)",
            Store<ParsePath, &ServerConfig::data_dir>},
    Setting{"durability", "journal|snapshot",
            "Whether a crash keeps every step, or only the last snapshot (journal)",
            Store<ParseDurability, kModels, &ModelOptions::durability>},
    Setting{"snapshot-every", "DURATION", "The time between a model's snapshots (60s)",
            Store<ParseSnapshotInterval, kModels, &ModelOptions::snapshot_every>},
    Setting{"checkpoint-every", "DURATION",
            "The time between automatic checkpoints; 0 for never (30m)",
            Store<ParseInterval, kModels, &ModelOptions::checkpoint_every>},
    Setting{"keep-checkpoints", "N",
            "Keep only the newest N automatic checkpoints (they thin out over a day)",
            Store<ParseCount<1, kMostCheckpoints>, kModels, &ModelOptions::keep_checkpoints>},
    Setting{"memory-limit", "SIZE",
            "The most memory for the whole process (what the cgroup or machine allows)",
            Store<ParseMemoryLimit, &ServerConfig::memory_limit>},
    Setting{"idle-after", "DURATION",
            "How long a model is unused before another may take its memory (30s)",
            Store<ParseInterval, kModels, &ModelOptions::idle_after>},
    Setting{"threads", "N", "Threads that work on a step (what the cgroup or machine allows)",
            Store<ParseCount<1, kMostThreads>, &ServerConfig::threads>},
    Setting{"simd", "auto|avx512|avx2|neon|scalar", "The kernels' instruction set (auto)",
            Store<ParseSimd, &ServerConfig::simd>},
    Setting{"cluster", "HOST:PORT,...", "Every shard, in order, as workers and servers reach it",
            Store<ParseCluster, kModels, &ModelOptions::cluster>},
    Setting{"shard", "INDEX", "This server's place in --cluster, from 0",
            Store<ParseCount<0, kMaxShards - 1>, kModels, &ModelOptions::shard>},
    Setting{"arbiter", "URL",
            "For standbys: etcd://HOST:PORT[,HOST:PORT]/KEY or k8s://NAMESPACE/NAME",
            Store<ParseText, kArbiter, &ArbiterOptions::url>},
    Setting{"advertise", "HOST:PORT", "Where workers and servers reach this copy (as --listen)",
            Store<ParseReachable, &ServerConfig::advertise>},
    Setting{"lease", "DURATION", "How long a standby waits for a silent primary (5s)",
            Store<ParseLease, kCopy, &CopyOptions::lease>},
    Setting{"min-copies", "N", "Serve only while this many copies are in sync (1)",
            Store<ParseCount<1, kMostCopies>, kCopy, &CopyOptions::min_copies>},
    Setting{"force-primary", "TERM", "Replace the lost primary of that term, even if not in sync",
            Store<ParseTerm, kCopy, &CopyOptions::force_primary>},
    Setting{"arbiter-ca", "FILE", "Reach the arbiter with TLS, and trust this CA",
            Store<ParsePath, kArbiter, &ArbiterOptions::ca>},
    Setting{"arbiter-cert", "FILE", "A certificate to show the arbiter",
            Store<ParsePath, kArbiter, &ArbiterOptions::cert>},
    Setting{"arbiter-key", "FILE", "Its private key",
            Store<ParsePath, kArbiter, &ArbiterOptions::key>},
    Setting{"arbiter-credentials", "FILE", "Has USER:PASSWORD for etcd, or a token for Kubernetes",
            Store<ParsePath, kArbiter, &ArbiterOptions::credentials>},
    Setting{"backup-to", "s3://BUCKET/PREFIX|DIR", "Back up every model to this place",
            Store<ParseBackupPlace, kBackup, &BackupOptions::destination>},
    Setting{"backup-every", "DURATION", "The time between backups; 0 for only when asked (5m)",
            Store<ParseInterval, kBackup, &BackupOptions::every>},
    Setting{"keep-backups", "N", "How many of this server's backups stay (12)",
            Store<ParseCount<1, kMostCheckpoints>, kBackup, &BackupOptions::keep>},
    Setting{"restore-from", "s3://BUCKET/PREFIX|DIR", "Fill an empty data directory from a backup",
            Store<ParseBackupPlace, kRestore, &RestoreOptions::source>},
    Setting{"restore-backup", "NAME", "The backup or series to restore (the newest)",
            Store<ParseText, kRestore, &RestoreOptions::backup>},
    Setting{"tls-cert", "FILE",
            "Serve TLS with this PEM certificate chain; reloaded when it changes",
            Store<ParsePath, kSecurity, &SecurityOptions::cert>},
    Setting{"tls-key", "FILE", "Its private key",
            Store<ParsePath, kSecurity, &SecurityOptions::key>},
    Setting{"tls-client-ca", "FILE", "Require clients to have a certificate from this CA",
            Store<ParsePath, kSecurity, &SecurityOptions::client_ca>},
    Setting{"tls-peer-ca", "FILE", "The CA of the other shards (the client CA, or else --tls-cert)",
            Store<ParsePath, kSecurity, &SecurityOptions::peer_ca>},
    Setting{"tokens", "FILE", "Require a token from this file, of lines TOKEN ROLE [MODEL-PREFIX]",
            Store<ParsePath, kSecurity, &SecurityOptions::tokens>},
    Setting{"insecure", nullptr, "Allow addresses off loopback without TLS and authentication",
            Store<ParseTruth, &ServerConfig::insecure>},
    Setting{"memory-log", "FILE",
            "Write memory events here: TFRecords, or lines if it ends in .log",
            Store<ParsePath, &ServerConfig::memory_log>},
    Setting{"memory-log-limit", "SIZE", "Past this size, that file only counts events (256MiB)",
            Store<ParseMemoryLogLimit, &ServerConfig::memory_log_limit>},
    Setting{"log-format", "text|json", "The form of the log, on standard error (text)",
            Store<ParseLogFormat, &ServerConfig::log_format>},
    Setting{"port-file", "FILE", "Once ready, write the gRPC and admin addresses to this file",
            Store<ParsePath, &ServerConfig::port_file>},
    Setting{"fail-at", "POINT:N", "To test recovery: die on passing a point for the Nth time",
            Store<ParseFailPoint, kModels, &ModelOptions::at_point>},
};

}  // namespace

std::span<const Setting> AllSettings() { return kSettings; }

}  // namespace stepwell::server
