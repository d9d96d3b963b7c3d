#include "server/app/load_config.h"

#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "server/app/config_file.h"

namespace stepwell::server {
namespace {

// Other STEPWELL_* variables are no error: clients have their own, and Kubernetes injects some for
// every Service whose name starts with "stepwell".
GivenValues ReadVariables(Environment environment) {
  GivenValues values;
  const auto read = [&](const char* name) {
    const std::string variable =
        "STEPWELL_" + absl::AsciiStrToUpper(absl::StrReplaceAll(name, {{"-", "_"}}));
    const char* text = environment(variable.c_str());
    if (text != nullptr && *text != '\0') values[name] = {text, variable};
  };
  for (const Setting& setting : AllSettings()) read(setting.name);
  read(kConfigSetting);
  return values;
}

// Drops the line ending that a value brings along from an env file or a secret.
std::string Trimmed(const std::string& text) {
  return std::string(absl::StripAsciiWhitespace(text));
}

}  // namespace

absl::StatusOr<ServerConfig> LoadConfig(GivenValues flags, Environment environment) {
  // A merge keeps the entries that are already there, which gives the order of precedence.
  GivenValues given = std::move(flags);
  given.merge(ReadVariables(environment));
  if (const auto file = given.find(kConfigSetting); file != given.end()) {
    ASSIGN_OR_RETURN(GivenValues keys, ReadConfigFile(Trimmed(file->second.text)));
    given.merge(keys);
  }

  ServerConfig config;
  for (const Setting& setting : AllSettings()) {
    const auto entry = given.find(setting.name);
    if (entry == given.end()) continue;
    const auto& [text, origin] = entry->second;
    RETURN_IF_ERROR(Annotate(setting.apply(Trimmed(text), config), origin, " is ", Quoted(text)));
  }
  if (given.contains("cluster") != given.contains("shard")) {
    return InvalidArgument("--cluster and --shard go together; give both, or neither");
  }
  if (config.models.shard >= config.models.shards()) {
    return InvalidArgument("--shard is ", config.models.shard, ", and --cluster lists only ",
                           config.models.shards(), "; shards are numbered from 0");
  }
  return config;
}

}  // namespace stepwell::server
