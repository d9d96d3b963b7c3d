// Exporting tables alone, from scans.

#include <memory>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/export_target.h"
#include "client/cli/files.h"
#include "client/cli/tables.h"
#include "client/cpp/messages.h"
#include "client/cpp/table_calls.h"
#include "client/cpp/table_scan.h"
#include "formats/models/scan_entries.h"

namespace stepwell::cli {
namespace {

// A file of tables has no other tensors.
class NoChunks final : public ChunkSource {
 public:
  absl::StatusOr<BufferRef> Next() override { return absl::InternalError("there are no chunks"); }
};

// Gathers the scans of one or more tables for a file.
class ScannedTables {
 public:
  // `path` has been resolved. `arguments` must outlive it.
  ScannedTables(const Arguments& arguments, std::filesystem::path path)
      : arguments_(arguments),
        path_(std::move(path)),
        precision_(arguments.precision.value_or(storage::Precision::kFull)),
        spool_(path_.parent_path(), {}, /*with_state=*/false, precision_) {
    target_.path = arguments.file;
  }

  // Reads all of `scan`. Returns only the server's failures, which are worth another try, and keeps
  // any of its own for Write to return. Blocks.
  absl::Status Add(TableScan& scan) {
    failure_ = Begin(scan);
    while (failure_.ok()) {
      ASSIGN_OR_RETURN(const std::optional<RowSpan> rows, scan.Next());
      if (!rows) break;
      (rows->form == v1::Rows::FORM_IDS ? deleted_ : rows_) += rows->ids.size();
      const std::string& name = scan.table().name();
      failure_ = Annotate(spool_.Add(name, rows->form, rows->ids, {}, rows->floats), "table ",
                          Quoted(name), ", ", DescribePlace(path_));
    }
    return absl::OkStatus();
  }

  bool ok() const { return failure_.ok(); }

  Output Write() {
    RETURN_IF_ERROR(failure_);
    storage::AddScanEntries(
        {.step = version_.step(), .generation = version_.generation(), .since = arguments_.since},
        *target_.manifest.mutable_job());
    NoChunks chunks;
    RETURN_IF_ERROR(cli::Write(target_, path_, chunks, precision_, {.tables = &spool_}));
    return Report(Summary(), target_.path);
  }

 private:
  absl::Status Begin(const TableScan& scan) {
    const int index = target_.manifest.tensors_size();
    if (index == 0) version_ = scan.version();
    if (scan.version().step() != version_.step() ||
        scan.version().generation() != version_.generation()) {
      return InvalidArgument("model ", Quoted(arguments_.model), " went from step ",
                             version_.step(), " to step ", scan.version().step(),
                             " between two of its tables, and a file is of one step; export each ",
                             "with --table, or make a checkpoint and give --checkpoint");
    }
    v1::Tensor& spec = *target_.manifest.add_tensors() = scan.table();
    KeepOnlyWeights(spec);
    spec.clear_cuts();
    // Even a table that stands for a tensor is written with its ids.
    spec.mutable_table()->clear_dense_rows();
    spec.clear_aliases();
    spool_.AddTable(spec, index, arguments_.since.has_value());
    return absl::OkStatus();
  }

  std::string Summary() const {
    const auto& tables = target_.manifest.tensors();
    const std::string what = tables.size() == 1 ? "table " + Quoted(tables[0].name())
                                                : absl::StrCat(tables.size(), " tables");
    return absl::StrCat("exported step ", version_.step(), " of ", what, " of ",
                        Quoted(arguments_.model), " (generation ", version_.generation(),
                        arguments_.since ? absl::StrCat(", since step ", *arguments_.since) : "",
                        ": ", WithCommas(rows_), rows_ == 1 ? " row" : " rows",
                        arguments_.since ? ", " + WithCommas(deleted_) + " deleted" : "", ")");
  }

  const Arguments& arguments_;
  const std::filesystem::path path_;
  const storage::Precision precision_;
  storage::TableSpool spool_;
  Target target_;
  v1::Version version_;
  uint64_t rows_ = 0;
  uint64_t deleted_ = 0;
  absl::Status failure_;
};

absl::StatusOr<std::vector<std::string>> ChooseTables(
    const std::shared_ptr<const Connection>& connection, const Subject& subject,
    const Arguments& arguments, Wait& wait) {
  if (!arguments.table.empty()) return std::vector{arguments.table};
  ASSIGN_OR_RETURN(const auto tensors, TableCalls(connection, subject).List(wait));
  std::vector<std::string> names;
  for (const v1::Tensor& tensor : tensors) {
    if (IsTableSpec(tensor)) names.push_back(tensor.name());
  }
  if (!names.empty()) return names;
  return InvalidArgument("model ", Quoted(subject.model), " has no tables, and --since is only ",
                         "for those; leave it out");
}

}  // namespace

Output ExportRows(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const storage::FileFormat format, FormatOf(arguments.file));
  if (format != storage::FileFormat::kSafetensors) {
    return InvalidArgument("--table and --since write only safetensors; end the file's name with ",
                           ".safetensors");
  }
  ASSIGN_OR_RETURN(const std::filesystem::path path, Resolve(arguments.file));
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(client.address(), arguments.connect));
  const Subject subject = {.model = arguments.model, .checkpoint = arguments.checkpoint};
  const ScanOptions options = {.since = arguments.since, .generation = arguments.generation};
  Wait wait = connection->StartWait();
  ASSIGN_OR_RETURN(const auto names, ChooseTables(connection, subject, arguments, wait));

  std::optional<ScannedTables> tables;
  const absl::Status scanned = connection->Retry(wait, [&]() -> absl::Status {
    tables.emplace(arguments, path);
    for (auto name = names.begin(); name != names.end() && tables->ok(); ++name) {
      ASSIGN_OR_RETURN(const auto scan,
                       TableScan::Start(*connection, subject, *name, options, wait));
      RETURN_IF_ERROR(tables->Add(*scan));
    }
    return absl::OkStatus();
  });
  if (IsFeedBroken(scanned)) return RolledBack(scanned.message(), " (leave out --since)");
  RETURN_IF_ERROR(scanned);
  return tables->Write();
}

}  // namespace stepwell::cli
