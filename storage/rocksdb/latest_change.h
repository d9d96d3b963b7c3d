// Each file of rows notes the latest step at which one changed, so that a feed can pass it over.

#pragma once

#include <rocksdb/table_properties.h>

#include <cstdint>
#include <memory>

namespace stepwell::storage {

std::shared_ptr<rocksdb::TablePropertiesCollectorFactory> NoteLatestChanges();

// The highest int64 for a file that erases a row, since it hides versions in other files.
int64_t LatestChangeIn(const rocksdb::TableProperties& file);

}  // namespace stepwell::storage
