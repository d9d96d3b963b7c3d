#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/export_target.h"
#include "client/cli/files.h"
#include "client/cli/progress.h"
#include "client/cpp/download.h"
#include "client/cpp/messages.h"
#include "formats/models/file_recorder.h"
#include "formats/models/published.h"
#include "proto/tensors.h"
#include "tensor/cpu_device.h"

namespace stepwell::cli {
namespace {

// Runs `then` once it has the last of `count` chunks, and before it hands that one over.
class ThenSource final : public ChunkSource {
 public:
  ThenSource(ChunkSource& source, size_t count, absl::FunctionRef<absl::Status()> then)
      : source_(source), left_(count), then_(then) {}

  absl::StatusOr<BufferRef> Next() override {
    ASSIGN_OR_RETURN(BufferRef chunk, source_.Next());
    if (--left_ == 0) RETURN_IF_ERROR(then_());
    return chunk;
  }

 private:
  ChunkSource& source_;
  size_t left_;
  absl::FunctionRef<absl::Status()> then_;
};

// A table has the same position in `manifest` as in the download, which `rows.index` refers to.
absl::Status SpoolRows(const RowSpan& rows, const stored::Manifest& manifest,
                       storage::TableSpool& tables) {
  const int index = static_cast<int>(rows.index);
  if (index >= manifest.tensors_size() || !IsTableSpec(manifest.tensors(index))) {
    return BrokenProtocol("a table is listed after optimizer state");
  }
  const std::string& name = manifest.tensors(index).name();
  return Annotate(tables.Add(name, rows.form, rows.ids, rows.steps, rows.floats), "table ",
                  Quoted(name));
}

absl::Status SpoolPieces(PieceStream& source, const stored::Manifest& manifest,
                         storage::TableSpool& tables, storage::AttachmentSpool& attachments) {
  while (true) {
    ASSIGN_OR_RETURN(const std::optional<Piece> piece, source.ReadPiece());
    if (!piece) return tables.Finish();
    if (const auto* const contents = std::get_if<ContentsSpan>(&*piece)) {
      RETURN_IF_ERROR(attachments.Add(contents->index, contents->bytes));
    } else {
      RETURN_IF_ERROR(SpoolRows(std::get<RowSpan>(*piece), manifest, tables));
    }
  }
}

// The state and the pieces follow the values in the stream, and the server will not hold its step
// for as long as a file can take to write. So the pieces are spooled and the state is written
// first, while the values wait in their spool. The state takes its name last, so that a failure
// leaves an earlier pair of files as it was.
absl::Status WriteAll(const Target& main, const Target& state, Progress& download,
                      const Arguments& arguments) {
  const storage::Precision precision = arguments.precision.value_or(storage::Precision::kFull);
  ASSIGN_OR_RETURN(const std::filesystem::path main_path, Resolve(main.path));
  storage::TableSpool tables(main_path.parent_path(), main.manifest, !arguments.weights_only,
                             precision);
  auto attachments = storage::AttachmentSpool::Create(main_path.parent_path(), main.manifest);
  RETURN_IF_ERROR(Annotate(attachments.status(), DescribePlace(main_path)));
  // A full export keeps the float32 masters, so that it resumes to the same bits. A published
  // model has no masters.
  const bool own_types =
      storage::IsPublished(main.manifest) ? !arguments.precision : arguments.weights_only;
  const storage::FileOptions options = {
      .tables = &tables, .attachments = &*attachments, .own_float_types = own_types};
  const auto spool = [&] { return SpoolPieces(download, main.manifest, tables, *attachments); };
  const size_t all = TotalChunks(main.manifest) + TotalChunks(state.manifest);
  if (all == 0) RETURN_IF_ERROR(spool());
  ThenSource chunks(download, all, spool);
  if (state.path.empty()) return Write(main, main_path, chunks, precision, options);

  ASSIGN_OR_RETURN(const std::filesystem::path state_path, Resolve(state.path));
  if (state_path == main_path) return InvalidArgument("--optimizer-state needs a file of its own");
  ASSIGN_OR_RETURN(const std::filesystem::path partial, Resolve(state_path.native() + ".partial"));
  std::error_code error;
  if (std::filesystem::exists(partial, error)) {
    return AlreadyExists(Quoted(partial), " is left from an export that was cut off; use it as ",
                         "the state if `import` refuses the pair, and otherwise remove it");
  }

  const auto write_state = [&] { return Write(state, partial, chunks, precision); };
  const size_t count = TotalChunks(main.manifest);
  if (count == 0) RETURN_IF_ERROR(write_state());
  ThenSource values(chunks, count, write_state);
  if (absl::Status written = Write(main, main_path, values, precision, options); !written.ok()) {
    std::filesystem::remove(partial, error);
    return written;
  }
  std::filesystem::permissions(partial, std::filesystem::status(main_path, error).permissions(),
                               error);
  std::filesystem::rename(partial, state_path, error);
  if (error) return Unavailable("cannot rename ", Quoted(partial), ": ", error.message());
  return storage::SyncFolder(state_path.parent_path());
}

// Makes `precision` a tensor's own type, which an import of the file will then keep.
void Retype(v1::Tensor& tensor, storage::Precision precision) {
  if (tensor.dtype() != v1::DTYPE_F32 || tensor.file_dtype() == storage::kComplexType) return;
  const bool full = precision == storage::Precision::kFull;
  tensor.set_file_dtype(full ? "" : std::string(storage::ElementTypeOf(FloatType(precision)).name));
}

// Divides what the server sends between the files. The second target has no path if the optimizer's
// state needs no file of its own.
std::pair<Target, Target> PlanFiles(const v1::Update::Header& header, const Arguments& arguments,
                                    bool burn) {
  Target main{.path = arguments.file};
  Target state{.path = arguments.state_file};
  if (state.path.empty() && burn && !arguments.weights_only &&
      std::ranges::any_of(header.tensors(), IsState)) {
    state.path = CompanionOf(main.path);
  }
  for (v1::Tensor tensor : header.tensors()) {
    if (IsState(tensor) && arguments.weights_only) continue;
    tensor.clear_cuts();
    if (arguments.weights_only && arguments.precision) Retype(tensor, *arguments.precision);
    // A count of steps belongs in the same file as the optimizer state that it describes. A table's
    // state is always in the model's file.
    const bool apart = !state.path.empty() && !IsState(tensor) && !IsTableSpec(tensor);
    if (apart) ClearProgress(tensor);
    if (arguments.weights_only) KeepOnlyWeights(tensor);
    Target& home = IsState(tensor) && !state.path.empty() ? state : main;
    *home.manifest.add_tensors() = std::move(tensor);
  }
  *main.manifest.mutable_attachments() = header.attachments();
  if (arguments.weights_only) {
    main.manifest.mutable_job()->set_structure(header.job().structure());
    *main.manifest.mutable_job()->mutable_metadata() = header.job().metadata();
  } else {
    *main.manifest.mutable_job() = header.job();
  }
  if (storage::IsPublished(main.manifest))
    main.manifest.mutable_job()->set_step(header.version().step());
  state.manifest.mutable_job()->set_step(header.version().step());
  // The state's file needs the hyperparameters too, since a slot's meaning may depend on them.
  *state.manifest.mutable_job()->mutable_hyperparameters() = header.job().hyperparameters();
  // A shared id makes an import look for the state's file, and refuse that of another export.
  if (!state.manifest.tensors().empty()) {
    state.manifest.set_request_id(RandomId());
    main.manifest.set_request_id(state.manifest.request_id());
  }
  return {std::move(main), std::move(state)};
}

// Asking for rows also brings all the optimizer state. So an export of weights first asks without
// them, and starts again with them only if the model has tables.
absl::StatusOr<std::unique_ptr<Download>> StartExport(const Connection& connection,
                                                      v1::PullRequest& request, Device& device,
                                                      Wait& wait) {
  ASSIGN_OR_RETURN(auto download, Download::Start(connection, request, device, wait));
  if (request.rows() || std::ranges::none_of(download->header().tensors(), IsTableSpec))
    return download;
  download.reset();
  request.set_rows(true);
  return Download::Start(connection, request, device, wait);
}

bool HasState(const stored::Manifest& manifest) {
  return std::ranges::any_of(manifest.tensors(), [](const v1::Tensor& tensor) {
    return IsState(tensor) || !tensor.table().slots().empty();
  });
}

void WarnOfUnknownTypes(const stored::Manifest& manifest) {
  for (const v1::Tensor& tensor : manifest.tensors()) {
    if (tensor.role() != v1::ROLE_PUBLISHED) continue;
    const std::string written = storage::DescribePublished(tensor).ListedType();
    if (written == tensor.file_dtype()) continue;
    Warn(absl::StrCat("tensor ", Quoted(tensor.name()), " is of type ", Quoted(tensor.file_dtype()),
                      ", which files lack, so its bits are written as ", written));
  }
}

// An export of a diverged model helps to find what overflowed, but it cannot serve as a backup.
absl::Status WarnIfDiverged(const Client& client, const std::string& model) {
  ASSIGN_OR_RETURN(const ServerStatus status, client.Status(model));
  if (std::ranges::any_of(status.models, &ModelStatus::diverged)) {
    Warn(absl::StrCat("model ", Quoted(model), " has diverged, and `import` refuses values that ",
                      "are not finite; for a backup, give --checkpoint"));
  }
  return absl::OkStatus();
}

}  // namespace

Output Export(const Client& client, const Arguments& arguments) {
  ASSIGN_OR_RETURN(const storage::FileFormat format, FormatOf(arguments.file));
  RETURN_IF_ERROR(CheckTargets(arguments));
  RETURN_IF_ERROR(CheckName("model", arguments.model));
  RETURN_IF_ERROR(CheckName("checkpoint", arguments.checkpoint));
  if (!arguments.table.empty() || arguments.since) return ExportRows(client, arguments);
  if (arguments.checkpoint.empty()) RETURN_IF_ERROR(WarnIfDiverged(client, arguments.model));
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(client.address(), arguments.connect));
  v1::PullRequest request;
  request.set_model(arguments.model);
  request.set_checkpoint(arguments.checkpoint);
  request.set_optimizer_state(!arguments.weights_only);
  request.set_rows(!arguments.weights_only);
  request.set_job(true);
  request.mutable_contents()->set_everything(!arguments.weights_only);

