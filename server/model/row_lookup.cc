#include "server/model/row_lookup.h"

#include <utility>

#include "base/status_macros.h"

namespace stepwell::server {

absl::StatusOr<Reading> LookUpRows(const RowQuery& query, bool records, const RowSource& source,
                                   Context& context) {
  using ByShard = std::vector<std::vector<RowBatch>>;
  const v1::Rows::Form form = records ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES;
  const auto ask = [&](const ByShard& ids) -> absl::StatusOr<ByShard> {
    std::vector<peer::Order> orders(ids.size() - 1);
    for (size_t shard = 1; shard < ids.size(); ++shard) {
      peer::Order::LookUp& look_up = *orders[shard - 1].mutable_look_up();
      look_up.set_records(records);
      for (const RowBatch& batch : ids[shard]) {
        look_up.add_ids(batch.buffer()->bytes().data(), batch.buffer()->size());
      }
    }
    RowsOr own;
    ASSIGN_OR_RETURN(const Cluster::Reports reports, source.ask_followers(std::move(orders), [&] {
      own = source.look_here(ids.front(), form);
    }));
    ByShard found;
    ASSIGN_OR_RETURN(found.emplace_back(), std::move(own));
    for (const peer::Report& report : reports.by_follower) {
      ASSIGN_OR_RETURN(found.emplace_back(),
                       RowBatch::Copy(context.workspace.device, report.rows()));
    }
    return found;
  };

  Reading reading;
  ASSIGN_OR_RETURN(reading.tensors, query.Answer(source.tensors, form, context.options.shards(),
                                                 context.workspace, ask));
  *reading.header.mutable_version() = source.version;
  reading.header.set_first_tensor(source.tensors->size());
  return reading;
}

}  // namespace stepwell::server
