#include "formats/models/conflicts.h"

#include <algorithm>
#include <map>
#include <string>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "formats/models/attachment_tensors.h"
#include "formats/models/checksums.h"
#include "tensor/chunks.h"

namespace stepwell::storage {
namespace {

using TensorsByName = std::map<std::string, const FileTensor*>;

absl::Status CheckCopy(const TensorsByName& tensors, const std::string& name,
                       const std::string& copy) {
  if (!tensors.contains(name) || !tensors.contains(copy)) return absl::OkStatus();
  const FileTensor& first = *tensors.at(name);
  const FileTensor& second = *tensors.at(copy);
  ASSIGN_OR_RETURN(const uint64_t first_sum, ChecksumOf(first));
  ASSIGN_OR_RETURN(const uint64_t second_sum, ChecksumOf(second));
  if (first.type == second.type && first.shape == second.shape && first_sum == second_sum) {
    return absl::OkStatus();
  }
  return InvalidArgument(Quoted(name), " and ", Quoted(copy), " are one tied weight, and their ",
                         "values differ; make them equal");
}

absl::Status CheckCopies(const Contents& contents, const stored::Manifest& manifest) {
  TensorsByName tensors;
  for (const FileTensor& tensor : contents.tensors) tensors[tensor.name] = &tensor;
  for (const v1::Tensor& spec : manifest.tensors()) {
    if (IsState(spec)) continue;
    if (!spec.shares().empty()) RETURN_IF_ERROR(CheckCopy(tensors, spec.shares(), spec.name()));
    for (const std::string& alias : spec.aliases()) {
      RETURN_IF_ERROR(CheckCopy(tensors, spec.name(), alias));
    }
  }
  for (const v1::Attachment& attachment : manifest.attachments()) {
    if (!IsWeight(attachment)) continue;
    for (const std::string& alias : attachment.aliases()) {
      RETURN_IF_ERROR(CheckCopy(tensors, attachment.name(), alias));
    }
  }
  return absl::OkStatus();
}

// Which of `passes` looks at an id. It spreads ids that are in any regular pattern.
uint64_t PassOf(int64_t id, uint64_t passes) {
  return (static_cast<uint64_t>(id) * 0x9e3779b97f4a7c15 >> 32) % passes;
}

// Adds to `seen` those of `column` that are for this pass.
absl::Status NoteIds(const FileTensor& column, uint64_t pass, uint64_t passes,
                     absl::flat_hash_set<int64_t>& seen) {
  std::vector<int64_t> ids;
  for (size_t chunk = 0; chunk < ChunkCount(column.elements()); ++chunk) {
    ids.resize(ChunkElements(column.elements(), chunk));
    RETURN_IF_ERROR(column.Read(chunk * kChunkElements, std::as_writable_bytes(std::span(ids)),
                                ElementTypeOf(DType::kI64)));
    for (const int64_t id : ids) {
      if (PassOf(id, passes) != pass || seen.insert(id).second) continue;
      return InvalidArgument(Quoted(column.name), " repeats the id ", id,
                             "; keep one row for each id");
    }
  }
  return absl::OkStatus();
}

// The ids may be more than memory holds, so each pass over them remembers only a share.
absl::Status CheckDistinctIds(const TableColumns& table) {
  constexpr uint64_t kIdsInAPass = uint64_t{1} << 21;
  constexpr uint64_t kMostPasses = 64;  // Beyond which a pass takes more memory instead.
  const uint64_t count = table.rows.rows() + table.sightings.rows();
  const uint64_t passes = std::min(count / kIdsInAPass + 1, kMostPasses);
  for (uint64_t pass = 0; pass < passes; ++pass) {
    absl::flat_hash_set<int64_t> seen;
    for (const ColumnSet* columns : {&table.rows, &table.sightings}) {
      if (columns->integers.empty()) continue;
      RETURN_IF_ERROR(NoteIds(columns->integers.front(), pass, passes, seen));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status CheckNoConflicts(const Contents& contents, const FileRecord& record) {
  RETURN_IF_ERROR(CheckCopies(contents, record.manifest));
  for (const TableColumns& table : record.tables) {
    const std::string& name = record.manifest.tensors(static_cast<int>(table.index)).name();
    RETURN_IF_ERROR(Annotate(CheckDistinctIds(table), "table ", Quoted(name)));
  }
  return absl::OkStatus();
}

}  // namespace stepwell::storage
