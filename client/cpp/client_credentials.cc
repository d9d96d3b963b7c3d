#include "client/cpp/client_credentials.h"

#include <string>

#include "absl/strings/ascii.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text_file.h"
#include "client/cpp/seat.h"
#include "proto/channel.h"

namespace stepwell {
inline namespace client {
namespace {

std::string Chosen(const std::string& given, const char* variable) {
  return std::string(
      absl::StripAsciiWhitespace(given.empty() ? EnvironmentOr(variable, "") : given));
}

absl::StatusOr<std::string> CheckedToken(const std::string& text) {
  std::string token(absl::StripAsciiWhitespace(text));
  if (IsWellFormedToken(token)) return token;
  return InvalidArgument("a token is one word of visible ASCII; give it without its role");
}

absl::StatusOr<std::string> ReadToken(const std::string& path) {
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  // The error omits the path, since the user may have given the token itself in its place.
  RETURN_IF_ERROR(Annotate(text.status(), "cannot read the token's file"));
  return CheckedToken(*text);
}

}  // namespace

absl::StatusOr<Credentials> CredentialsFor(const ConnectOptions& options) {
  Credentials credentials{.ca = Chosen(options.ca, "STEPWELL_CA"),
                          .cert = Chosen(options.cert, "STEPWELL_CERT"),
                          .key = Chosen(options.key, "STEPWELL_KEY")};
  RETURN_IF_ERROR(credentials.Check());

  // What the caller gives beats the environment, and a token beats a file.
  const std::string token =
      options.token_file.empty() ? Chosen(options.token, "STEPWELL_TOKEN") : options.token;
  const std::string file = token.empty() ? Chosen(options.token_file, "STEPWELL_TOKEN_FILE") : "";
  ASSIGN_OR_RETURN(const std::string first, file.empty() ? CheckedToken(token) : ReadToken(file));
  if (first.empty() && file.empty()) return credentials;
  credentials.token = [first, file] {
    return file.empty() ? first : ReadToken(file).value_or(first);
  };
  return credentials;
}

absl::Status CheckTokenIsSafe(const std::string& address, const Credentials& credentials,
                              const ConnectOptions& options) {
  const std::string setting = absl::AsciiStrToLower(Chosen("", "STEPWELL_INSECURE"));
  const bool insecure = options.insecure || setting == "1" || setting == "true" || setting == "yes";
  if (!credentials.token || credentials.tls() || insecure || IsLoopback(address)) {
    return absl::OkStatus();
  }
  return InvalidArgument(
      "the token would travel in clear to ", address,
      "; set STEPWELL_CA to use TLS, or STEPWELL_INSECURE=1 if the network is trusted");
}

}  // namespace client
}  // namespace stepwell
