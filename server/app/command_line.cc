#include "server/app/command_line.h"

#include <CLI/App.hpp>
#include <CLI/Config.hpp>
#include <CLI/Formatter.hpp>

#include "absl/strings/str_cat.h"
#include "base/errors.h"
#include "base/text.h"

namespace stepwell::server {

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
    const std::string why = error.what();
    return InvalidArgument(IsPrintable(why) ? why : Quoted(why), "; see --help");
  }
  // An unset shell variable leaves a flag with no value, and CLI11 then gives it the next flag.
  for (const auto& [name, value] : line.flags) {
    if (!value.text.starts_with("--") || value.text.starts_with("---")) continue;  // That is PEM.
    return InvalidArgument(value.origin, " has no value before the next flag");
  }
  if (const auto extras = app.remaining(); !extras.empty()) {
    return InvalidArgument("unknown argument ", Quoted(extras.front()), "; see --help");
  }
  return line;
}

}  // namespace stepwell::server
