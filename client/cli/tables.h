// What the command line prints for people.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "stepwell/status.h"

namespace stepwell::cli {

using Row = std::vector<std::string>;

// `text`, quoted if it could otherwise steer the terminal.
std::string Shown(const std::string& text);

// The rows, which are all of one length, with their columns aligned.
std::string Align(const std::vector<Row>& rows);

// "203,530".
std::string WithCommas(uint64_t number);

// The server, and a row for each model.
std::string ServerTable(const std::string& address, const ServerStatus& server);

// One model, and a row for each worker.
std::string ModelTable(const ModelStatus& model, const std::vector<ShardStatus>& shards);

std::string CheckpointTable(const std::vector<CheckpointInfo>& checkpoints);
std::string BackupTable(const std::vector<BackupInfo>& backups);

inline const char* RoleWords(CopyRole role) {
  if (role == CopyRole::kPrimary) return "primary";
  return role == CopyRole::kInSync ? "in sync" : "catching up";
}

inline const char* DeviceWord(DeviceKind device) {
  return device == DeviceKind::kDisk ? "disk" : "cpu";
}

inline const char* RowTypeWord(RowType type) {
  if (type == RowType::kF32) return "f32";
  return type == RowType::kF16 ? "f16" : "bf16";
}

// The share of rows on disk that were found in the cache. Empty if none has been read.
std::optional<double> HitRate(const TableStatus& table);

}  // namespace stepwell::cli