  CpuDevice device;
  Wait wait = connection->StartWait();
  std::pair<Target, Target> files;
  absl::Status written;  // Only the server's failures are worth another try.
  RETURN_IF_ERROR(connection->Retry(wait, [&]() -> absl::Status {
    ASSIGN_OR_RETURN(const auto download, StartExport(*connection, request, device, wait));
    if (download->is_published() && !arguments.state_file.empty()) {
      return InvalidArgument("model ", Quoted(arguments.model), " is published, and has no ",
                             "optimizer; leave out --optimizer-state");
    }
    files = PlanFiles(download->header(), arguments, format != storage::FileFormat::kSafetensors);
    Progress chunks(*download, *download, "exporting",
                    FramedBytes(files.first.manifest) + FramedBytes(files.second.manifest));
    written = WriteAll(files.first, files.second, chunks, arguments);
    return chunks.failure();
  }));
  RETURN_IF_ERROR(written);

  const auto& [main, state] = files;
  WarnOfUnknownTypes(main.manifest);
  if (arguments.precision == storage::Precision::kHalf && !arguments.weights_only &&
      (HasState(main.manifest) || HasState(state.manifest))) {
    WarnOfHalfState();
  }
  return Report(
      absl::StrCat("exported ", storage::IsPublished(main.manifest) ? "version " : "step ",
                   state.manifest.job().step(), " of ", Quoted(arguments.model)),
      main.path, state.path.empty() ? "" : ", and its optimizer's state to " + Quoted(state.path));
}

}  // namespace stepwell::cli
