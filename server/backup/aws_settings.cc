#include "server/backup/aws_settings.h"

#include <algorithm>
#include <initializer_list>

#include "absl/strings/ascii.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/backup/aws_file.h"

namespace stepwell::server {
namespace {

std::string FirstSet(std::initializer_list<std::string> values) {
  const auto found = std::ranges::find_if_not(values, &std::string::empty);
  return found == values.end() ? "" : *found;
}

// Reads the file that `variable` names, or else ~/.aws/`name`.
absl::StatusOr<AwsFile> ReadSharedFile(const Variables& variables, const char* variable,
                                       const char* name) {
  std::string path = FirstSet({variables(variable), absl::StrCat("~/.aws/", name)});
  if (path.starts_with("~/")) {
    const std::string home = variables("HOME");
    if (home.empty()) return AwsFile();
    path.replace(0, 1, home);
  }
  return ReadAwsFile(path);
}

bool TakeCredentials(AwsSection profile, AwsSettings& settings) {
  settings.access_key = profile["aws_access_key_id"];
  settings.secret_key = profile["aws_secret_access_key"];
  settings.session_token = profile["aws_session_token"];
  return !settings.access_key.empty() && !settings.secret_key.empty();
}

}  // namespace

absl::StatusOr<AwsSettings> AwsSettings::Load(const Variables& variables) {
  ASSIGN_OR_RETURN(AwsFile config, ReadSharedFile(variables, "AWS_CONFIG_FILE", "config"));
  ASSIGN_OR_RETURN(AwsFile credentials,
                   ReadSharedFile(variables, "AWS_SHARED_CREDENTIALS_FILE", "credentials"));
  const std::string name = FirstSet({variables("AWS_PROFILE"), "default"});
  const bool has_section = config.contains("profile " + name);
  if (name != "default" && !has_section && !credentials.contains(name)) {
    return InvalidArgument("AWS_PROFILE is ", Quoted(name), ", but neither the AWS config file ",
                           "nor the credentials file has that profile");
  }
  const AwsSection& configured =
      config[name == "default" && !has_section ? name : "profile " + name];
  // A setting in the credentials file overrides the same one in the config file.
  AwsSection profile = credentials[name];
  profile.insert(configured.begin(), configured.end());
  AwsSection& services = config["services " + profile["services"]];

  AwsSettings settings{
      .access_key = variables("AWS_ACCESS_KEY_ID"),
      .secret_key = variables("AWS_SECRET_ACCESS_KEY"),
      .session_token = variables("AWS_SESSION_TOKEN"),
      .region = FirstSet({variables("AWS_REGION"), variables("AWS_DEFAULT_REGION"),
                          profile["region"], "us-east-1"}),
      .endpoint = FirstSet({variables("AWS_ENDPOINT_URL_S3"), variables("AWS_ENDPOINT_URL"),
                            services["s3.endpoint_url"], profile["endpoint_url"]}),
      .ca_bundle = FirstSet({variables("AWS_CA_BUNDLE"), profile["ca_bundle"]})};
  if (settings.access_key.empty() != settings.secret_key.empty()) {
    return InvalidArgument("set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or neither");
  }
  // The keys belong together, so they all come from one place.
  if (settings.access_key.empty() && !TakeCredentials(credentials[name], settings) &&
      !TakeCredentials(configured, settings)) {
    return InvalidArgument("there are no credentials for S3; set AWS_ACCESS_KEY_ID and ",
                           "AWS_SECRET_ACCESS_KEY, or give profile ", Quoted(name),
                           " its keys in ~/.aws/credentials");
  }
  // The credentials go into HTTP headers, and the region into a host name.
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
