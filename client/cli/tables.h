// What the command line prints for people.

#pragma once

#include <string>
#include <vector>

#include "stepwell/status.h"

namespace stepwell::cli {

// The server, and a row for each model.
std::string ServerTable(const std::string& address, const ServerStatus& server);

// One model, and a row for each worker.
std::string ModelTable(const ModelStatus& model, const std::vector<ShardStatus>& shards);

std::string CheckpointTable(const std::vector<CheckpointInfo>& checkpoints);

}  // namespace stepwell::cli
