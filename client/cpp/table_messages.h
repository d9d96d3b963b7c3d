// Between the client's structs for tables and the protocol's messages.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "stepwell/status.h"
#include "stepwell/tables.h"
#include "stepwell/v1/service.pb.h"

namespace stepwell {
inline namespace client {

// These three refuse an option of 0, which the server would take for its default.

// A table to create. It is on `device` unless it names its own.
absl::StatusOr<v1::Tensor> SpecOf(const std::string& name, const Table& table, DeviceKind device);
absl::StatusOr<v1::TableChange> ChangeOf(const std::string& name, const TableChanges& changes);
// What opening a model with `table` does to a table that it has: the options that are not at their
// defaults replace that one's.
absl::StatusOr<v1::TableChange> ChangeOnOpening(const std::string& name, const Table& table,
                                                DeviceKind device);

TableStatus FromMessage(const v1::TableStatus& status);

}  // namespace client
}  // namespace stepwell
