#include "client/cli/export_target.h"

#include <unistd.h>

#include <iostream>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/files.h"
#include "proto/tensors.h"

namespace stepwell::cli {

absl::StatusOr<storage::FileFormat> FormatOf(const std::filesystem::path& path) {
  if (path == kStandardStream) return storage::FileFormat::kSafetensors;
  return storage::FormatForName(path);
}

absl::Status CheckTargets(const Arguments& arguments) {
  if (arguments.file != kStandardStream) {
    if (arguments.state_file.empty()) return absl::OkStatus();
    return storage::FormatForName(arguments.state_file).status();
  }
  if (!arguments.state_file.empty()) {
    return InvalidArgument("standard output takes the state too; leave out --optimizer-state");
  }
  if (isatty(STDOUT_FILENO) == 0) return absl::OkStatus();
  return InvalidArgument("standard output is a terminal, which would garble the file; redirect ",
                         "it, and give `docker compose run` -T, or `kubectl exec` no -t");
}

absl::StatusOr<std::filesystem::path> Resolve(const std::filesystem::path& given) {
  if (given == kStandardStream) return given;
  std::error_code error;
  std::filesystem::path path =
      std::filesystem::weakly_canonical(std::filesystem::absolute(given, error), error);
  if (error) return InvalidArgument("cannot write ", Quoted(given), ": ", error.message());
  if (path.filename().native().starts_with(".stepwell-")) {
    return InvalidArgument("cannot write ", Quoted(given), ": such names are reserved");
  }
  if (std::filesystem::is_directory(path, error)) {
    return InvalidArgument("cannot write ", Quoted(given), ": it is a folder");
  }
  return path;
}

std::string DescribePlace(const std::filesystem::path& path) {
  return path == kStandardStream ? "on standard output, by way of $TMPDIR"
                                 : "in " + Quoted(path.parent_path());
}

absl::Status Write(const Target& target, const std::filesystem::path& path, ChunkSource& chunks,
                   storage::Precision precision, storage::FileOptions options) {
  if (path == kStandardStream) options.stream = STDOUT_FILENO;
  ASSIGN_OR_RETURN(const storage::FileFormat format, FormatOf(target.path));
  return Annotate(storage::FileRecorder(path.parent_path(), format, options)
                      .Record(path.filename(), target.manifest, chunks, precision),
                  DescribePlace(path));
}

void KeepOnlyWeights(v1::Tensor& tensor) {
  ClearProgress(tensor);
  if (tensor.has_table()) tensor.mutable_table()->clear_cutoff();
}

std::string Report(const std::string& done, const std::filesystem::path& file,
                   const std::string& more) {
  if (file != kStandardStream) return absl::StrCat(done, " to ", Quoted(file), more, "\n");
  std::cerr << done << '\n';
  return "";
}

}  // namespace stepwell::cli
