#include "server/backup/aws_settings.h"

#include <algorithm>
#include <boost/property_tree/ini_parser.hpp>
#include <filesystem>
#include <initializer_list>
#include <sstream>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::server {
namespace {

using Ini = boost::property_tree::ptree;

std::string FirstSet(std::initializer_list<std::string> values) {
  const auto found = std::ranges::find_if_not(values, &std::string::empty);
  return found == values.end() ? "" : *found;
}

// AWS indents settings under a key that has no value. INI has no such thing, so "s3 =" and then
// "  endpoint_url = x" becomes "s3.endpoint_url = x".
std::string FlattenNestedKeys(const std::string& text) {
  std::string flat;
  std::string parent;
  for (const absl::string_view line : absl::StrSplit(text, '\n')) {
    const absl::string_view setting = absl::StripAsciiWhitespace(line);
    if (!setting.empty() && setting.front() != '#' && setting.front() != ';') {
      if (absl::ascii_isspace(line.front()) && setting.front() != '[') {
        flat += parent;
      } else if (setting.find('=') == setting.size() - 1) {
        parent =
            absl::StrCat(absl::StripAsciiWhitespace(setting.substr(0, setting.size() - 1)), ".");
      } else {
        parent.clear();
      }
    }
    absl::StrAppend(&flat, setting, "\n");
  }
  return flat;
}

// The file that `variable` names, or else ~/.aws/`name`. One that does not exist is empty.
absl::StatusOr<Ini> ReadSharedFile(const Variables& variables, const char* variable,
                                   const char* name) {
  std::string path = variables(variable);
  if (const std::string home = variables("HOME"); path.empty() && !home.empty()) {
    path = absl::StrCat(home, "/.aws/", name);
  }
  Ini ini;
  if (std::error_code error; !std::filesystem::exists(path, error)) return ini;
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  RETURN_IF_ERROR(Annotate(text.status(), Quoted(path)));
  try {
    std::istringstream stream(FlattenNestedKeys(*text));
    boost::property_tree::read_ini(stream, ini);
  } catch (const boost::property_tree::ini_parser_error& error) {
    return InvalidArgument(Quoted(path), ", line ", error.line(), ": ", error.message());
  }
  return ini;
}

// The tree's own look-up would take a dot in `name` for a separator.
Ini ChildOf(const Ini& ini, const std::string& name) {
  const auto found = ini.find(name);
  return found == ini.not_found() ? Ini() : found->second;
}

bool TakeCredentials(const Ini& profile, AwsSettings& settings) {
  settings.access_key = ChildOf(profile, "aws_access_key_id").data();
  settings.secret_key = ChildOf(profile, "aws_secret_access_key").data();
  settings.session_token = ChildOf(profile, "aws_session_token").data();
  return !settings.access_key.empty() && !settings.secret_key.empty();
}

}  // namespace

absl::StatusOr<AwsSettings> AwsSettings::Load(const Variables& variables) {
  ASSIGN_OR_RETURN(const Ini config, ReadSharedFile(variables, "AWS_CONFIG_FILE", "config"));
  ASSIGN_OR_RETURN(const Ini credentials,
                   ReadSharedFile(variables, "AWS_SHARED_CREDENTIALS_FILE", "credentials"));
  const std::string name = FirstSet({variables("AWS_PROFILE"), "default"});
  Ini profile = ChildOf(config, "profile " + name);
  if (name == "default") {
    if (profile.empty()) profile = ChildOf(config, name);
  } else if (profile.empty() && ChildOf(credentials, name).empty()) {
    return InvalidArgument("AWS_PROFILE is ", Quoted(name), ", which no shared file of AWS's has");
  }
  const Ini services = ChildOf(config, "services " + ChildOf(profile, "services").data());

  AwsSettings settings{
      .access_key = variables("AWS_ACCESS_KEY_ID"),
      .secret_key = variables("AWS_SECRET_ACCESS_KEY"),
      .session_token = variables("AWS_SESSION_TOKEN"),
      .region = FirstSet({variables("AWS_REGION"), variables("AWS_DEFAULT_REGION"),
                          ChildOf(profile, "region").data(), "us-east-1"}),
      .endpoint = FirstSet({variables("AWS_ENDPOINT_URL_S3"), variables("AWS_ENDPOINT_URL"),
                            ChildOf(services, "s3.endpoint_url").data(),
                            ChildOf(profile, "endpoint_url").data()}),
      .ca_bundle = FirstSet({variables("AWS_CA_BUNDLE"), ChildOf(profile, "ca_bundle").data()})};
  if (settings.access_key.empty() != settings.secret_key.empty()) {
    return InvalidArgument("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  }
  if (settings.access_key.empty() && !TakeCredentials(ChildOf(credentials, name), settings) &&
      !TakeCredentials(profile, settings)) {
    return InvalidArgument("there are no credentials for S3; set AWS_ACCESS_KEY_ID and ",
                           "AWS_SECRET_ACCESS_KEY, or give profile ", Quoted(name),
                           " its keys in ~/.aws/credentials");
  }
  // These go into headers, and into the name of a host.
  if (!IsPrintable(settings.access_key + settings.secret_key + settings.session_token)) {
    return InvalidArgument("the credentials for S3 have a line break or a control character");
  }
  const auto plain = [](char c) { return absl::ascii_isalnum(c) || c == '-' || c == '_'; };
  if (!std::ranges::all_of(settings.region, plain)) {
    return InvalidArgument(Quoted(settings.region), " is not the name of a region");
  }
  return settings;
}

}  // namespace stepwell::server
