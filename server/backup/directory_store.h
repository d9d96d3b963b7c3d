#pragma once

#include <filesystem>
#include <memory>

#include "server/backup/object_store.h"

namespace stepwell::server {

// Keeps each object as a file that is private to the user. The first Put makes the directory.
std::unique_ptr<ObjectStore> NewDirectoryStore(std::filesystem::path directory,
                                               const absl::Notification& cancelled);

}  // namespace stepwell::server
