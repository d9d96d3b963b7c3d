// Each file of rows notes the latest step at which one changed, so that a feed can pass it over.

#pragma once

#include <rocksdb/table_properties.h>

#include <cstdint>
#include <memory>

namespace stepwell::storage {

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> NoteLatestChanges();

// The latest step at which a row in `file` changed. It is the highest int64 if that is unknown, or
// if the file erases a row, since such a file hides versions in other files and must never be
// skipped.
int64_t LatestChangeIn(const rocksdb::TableProperties& file);

}  // namespace stepwell::storage
