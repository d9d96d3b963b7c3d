#include "client/cpp/table_messages.h"

#include <algorithm>
#include <optional>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "client/cpp/messages.h"

namespace stepwell {
inline namespace client {
namespace {

v1::DType DTypeOfRows(RowType type) {
  if (type == RowType::kF32) return v1::DTYPE_F32;
  return type == RowType::kF16 ? v1::DTYPE_F16 : v1::DTYPE_BF16;
}

RowType RowTypeOf(v1::DType dtype) {
  if (dtype == v1::DTYPE_F16) return RowType::kF16;
  return dtype == v1::DTYPE_BF16 ? RowType::kBF16 : RowType::kF32;
}

std::optional<uint64_t> UnlessZero(uint64_t value) {
  return value == 0 ? std::nullopt : std::optional(value);
}

absl::Status CheckTableOption(const std::string& table, const char* option,
                              std::optional<uint64_t> value, bool removed = false) {
  if (value && removed) {
    return InvalidArgument("table ", Quoted(table), " is to have its ", option,
                           " both set and removed; ask for one of the two");
  }
  if (value != 0U) return absl::OkStatus();
  return InvalidArgument("table ", Quoted(table), " was given 0 for ", option,
                         "; it must be at least 1");
}

}  // namespace

absl::StatusOr<v1::TableChange> ChangeOf(const std::string& name, const TableChanges& changes) {
  RETURN_IF_ERROR(CheckName("table", name));
  RETURN_IF_ERROR(CheckTableOption(name, "admit_after", changes.admit_after));
  RETURN_IF_ERROR(
      CheckTableOption(name, "expire_after", changes.expire_after, changes.remove_expire_after));
  RETURN_IF_ERROR(
      CheckTableOption(name, "cache_bytes", changes.cache_bytes, changes.remove_cache_bytes));
  RETURN_IF_ERROR(CheckTableOption(name, "max_rows", changes.max_rows, changes.remove_max_rows));

  v1::TableChange change;
  change.set_table(name);
  if (changes.admit_after) change.set_admit_after(*changes.admit_after);
  if (changes.expire_after || changes.remove_expire_after) {
    change.set_expire_after(changes.expire_after.value_or(0));
  }
  if (changes.cache_bytes || changes.remove_cache_bytes) {
    change.set_cache_bytes(changes.cache_bytes.value_or(0));
  }
  if (changes.max_rows || changes.remove_max_rows) {
    change.set_max_rows(changes.max_rows.value_or(0));
  }
  if (changes.device) change.set_device(ToMessage(*changes.device));
  return change;
}

absl::StatusOr<v1::TableChange> ChangeOnOpening(const std::string& name, const Table& table,
                                                DeviceKind device) {
  TableChanges changes = {.expire_after = table.expire_after,
                          .cache_bytes = table.cache_bytes,
                          .max_rows = table.max_rows,
                          .device = table.device};
  if (table.admit_after != 1) changes.admit_after = table.admit_after;
  if (!table.device && device != DeviceKind::kCpu) changes.device = device;
  return ChangeOf(name, changes);
}

absl::StatusOr<v1::Tensor> SpecOf(const std::string& name, const Table& table, DeviceKind device) {
  ASSIGN_OR_RETURN(const v1::TableChange given, ChangeOnOpening(name, table, device));
  RETURN_IF_ERROR(CheckTableOption(name, "dim", table.dim));
  v1::Tensor spec;
  spec.set_name(name);
  spec.add_shape(0);
  spec.add_shape(table.dim);
  spec.set_role(v1::ROLE_TABLE);
  spec.set_device(ToMessage(table.device.value_or(device)));
  v1::Table& options = *spec.mutable_table();
  if (table.init) {
    options.mutable_init()->set_std(table.init->std);
    options.mutable_init()->set_seed(table.init->seed);
  }
  options.set_dtype(DTypeOfRows(table.dtype));
  options.set_admit_after(given.admit_after());
  options.set_expire_after(given.expire_after());
  options.set_cache_bytes(given.cache_bytes());
  options.set_max_rows(given.max_rows());
  return spec;
}

TableStatus FromMessage(const v1::TableStatus& status) {
  return {.name = status.name(),
          .dim = status.dim(),
          .device = status.device() == v1::DEVICE_DISK ? DeviceKind::kDisk : DeviceKind::kCpu,
          .rows = status.rows(),
          .bytes = status.bytes(),
          .memory_bytes = status.memory_bytes(),
          .cache_hits = status.cache_hits(),
          .cache_misses = status.cache_misses(),
          .shard_rows = {status.shard_rows().begin(), status.shard_rows().end()},
          .dtype = RowTypeOf(status.dtype()),
          .max_rows = UnlessZero(status.max_rows()),
          .admit_after = std::max(status.admit_after(), 1U),
          .expire_after = UnlessZero(status.expire_after()),
          .earliest_since = status.earliest_since(),
          .evictions = status.evictions()};
}

}  // namespace client
}  // namespace stepwell
