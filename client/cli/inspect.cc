#include <algorithm>
#include <nlohmann/json.hpp>

#include "absl/strings/str_join.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cli/files.h"
#include "client/cli/tables.h"
#include "formats/models/attachment_tensors.h"
#include "formats/models/naming.h"

namespace stepwell::cli {

namespace {

// Appends a file's tables to the JSON `list`, and returns the same facts as text.
std::string ListTables(const storage::FileRecord& record, nlohmann::ordered_json& list) {
  std::vector<Row> rows = {{"TABLE", "DIM", "DEVICE", "ROWS", "OPTIMIZER"}};
  for (const storage::TableColumns& columns : record.tables) {
    const v1::Tensor& spec = record.manifest.tensors(static_cast<int>(columns.index));
    const char* const device =
        DeviceWord(spec.device() == v1::DEVICE_DISK ? DeviceKind::kDisk : DeviceKind::kCpu);
    list.push_back({{"name", spec.name()},
                    {"dim", spec.shape(1)},
                    {"device", device},
                    {"rows", columns.rows.rows()},
                    {"sightings", columns.sightings.rows()},
                    {"optimizer", spec.table().optimizer()}});
    if (columns.deleted) list.back()["deleted"] = columns.deleted->elements();
    rows.push_back({spec.name(), std::to_string(spec.shape(1)), device,
                    WithCommas(columns.rows.rows()), spec.table().optimizer()});
  }
  return record.tables.empty() ? "" : "\n" + Align(rows);
}

// As ListTables, for the attachments. The text has only those that are not weights, since their
// tensors' names say nothing.
std::string ListAttachments(const storage::FileRecord& record, nlohmann::ordered_json& list) {
  std::vector<Row> rows = {{"ATTACHMENT", "WORKER", "SIZE", "TENSOR"}};
  for (int index = 0; index < record.manifest.attachments_size(); ++index) {
    const v1::Attachment& attachment = record.manifest.attachments(index);
    if (!storage::HasContents(attachment)) continue;
    const std::string& tensor = record.attachments[index].name;
    list.push_back({{"name", attachment.name()},
                    {"worker", attachment.worker()},
                    {"hidden", attachment.hidden()},
                    {"bytes", attachment.size()},
                    {"tensor", tensor}});
    if (storage::IsWeight(attachment)) continue;
    rows.push_back(
        {attachment.name(), attachment.worker(), FormatBytes(attachment.size()), tensor});
  }
  return rows.size() == 1 ? "" : "\n" + Align(rows);
}

}  // namespace

Output Inspect(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const LoadedFile file, LoadFile(arguments.file, arguments.edited));
  const auto& [contents, record] = file;

  nlohmann::ordered_json tensors = nlohmann::json::array();
  std::vector<Row> rows = {{"NAME", "DTYPE", "SHAPE"}};
  uint64_t bytes = 0;
  for (const storage::FileTensor& tensor : contents.tensors) {
    tensors.push_back(
        {{"name", tensor.name}, {"dtype", tensor.ListedType()}, {"shape", tensor.ListedShape()}});
    if (!tensor.id.empty()) tensors.back()["id"] = tensor.id;
    rows.push_back({tensor.name, tensor.ListedType(),
                    absl::StrCat("[", absl::StrJoin(tensor.ListedShape(), ", "), "]")});
    bytes += tensor.bytes();
  }
  const char* const format = FormatName(contents.format);
  const bool has_state =
      std::ranges::any_of(record.manifest.tensors(), IsState) || HasRowState(record.tables);
  nlohmann::ordered_json tables = nlohmann::json::array();
  const std::string tables_text = ListTables(record, tables);
  nlohmann::ordered_json attachments = nlohmann::json::array();
  const std::string attachments_text = ListAttachments(record, attachments);
  const uint64_t step =
      record.scan ? record.scan->step : record.version.value_or(record.manifest.job().step());
  const bool verified = !record.manifest.checksums().empty() && !arguments.edited;
  if (arguments.json) {
    nlohmann::ordered_json all = {{"format", format},    {"bytes", bytes},
                                  {"global_step", step}, {"optimizer_state", has_state},
                                  {"tables", tables},    {"attachments", attachments},
                                  {"tensors", tensors},  {"verified", verified}};
    if (record.scan) all["generation"] = record.scan->generation;
    if (record.scan && record.scan->since) all["since"] = *record.scan->since;
    return all.dump(2, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
  }
  std::vector<Row> facts = {
      {"format", format},
      {"tensors", absl::StrCat(tensors.size(), " (", FormatBytes(bytes), ")")},
      {"optimizer state", has_state ? "yes" : "no"},
      {"checksums", verified           ? "match"
                    : arguments.edited ? "not checked"
                                       : "none"}};
  if (step > 0) facts.push_back({record.version ? "version" : "step", std::to_string(step)});
  if (const auto& scan = record.scan) {
    facts.push_back({"generation", std::to_string(scan->generation)});
    if (scan->since) facts.push_back({"since step", std::to_string(*scan->since)});
  }
  return Align(facts) + tables_text + attachments_text +
         (tensors.empty() ? "" : "\n" + Align(rows));
}

}  // namespace stepwell::cli
