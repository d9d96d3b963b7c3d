// The AWS CLI reads these files with Python's configparser. Boost's INI parser differs from that in
// the case of names, in ":" as a separator and in indented lines, so it cannot be used.

#include "server/backup/aws_file.h"

#include <system_error>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "base/text_file.h"

namespace stepwell::server {
namespace {

// `header` is the text between the brackets.
std::string SectionName(absl::string_view header) {
  const std::pair<absl::string_view, absl::string_view> words =
      absl::StrSplit(header, absl::MaxSplits(absl::ByAnyChar(" \t"), 1));
  if (words.first != "profile" && words.first != "services") return std::string(header);
  absl::string_view name = absl::StripAsciiWhitespace(words.second);
  if (name.empty()) return std::string(header);
  if (name.size() > 1 && name.front() == name.back() && (name[0] == '"' || name[0] == '\'')) {
    name = name.substr(1, name.size() - 2);
  }
  return absl::StrCat(words.first, " ", name);
}

class AwsFileParser {
 public:
  absl::Status AddLine(absl::string_view line) {
    const absl::string_view text = absl::StripAsciiWhitespace(line);
    if (text.empty() || text.front() == '#' || text.front() == ';') return absl::OkStatus();
    const size_t indent = line.size() - absl::StripLeadingAsciiWhitespace(line).size();
    if (!setting_.empty() && indent > indent_) {
      std::string& value = (*section_)[setting_];
      if (value.empty()) return AddSetting(setting_ + ".", text).status();
      absl::StrAppend(&value, "\n", text);
      return absl::OkStatus();
    }
    indent_ = indent;
    if (const size_t end = text.rfind(']'); text.front() == '[' && end != absl::string_view::npos) {
      return BeginSection(SectionName(text.substr(1, end - 1)));
    }
    if (section_ == nullptr) return InvalidArgument("expected a section, such as [default]");
    ASSIGN_OR_RETURN(setting_, AddSetting("", text));
    return absl::OkStatus();
  }

  AwsFile Finish() && { return std::move(file_); }

 private:
  absl::Status BeginSection(const std::string& name) {
    const auto [section, added] = file_.try_emplace(name);
    if (!added) return InvalidArgument("this section appears twice");
    section_ = &section->second;
    setting_.clear();
    return absl::OkStatus();
  }

  // Returns the setting's name, which starts with `prefix`.
  absl::StatusOr<std::string> AddSetting(const std::string& prefix, absl::string_view text) {
    const size_t separator = text.find_first_of("=:");
    if (separator == 0 || separator == absl::string_view::npos) {
      return InvalidArgument("expected NAME = VALUE");
    }
    std::string name =
        prefix + absl::AsciiStrToLower(absl::StripAsciiWhitespace(text.substr(0, separator)));
    const std::string value(absl::StripAsciiWhitespace(text.substr(separator + 1)));
    if (!section_->emplace(name, value).second) {
      return InvalidArgument("this setting appears twice in its section");
    }
    return name;
  }

  AwsFile file_;
  AwsSection* section_ = nullptr;
  // The section's latest setting, and its indentation. A line that is indented further belongs to
  // it.
  std::string setting_;
  size_t indent_ = 0;
};

}  // namespace

absl::StatusOr<AwsFile> ReadAwsFile(const std::filesystem::path& path) {
  if (std::error_code error; !std::filesystem::exists(path, error)) return AwsFile();
  const absl::StatusOr<std::string> text = ReadTextFile(path);
  RETURN_IF_ERROR(Annotate(text.status(), Quoted(path)));
  AwsFileParser parser;
  int number = 0;
  for (const absl::string_view line : absl::StrSplit(*text, '\n')) {
    ++number;
    RETURN_IF_ERROR(Annotate(parser.AddLine(line), Quoted(path), ", line ", number));
  }
  return std::move(parser).Finish();
}

}  // namespace stepwell::server
