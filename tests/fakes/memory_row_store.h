#pragma once

#include <memory>

#include "storage/row_store.h"

namespace stepwell::storage {

// Keeps its rows on the heap.
std::unique_ptr<RowStore> NewMemoryRowStore();

}  // namespace stepwell::storage
