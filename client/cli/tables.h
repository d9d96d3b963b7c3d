// What the command line prints for people.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "stepwell/status.h"

namespace stepwell::cli {

using Row = std::vector<std::string>;

// The rows, which are all of one length, with their columns aligned.
std::string Align(const std::vector<Row>& rows);

// "203,530".
std::string WithCommas(uint64_t number);

// The server, and a row for each model.
std::string ServerTable(const std::string& address, const ServerStatus& server);

// One model, and a row for each worker.
std::string ModelTable(const ModelStatus& model, const std::vector<ShardStatus>& shards);

std::string CheckpointTable(const std::vector<CheckpointInfo>& checkpoints);

inline const char* DeviceWord(DeviceKind device) {
  return device == DeviceKind::kDisk ? "disk" : "cpu";
}

}  // namespace stepwell::cli
