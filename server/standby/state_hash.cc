#include "server/standby/state_hash.h"

#include <span>

#include "base/status_macros.h"
#include "server/tables/row_batch.h"
#include "storage/log/frame.h"
#include "tensor/chunks.h"

namespace stepwell::server {

absl::StatusOr<uint64_t> HashState(const PinnedTensors& state) {
  uint64_t hash = 0;
  for (const uint32_t index : state.included) {
    for (size_t left = ChunkCount(state.list->elements(index)); left > 0; --left) {
      ASSIGN_OR_RETURN(const BufferRef chunk, state.chunks->Next());
      hash = storage::Checksum(chunk->bytes(), hash);
    }
  }
  while (state.with_rows) {
    ASSIGN_OR_RETURN(const BufferRef buffer, state.chunks->NextRows());
    if (!buffer) break;
    ASSIGN_OR_RETURN(const RowBatch rows, RowBatch::Parse(buffer));
    for (size_t row = 0; row < rows.size(); ++row) {
      const uint64_t seed =
          storage::Checksum(std::as_bytes(rows.ids().subspan(row, 1)), rows.shape().table);
      hash += storage::Checksum(std::as_bytes(rows.row(row)), seed);
    }
  }
  return hash;
}

}  // namespace stepwell::server
