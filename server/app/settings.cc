#include "server/app/settings.h"

#include <array>
#include <initializer_list>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "server/app/cluster_flags.h"
#include "server/app/memory_plan.h"
#include "server/app/quantities.h"
#include "server/memlog/log_file.h"
#include "server/partition/limits.h"

namespace stepwell::server {
namespace {

constexpr int kMostThreads = 1024;
constexpr int kMostCheckpoints = 1'000'000;

template <typename Field, typename Value>
absl::Status Store(Field& field, absl::StatusOr<Value> parsed) {
  ASSIGN_OR_RETURN(field, std::move(parsed));
  return absl::OkStatus();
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

constexpr std::array kSettings = {
    Setting{"listen", "HOST:PORT", "Where to serve gRPC; port 0 picks one (127.0.0.1:7450)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.listen, HostPort::Parse(text));
            }},
    Setting{"admin", "HOST:PORT", "Where to serve /metrics, /healthz and /readyz (127.0.0.1:7451)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.admin, HostPort::Parse(text));
            }},
    Setting{"data-dir", "DIR", "Where models are stored; created if missing (stepwell-data)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.data_dir, ParsePath(text));
            }},
    Setting{"durability", "journal|snapshot",
            "Whether a crash keeps every step, or only the last snapshot (journal)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.durability,
                           ParseChoice<Durability>(text, {{"journal", Durability::kJournal},
                                                          {"snapshot", Durability::kSnapshot}}));
            }},
    Setting{"snapshot-every", "DURATION", "The time between a model's snapshots (60s)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.snapshot_every, ParseSnapshotInterval(text));
            }},
    Setting{"checkpoint-every", "DURATION",
            "The time between automatic checkpoints; 0 for never (30m)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.checkpoint_every, ParseInterval(text));
            }},
    Setting{"keep-checkpoints", "N",
            "Keep only the newest N automatic checkpoints (they thin out over a day)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.keep_checkpoints, ParseCount(text, 1, kMostCheckpoints));
            }},
    Setting{"memory-limit", "SIZE", "For the whole process (what the cgroup or machine allows)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.memory_limit, ParseMemoryLimit(text));
            }},
    Setting{"idle-after", "DURATION", "Until an unused model may have to leave memory (30s)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.idle_after, ParseInterval(text));
            }},
    Setting{"threads", "N", "Threads that work on a step (what the cgroup or machine allows)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.threads, ParseCount(text, 1, kMostThreads));
            }},
    Setting{"simd", "auto|avx512|avx2|neon|scalar", "The kernels' instruction set (auto)",
            [](const std::string& text, ServerConfig& config) {
              config.simd = absl::AsciiStrToLower(text);  // SelectSimdTarget judges it.
              return absl::OkStatus();
            }},
    Setting{"cluster", "HOST:PORT,...", "Every shard, in order, as workers and servers reach it",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.cluster, ParseCluster(text));
            }},
    Setting{"shard", "INDEX", "This server's place in --cluster, from 0",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.shard, ParseCount(text, 0, kMaxShards - 1));
            }},
    Setting{"tls-cert", "FILE",
            "Serve TLS with this PEM certificate chain; reloaded when it changes",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.security.cert, ParsePath(text));
            }},
    Setting{"tls-key", "FILE", "Its private key",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.security.key, ParsePath(text));
            }},
    Setting{"tls-client-ca", "FILE", "Require clients to have a certificate from this CA",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.security.client_ca, ParsePath(text));
            }},
    Setting{"tls-peer-ca", "FILE", "The CA of the other shards (the client CA, or else --tls-cert)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.security.peer_ca, ParsePath(text));
            }},
    Setting{"tokens", "FILE", "Require a token from this file, of lines TOKEN ROLE [MODEL-PREFIX]",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.security.tokens, ParsePath(text));
            }},
    Setting{"insecure", nullptr, "Allow addresses off loopback without TLS and authentication",
            [](const std::string& text, ServerConfig& config) {
              if (absl::SimpleAtob(text, &config.insecure)) return absl::OkStatus();
              return InvalidArgument("expected true or false");
            }},
    Setting{"memory-log", "FILE",
            "Write memory events here: TFRecords, or lines if it ends in .log",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.memory_log, ParsePath(text));
            }},
    Setting{"memory-log-limit", "SIZE", "Past this size, that file only counts events (256MiB)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.memory_log_limit, ParseMemoryLogLimit(text));
            }},
    Setting{"log-format", "text|json", "The form of the log, on standard error (text)",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.log_format,
                           ParseChoice<LogFormat>(
                               text, {{"text", LogFormat::kText}, {"json", LogFormat::kJson}}));
            }},
    Setting{"port-file", "FILE", "Once ready, write the gRPC and admin addresses to this file",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.port_file, ParsePath(text));
            }},
    Setting{"fail-at", "POINT:N", "To test recovery: die on passing a point for the Nth time",
            [](const std::string& text, ServerConfig& config) {
              return Store(config.models.at_point, ParseFailPoint(text));
            }},
};

}  // namespace

std::span<const Setting> AllSettings() { return kSettings; }

}  // namespace stepwell::server
