#pragma once

#include <filesystem>

namespace stepwell::server {

// Takes from all other users their access to a data directory, and to what a server keeps in it.
// Call it once the directory is locked; what is made later is private by the umask.
//
// A directory that another user owns, as with a mounted volume, or one that is shared as /tmp is,
// keeps its mode, and then each thing in it is private by itself. Files that are not Stepwell's are
// left alone. It logs a warning if any of Stepwell's stays open to others.
void MakeDataPrivate(const std::filesystem::path& directory);

}  // namespace stepwell::server
