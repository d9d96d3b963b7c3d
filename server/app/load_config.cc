#include "server/app/load_config.h"

#include <toml++/toml.h>

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>
#include <algorithm>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::server {
namespace {

// A parser's message may repeat bytes of its input.
std::string Showable(const std::string& why) { return IsPrintable(why) ? why : Quoted(why); }

std::string LineOf(const std::filesystem::path& path, const toml::source_region& source) {
  return absl::StrCat(Quoted(path), " line ", source.begin.line);
}

absl::StatusOr<toml::table> ParseToml(const std::filesystem::path& path) {
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  RETURN_IF_ERROR(Annotate(text.status(), "cannot read the config file ", Quoted(path)));
  // toml++ limits the nesting of values, but recurses without limit on the parts of a dotted key.
  constexpr int kMostDots = 4096;
  if (std::ranges::count(*text, '.') > kMostDots) {
    return InvalidArgument(Quoted(path), " has over ", kMostDots, " dots; is it a config file?");
  }
  try {
    return toml::parse(*text);
  } catch (const toml::parse_error& error) {
    return InvalidArgument(LineOf(path, error.source()), ": ",
                           Showable(std::string(error.description())),
                           R"(; a setting looks like: snapshot-every = "60s")");
  }
}

// A value as it would be typed after a flag.
std::optional<std::string> AsText(const toml::node& node) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* truth = node.as_boolean()) return truth->get() ? "true" : "false";
  if (const auto* integer = node.as_integer()) return absl::StrCat(integer->get());
  if (const auto* real = node.as_floating_point()) return absl::StrFormat("%.15g", real->get());
  const toml::array* const list = node.as_array();
  if (list == nullptr || !list->is_homogeneous(toml::node_type::string)) return std::nullopt;
  return absl::StrJoin(*list, ",", [](std::string* out, const toml::node& item) {
    *out += item.as_string()->get();
  });
}

std::string SettingNames() {
  return absl::StrJoin(AllSettings(), ", ",
                       [](std::string* out, const Setting& setting) { *out += setting.name; });
}

// Reads a TOML file of settings, whose keys may have "-" or "_" between words. Fails, naming the
// line, on bad syntax and on a key that is unknown or repeated. The values are not judged.
absl::StatusOr<GivenValues> ReadConfigFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const toml::table table, ParseToml(path));
  GivenValues values;
  for (const auto& [key, node] : table) {
    const std::string spelling(key.str());
    const std::string name = absl::StrReplaceAll(spelling, {{"_", "-"}});
    const std::string line = LineOf(path, key.source());
    if (std::ranges::count(AllSettings(), name, &Setting::name) == 0) {
      return InvalidArgument(line, ": unknown key ", Quoted(spelling),
                             "; the keys, all outside any [section], are ", SettingNames());
    }
    const std::string origin = absl::StrCat(line, ": ", spelling);
    const std::optional<std::string> text = AsText(node);
    if (!text) return InvalidArgument(origin, " must be a string, a number, or a list of strings");
    const auto [entry, is_new] = values.try_emplace(name, GivenValue{*text, origin});
    if (!is_new) return InvalidArgument(origin, " repeats ", entry->second.origin);
  }
  return values;
}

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

// Whether the settings for standbys and backups fit together.
absl::Status CheckCopies(const ServerConfig& config, const GivenValues& given) {
  // One of these by itself would leave its user thinking that the data has another copy.
  for (const auto& [setting, needed] : {std::pair{"min-copies", "arbiter"},
                                        {"force-primary", "arbiter"},
                                        {"backup-every", "backup-to"},
                                        {"keep-backups", "backup-to"},
                                        {"restore-backup", "restore-from"}}) {
    if (given.contains(setting) && !given.contains(needed)) {
      return InvalidArgument("--", setting, " needs --", needed);
    }
  }
  if (config.arbiter.url.empty()) return absl::OkStatus();
  if (config.models.durability != Durability::kJournal) {
    return InvalidArgument(
        "a standby follows the journal, so --arbiter needs --durability journal");
  }
  if (config.advertise || !config.listen.IsWildcard()) return absl::OkStatus();
  return InvalidArgument("other copies cannot connect to ", config.listen.ToString(),
                         "; give this server's own address with --advertise");
}

}  // namespace

absl::StatusOr<CommandLine> ParseCommandLine(std::span<const char* const> arguments) {
  CLI::App app("A parameter and optimizer server that survives kill -9.", "stepwell-server");
  app.set_version_flag("--version", "stepwell-server " STEPWELL_VERSION);
  app.footer(
      "Defaults are in parentheses. A flag such as --data-dir beats its variable, "
      "STEPWELL_DATA_DIR,\nwhich beats its key in the config file, data-dir.");
  app.allow_extras();  // To report them in our own words.

  // CLI11 reads only the flags. Its own config reader overrides variables and ignores misspellings.
  CommandLine line;
  const auto add_flag = [&](const char* name, const char* placeholder, const char* help) {
    const std::string flag = absl::StrCat("--", name);
    if (placeholder == nullptr) {
      app.add_flag(flag)->description(help)->each([&line, name, flag](const std::string& value) {
        line.flags[name] = {value, flag};
      });
      return;
    }
    const auto record = [&line, name, flag](const CLI::results_t& values) {
      line.flags[name] = {values.back(), flag};
      return true;
    };
    app.add_option(flag, CLI::callback_t(record), help)->type_name(placeholder)->take_last();
  };
  for (const Setting& setting : AllSettings()) {
    add_flag(setting.name, setting.placeholder, setting.help);
  }
  add_flag(kConfigSetting, "FILE", "A TOML file of these settings");

  try {
    app.parse(static_cast<int>(arguments.size()), arguments.data());
  } catch (const CLI::CallForHelp&) {
    return CommandLine{.reply = app.help()};
  } catch (const CLI::CallForVersion& version) {
    return CommandLine{.reply = absl::StrCat(version.what(), "\n")};
  } catch (const CLI::ParseError& error) {
    return InvalidArgument(Showable(error.what()), "; see --help");
  }
  // An unset shell variable leaves a flag with no value, and CLI11 then gives it the next flag.
  for (const auto& [name, value] : line.flags) {
    // PEM starts with "-----".
    if (!value.text.starts_with("--") || value.text.starts_with("---")) continue;
    return InvalidArgument(value.origin, " has no value before the next flag");
  }
  if (const auto extras = app.remaining(); !extras.empty()) {
    return InvalidArgument("unknown argument ", Quoted(extras.front()), "; see --help");
  }
  return line;
}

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
  RETURN_IF_ERROR(CheckCopies(config, given));
  config.arbiter.insecure = config.backup.insecure = config.restore.insecure = config.insecure;
  config.restore.shard = config.models.shard;
  config.restore.shards = config.models.shards();
  return config;
}

}  // namespace stepwell::server
