#include "server/commit/row_lookup.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/row_hash.h"

namespace stepwell::server {
namespace {

using RowsByShard = std::vector<std::vector<RowBatch>>;

// Each request yields about a chunk of rows, and a follower's answer to them all has to fit in a
// message.
constexpr size_t kRequestsAtOnce = 32;

absl::StatusOr<RowsByShard> AskShards(std::span<const RowRequest> some, v1::Rows::Form form,
                                      const RowSource& source, Context& context) {
  Device& device = context.workspace.device;
  std::vector<RowBatch> batches;
  for (const RowRequest& request : some) {
    const auto count = static_cast<uint32_t>(request.ids.size());
    batches.emplace_back(device, RowBatch::Shape{request.table, v1::Rows::FORM_IDS, 0, count});
    CopyBlock(request.ids, batches.back().ids().data());
  }
  const RowsByShard ids = SplitByShard(std::move(batches), context.options.shards(), device);
  std::vector<peer::Request> requests(ids.size() - 1);
  for (size_t shard = 1; shard < ids.size(); ++shard) {
    peer::Request::LookUp& look_up = *requests[shard - 1].mutable_look_up();
    look_up.set_records(form == v1::Rows::FORM_RECORDS);
    for (const RowBatch& batch : ids[shard]) {
      look_up.add_ids(batch.buffer()->bytes().data(), batch.buffer()->size());
    }
  }
  RowsOr own;
  ASSIGN_OR_RETURN(const Cluster::Responses responses,
                   source.ask_followers(std::move(requests), [&](uint64_t /*ticket*/) {
                     own = source.look_here(RequestsFor(ids.front()));
                   }));
  RowsByShard found;
  ASSIGN_OR_RETURN(found.emplace_back(), std::move(own));
  for (const peer::Response& response : responses.by_follower) {
    ASSIGN_OR_RETURN(found.emplace_back(), RowBatch::Copy(device, response.rows()));
  }
  return found;
}

// Undoes SplitByShard: puts the shards' rows for batch `index` back in the order of its `ids`.
absl::StatusOr<RowBatch> Interleave(std::span<const int64_t> ids, const RowsByShard& by_shard,
                                    size_t index, Device& device) {
  RowBatch::Shape shape = by_shard.front()[index].shape();
  shape.count = ids.size();
  const RowBatch rows(device, shape);
  std::vector<size_t> taken(by_shard.size());
  for (size_t i = 0; i < ids.size(); ++i) {
    const size_t shard = ShardOfRow(ids[i], by_shard.size());
    const RowBatch* part = index < by_shard[shard].size() ? &by_shard[shard][index] : nullptr;
    if (part == nullptr || part->shape().row_bytes() != shape.row_bytes() ||
        part->shape().form != shape.form || taken[shard] == part->size()) {
      return StateLost("shard ", shard, " has other tables than the lead");
    }
    rows.CopyRow(i, *part, taken[shard]++);
  }
  return rows;
}

}  // namespace

RowsOr LookUpRows(const ResolvedQuery& query, const RowSource& source, Context& context) {
  if (context.options.alone()) return source.look_here(query.requests);
  std::vector<RowBatch> found;
  for (std::span<const RowRequest> rest = query.requests; !rest.empty();) {
    const auto some = rest.first(std::min(rest.size(), kRequestsAtOnce));
    rest = rest.subspan(some.size());
    ASSIGN_OR_RETURN(const RowsByShard answers, AskShards(some, query.form, source, context));
    for (size_t index = 0; index < some.size(); ++index) {
      ASSIGN_OR_RETURN(RowBatch rows,
                       Interleave(some[index].ids, answers, index, context.workspace.device));
      found.push_back(std::move(rows));
    }
  }
  return found;
}

std::vector<RowRequest> RequestsFor(std::span<const RowBatch> ids) {
  std::vector<RowRequest> requests;
  requests.reserve(ids.size());
  for (const RowBatch& batch : ids) requests.push_back({batch.shape().table, batch.ids()});
  return requests;
}

}  // namespace stepwell::server
