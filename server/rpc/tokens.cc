#include "server/rpc/tokens.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"
#include "proto/credentials.h"

namespace stepwell::server {
namespace {

constexpr absl::Duration kRefreshInterval = absl::Seconds(1);

constexpr size_t kShortestToken = 16;
constexpr std::array<const char*, 4> kRoleNames = {"read", "write", "admin", "peer"};

const char* NameOf(Access role) { return kRoleNames.at(static_cast<size_t>(role)); }

Tokens::Digest Sha256(const std::string& token) {
  Tokens::Digest digest{};
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

// Removes the first word of `text`, and the spaces after it.
std::string TakeWord(absl::string_view& text) {
  const absl::string_view word = text.substr(0, text.find_first_of(" \t"));
  text = absl::StripAsciiWhitespace(text.substr(word.size()));
  return std::string(word);
}

// The errors quote nothing, since any word may be a token in the wrong place.
absl::StatusOr<Grant> ParseGrant(const std::string& token, absl::string_view rest) {
  const std::string role = absl::AsciiStrToLower(TakeWord(rest));
  const auto* const name = std::ranges::find(kRoleNames, role);
  if (name == kRoleNames.end()) {
    return InvalidArgument("expected a token, then read, write, admin or peer, then any prefix");
  }
  if (token.size() < kShortestToken || !IsWellFormedToken(token)) {
    return InvalidArgument("a token has ", kShortestToken, " to 1024 visible ASCII characters; ",
                           "`openssl rand -hex 24` makes one");
  }
  Grant grant{static_cast<Access>(name - kRoleNames.begin()), std::string(rest)};
  if (grant.role == Access::kPeer && !rest.empty()) return InvalidArgument("a peer has no prefix");
  if (!IsPrintable(grant.prefix) || grant.prefix.ends_with('*')) {
    return InvalidArgument("a prefix is plain text, and not a pattern");
  }
  return grant;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Tokens>> Tokens::Load(const std::filesystem::path& path) {
  auto tokens = absl::WrapUnique(new Tokens(path));
  RETURN_IF_ERROR(tokens->Read());
  if (const absl::MutexLock lock(&tokens->mu_); tokens->contents_.entries.empty()) {
    return InvalidArgument("cannot use the --tokens file: it has no tokens");
  }
  if (std::error_code ignored; std::filesystem::is_regular_file(path, ignored)) {  // Not a pipe.
    tokens->refresh_.RingWithin(kRefreshInterval);
  }
  return tokens;
}

absl::StatusOr<Tokens::Contents> Tokens::Parse(const std::string& text) {
  Contents contents;
  int number = 0;
  const std::string lines =
      absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\t#", " #"}});
  for (absl::string_view line : absl::StrSplit(lines, '\n')) {
    ++number;
    line = absl::StripAsciiWhitespace(line);
    if (line.empty() || line.front() == '#') continue;
    // If a prefix such as #team/ were read as a comment, the token would cover every model.
    const size_t comment = line.find(" #");
    if (comment < line.size() - 2 && line[comment + 2] != ' ') {
      return InvalidArgument("line ", number, ": put a space after the # of a comment");
    }
    line = absl::StripAsciiWhitespace(line.substr(0, comment));
    const std::string token = TakeWord(line);
    const absl::StatusOr<Grant> grant = ParseGrant(token, line);
    RETURN_IF_ERROR(Annotate(grant.status(), "line ", number));
    if (std::ranges::count(contents.entries, Sha256(token), &Entry::digest) > 0) {
      return InvalidArgument("line ", number, ": its token is on an earlier line too");
    }
    contents.entries.push_back({Sha256(token), *grant});
    if (grant->role == Access::kPeer && contents.peer_token.empty()) contents.peer_token = token;
  }
  // A blank file may be in the middle of being written.
  if (absl::StripAsciiWhitespace(text).empty()) return InvalidArgument("it has no tokens");
  return contents;
}

absl::Status Tokens::Read() {
  const absl::StatusOr<std::string> text = ReadTextFile(path_);
  absl::StatusOr<Contents> contents = text.ok() ? Parse(*text) : text.status();
  // The error leaves out the path, in case the user gave a token in its place.
  RETURN_IF_ERROR(Annotate(contents.status(), "cannot use the --tokens file"));
  const absl::MutexLock lock(&mu_);
  contents_ = *std::move(contents);
  return absl::OkStatus();
}

void Tokens::Refresh() {
  refresh_.RingWithin(kRefreshInterval);
  const absl::Status status = Read();
  if (std::exchange(last_failure_, status) == status || status.ok()) return;
  spdlog::error("{}; the earlier tokens stay in force", std::string(status.message()));
}

std::optional<Tokens::Digest> Tokens::DigestOf(const std::string& authorization) {
  absl::string_view rest = authorization;
  const std::string scheme = TakeWord(rest);
  if (absl::EqualsIgnoreCase(scheme, "Bearer")) return Sha256(std::string(rest));
  std::string pair;
  if (!absl::EqualsIgnoreCase(scheme, "Basic") || !absl::Base64Unescape(rest, &pair)) return {};
  return Sha256(pair.substr(pair.find(':') + 1));
}

absl::StatusOr<Grant> Tokens::Authorize(const std::optional<Digest>& token, Access needed) {
  if (!token) return absl::UnauthenticatedError("this server needs a token; set STEPWELL_TOKEN");
  const absl::MutexLock lock(&mu_);
  const Grant* found = nullptr;
  for (const Entry& entry : contents_.entries) {
    if (CRYPTO_memcmp(entry.digest.data(), token->data(), token->size()) == 0) found = &entry.grant;
  }
  if (found == nullptr) return absl::UnauthenticatedError("this server does not know the token");
  if ((found->role == Access::kPeer) == (needed == Access::kPeer) && found->role >= needed) {
    return *found;
  }
  return absl::PermissionDeniedError(absl::StrCat("this call needs the role ", NameOf(needed),
                                                  ", and the token has ", NameOf(found->role)));
}

std::string Tokens::peer_token() {
  const absl::MutexLock lock(&mu_);
  return contents_.peer_token;
}

}  // namespace stepwell::server
