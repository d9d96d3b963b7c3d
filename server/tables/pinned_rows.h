#pragma once

#include <memory>
#include <vector>

#include "server/tables/row_pin.h"
#include "tensor/chunks.h"

namespace stepwell::server {

// `chunks`, followed by the rows of `pins`, whose leases it renews as it is read. `chunks` may be
// null if only rows will be asked for.
std::unique_ptr<ChunkSource> RowsAfter(std::unique_ptr<ChunkSource> chunks,
                                       std::vector<std::shared_ptr<RowPin>> pins);

}  // namespace stepwell::server
