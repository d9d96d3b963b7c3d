// The parsers of what people type: flags, the config file and the tokens file.

#include <filesystem>
#include <fstream>

#include "absl/strings/str_split.h"
#include "base/check.h"
#include "server/app/load_config.h"
#include "server/rpc/tokens.h"
#include "tests/fuzz/targets/target.h"
#include "tests/support/temp_dir.h"

namespace stepwell::fuzz {
namespace {

constexpr const char* kEverySetting = R"(listen = "[::1]:7450"
admin = "localhost:0"
data-dir = "data"
durability = "snapshot"
snapshot-every = "1h30m"
checkpoint-every = "0.5 min"
keep-checkpoints = "3"
memory-limit = "1.5 GiB"
threads = "2"
simd = "scalar"
cluster = "a:1, 10.0.0.2:7450"
shard = "1"
insecure = "true"
memory-log-limit = "4096"
log-format = "json"
fail-at = "committed:3")";

std::filesystem::path WriteFile(const testing::TempDir& folder, const std::string& text) {
  std::filesystem::path path = folder.path() / "file";
  std::ofstream(path, std::ios::binary) << text;
  return path;
}

bool Load(const server::GivenValues& flags) {
  const auto config = server::LoadConfig(flags, [](const char*) -> const char* { return nullptr; });
  if (!Accepted(config.status())) return false;
  const auto again = server::HostPort::Parse(config->listen.ToString());
  STEPWELL_CHECK(again.ok() && again->host == config->listen.host &&
                 again->port == config->listen.port &&
                 again->IsLoopback() == config->listen.IsLoopback());
  STEPWELL_CHECK(config->models.snapshot_every > absl::ZeroDuration());
  STEPWELL_CHECK(config->models.shard < config->models.shards());
  return true;
}

// A piece is the value of the setting that its kind and its flags number.
bool RunFlags(const Input& input) {
  const std::span<const server::Setting> settings = server::AllSettings();
  server::GivenValues flags;
  for (const Piece& piece : input) {
    const size_t number = size_t{piece.flags} * Piece::kKinds + piece.kind;
    flags[settings[number % settings.size()].name] = {piece.bytes, "a flag"};
  }
  return Load(flags);
}

std::vector<Input> FlagSeeds() {
  const std::span<const server::Setting> settings = server::AllSettings();
  Input input;
  for (const absl::string_view line : absl::StrSplit(kEverySetting, '\n')) {
    const std::vector<std::string> parts = absl::StrSplit(line, '"');
    for (size_t number = 0; number < settings.size(); ++number) {
      if (parts[0] != std::string(settings[number].name) + " = ") continue;
      input.push_back({.kind = static_cast<uint8_t>(number % Piece::kKinds),
                       .flags = static_cast<uint8_t>(number / Piece::kKinds),
                       .bytes = parts[1]});
    }
  }
  return {input};
}

bool RunConfigFile(const Input& input) {
  const testing::TempDir folder;
  return Load({{server::kConfigSetting, {WriteFile(folder, Concatenate(input)), "a flag"}}});
}

std::vector<Input> ConfigFileSeeds() {
  return {{{.bytes = kEverySetting}},
          {{.bytes = "\xef\xbb\xbf# Comment\r\nidle_after = 1.5e1\n"},
           {.bytes = "cluster = ['a:1', \"b:2\"]\nshard = 0\n"},
           {.bytes = "insecure = false\n"}}};
}

// The last piece is an Authorization header, and the others are the file.
bool RunTokens(const Input& input) {
  if (input.empty()) return false;
  const auto digest = server::Tokens::DigestOf(input.back().bytes);
  const testing::TempDir folder;
  const auto tokens =
      server::Tokens::Load(WriteFile(folder, Concatenate({input.begin(), input.end() - 1})));
  if (!Accepted(tokens.status())) return false;
  if (const std::string peer = (*tokens)->peer_token(); !peer.empty()) {
    const auto own = server::Tokens::DigestOf("Bearer " + peer);
    STEPWELL_CHECK((*tokens)->Authorize(own, server::Access::kPeer).ok());
    STEPWELL_CHECK(!(*tokens)->Authorize(own, server::Access::kRead).ok());
  }
  return Accepted((*tokens)->Authorize(digest, server::Access::kWrite).status());
}

std::vector<Input> TokenSeeds() {
  const Piece writer = {.bytes = "0123456789abcdef write team/ # Comment\r\n"};
  const Piece others = {.bytes = "# Comment\nfedcba9876543210\tPEER\naaaaaaaaaaaaaaaa read\n"};
  return {{writer, others, {.bytes = "Bearer 0123456789abcdef"}},
          {writer, {.bytes = "Basic bWU6MDEyMzQ1Njc4OWFiY2RlZg=="}}};
}

}  // namespace

std::vector<Target> TextTargets() {
  return {{"flags", RunFlags, FlagSeeds},
          {"config-file", RunConfigFile, ConfigFileSeeds},
          {"tokens", RunTokens, TokenSeeds}};
}

}  // namespace stepwell::fuzz
