#include <algorithm>

#include "base/errors.h"
#include "base/random_id.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/file_pieces.h"
#include "client/cli/files.h"
#include "client/cli/import_files.h"
#include "client/cli/progress.h"
#include "client/cpp/copy.h"
#include "client/cpp/messages.h"
#include "formats/models/attachment_tensors.h"
#include "formats/models/originals.h"
#include "tensor/cpu_device.h"

namespace stepwell::cli {
namespace {

bool HasHalfState(const storage::FileRecord& record) {
  for (int index = 0; index < record.manifest.tensors_size(); ++index) {
    const bool half = record.values[index].type.floating == DType::kF16;
    if (half && IsState(record.manifest.tensors(index))) return true;
  }
  return std::ranges::any_of(record.tables, [](const storage::TableColumns& table) {
    return table.rows.floats.size() > 1 && table.rows.floats.back().type.floating == DType::kF16;
  });
}

void WarnOfLosses(const storage::FileRecord& record) {
  if (HasHalfState(record)) WarnOfHalfState();
  if (std::ranges::any_of(record.manifest.attachments(), [](const v1::Attachment& each) {
        return storage::IsOriginal(each) && each.dtype() == "F64";
      })) {
    Warn("the file has float64 values, which workers get and train as float32");
  }
}

absl::Status CheckNames(const stored::Manifest& manifest) {
  for (const v1::Tensor& tensor : manifest.tensors()) {
    RETURN_IF_ERROR(CheckName("tensor", tensor.name()));
    RETURN_IF_ERROR(CheckName("id", tensor.id()));
  }
  for (const v1::Attachment& attachment : manifest.attachments()) {
    RETURN_IF_ERROR(CheckName("tensor", attachment.name()));
  }
  return absl::OkStatus();
}

std::string DescribeImport(const ImportFiles& files, const std::string& model) {
  const stored::Manifest& manifest = files.record.manifest;
  const size_t slots = std::ranges::count_if(manifest.tensors(), IsState);
  const size_t tables = files.record.tables.size();
  const size_t weights = std::ranges::count_if(manifest.attachments(), storage::IsWeight) -
                         std::ranges::count_if(manifest.attachments(), storage::IsOriginal);
  return absl::StrCat(
      "imported ", manifest.tensors_size() - slots - tables + weights, " tensors",
      tables > 0 ? absl::StrCat(" and ", tables, tables == 1 ? " table" : " tables") : "",
      slots > 0 || HasRowState(files.record.tables) ? " with optimizer state" : "",
      slots > 0 && !files.state_file.empty() ? " from " + Quoted(files.state_file) : "", " as ",
      Quoted(model), ", at step ", manifest.job().step(), "\n");
}

}  // namespace

Output Import(const Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(CheckName("model", arguments.model));
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(client.address(), arguments.connect));
  ASSIGN_OR_RETURN(const ImportFiles files, LoadImportFiles(arguments));
  const stored::Manifest& manifest = files.record.manifest;
  RETURN_IF_ERROR(CheckNames(manifest));

  v1::ImportRequest request;
  request.set_model(arguments.model);
  request.set_request_id(RandomId());
  *request.mutable_job() = manifest.job();
  *request.mutable_tensors() = manifest.tensors();
  *request.mutable_attachments() = manifest.attachments();
  MoveToDevice(arguments.device, request);

  CpuDevice device;
  Wait wait = connection->StartWait();
  absl::Status read;  // Only the server's failures are worth another try.
  RETURN_IF_ERROR(connection->Retry(wait, [&] {
    FilePieces pieces(files.record, device);
    Progress chunks(pieces, pieces, "importing", FramedBytes(manifest) + pieces.row_bytes());
    const absl::Status sent = SendImport(*connection, request, chunks, chunks, wait.deadline);
    read = chunks.failure();
    return read.ok() ? sent : absl::OkStatus();
  }));
  RETURN_IF_ERROR(Annotate(read, "cannot read ", Quoted(arguments.file)));

  WarnOfLosses(files.record);
  return DescribeImport(files, arguments.model);
}

}  // namespace stepwell::cli
