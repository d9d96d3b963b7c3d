#include "server/app/config_file.h"

#include <toml++/toml.h>

#include <algorithm>
#include <optional>
#include <string>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::server {
namespace {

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
    const std::string why(error.description());  // It may repeat bytes of the file.
    return InvalidArgument(LineOf(path, error.source()), ": ", IsPrintable(why) ? why : Quoted(why),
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

bool IsSetting(const std::string& name) {
  return std::ranges::any_of(AllSettings(),
                             [&](const Setting& setting) { return setting.name == name; });
}

std::string SettingNames() {
  return absl::StrJoin(AllSettings(), ", ",
                       [](std::string* out, const Setting& setting) { *out += setting.name; });
}

}  // namespace

absl::StatusOr<GivenValues> ReadConfigFile(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(const toml::table table, ParseToml(path));
  GivenValues values;
  for (const auto& [key, node] : table) {
    const std::string spelling(key.str());
    const std::string name = absl::StrReplaceAll(spelling, {{"_", "-"}});
    const std::string line = LineOf(path, key.source());
    if (!IsSetting(name)) {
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

}  // namespace stepwell::server
