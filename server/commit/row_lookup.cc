#include "server/commit/row_lookup.h"

#include <utility>

#include "base/status_macros.h"

namespace stepwell::server {

absl::StatusOr<Reading> LookUpRows(const RowQuery& query, bool records, const RowSource& source,
                                   Context& context) {
  const v1::Rows::Form form = FormOfLookUp(records);
  const auto ask = [&](const RowsByShard& ids) -> absl::StatusOr<RowsByShard> {
    std::vector<peer::Request> requests(ids.size() - 1);
    for (size_t shard = 1; shard < ids.size(); ++shard) {
      peer::Request::LookUp& look_up = *requests[shard - 1].mutable_look_up();
      look_up.set_records(records);
      for (const RowBatch& batch : ids[shard]) {
        look_up.add_ids(batch.buffer()->bytes().data(), batch.buffer()->size());
      }
    }
    RowsOr own;
    ASSIGN_OR_RETURN(const Cluster::Responses responses,
                     source.ask_followers(std::move(requests), [&](uint64_t /*ticket*/) {
                       own = source.look_here(ids.front(), form);
                     }));
    RowsByShard found;
    ASSIGN_OR_RETURN(found.emplace_back(), std::move(own));
    for (const peer::Response& response : responses.by_follower) {
      ASSIGN_OR_RETURN(found.emplace_back(),
                       RowBatch::Copy(context.workspace.device, response.rows()));
    }
    return found;
  };

  ASSIGN_OR_RETURN(PinnedTensors rows, query.Answer(source.tensors, form, context.options.shards(),
                                                    context.workspace, ask));
  return RowReading(std::move(rows), source.version);
}

}  // namespace stepwell::server
