// The calls of ModelState that are about tables alone.

#include <utility>

#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/model/model_state.h"
#include "server/model/row_lookup.h"
#include "server/shard/fold_rows.h"

namespace stepwell::server {

absl::Status ModelState::CommitRows(StagedRows& rows, uint64_t bytes_at_once) {
  for (size_t next = 0; next < rows.size();) {
    std::vector<RowBatch> batches;
    for (uint64_t bytes = 0; next < rows.size() && bytes < bytes_at_once;) {
      ASSIGN_OR_RETURN(RowBatch batch, rows.Take(next++));
      bytes += batch.buffer()->size();
      batches.push_back(std::move(batch));
    }
    const std::vector<std::vector<RowBatch>> by_shard =
        SplitByShard(std::move(batches), context_.options.shards(), context_.workspace.device);

    peer::Order order;
    order.mutable_write_rows()->set_step(roster().step());
    ASSIGN_OR_RETURN(const Cluster::Reports votes, remote_.GiveWithRows(order, by_shard));
    stored::JournalEntry entry;
    entry.set_ticket(votes.ticket);
    *entry.mutable_rows_written() = order.write_rows();
    std::vector<BufferRef> own;
    for (const RowBatch& batch : by_shard.front()) own.push_back(batch.buffer());
    RETURN_IF_ERROR(Commit(entry, std::move(own)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Reading> ModelState::LookUp(const RowQuery& query, bool records) {
  const auto look_here = [&](std::span<const RowBatch> ids, v1::Rows::Form form) {
    return shard_.tables().LookUp(ids, form);
  };
  const auto ask_followers = [&](std::vector<peer::Order> orders,
                                 absl::FunctionRef<void()> meanwhile) {
    return remote_.GiveEach(std::move(orders), meanwhile);
  };
  return LookUpRows(query, records, {shard_.tensors(), version(), look_here, ask_followers},
                    context_);
}

std::vector<v1::TableStatus> ModelState::TableStatuses() const {
  std::vector<v1::TableStatus> tables = shard_.tables().Status();
  for (size_t index = 0; index < tables.size(); ++index) {
    v1::TableStatus& table = tables[index];
    const v1::Tensor& spec = tensors()[tensors().tables()[index]];
    table.set_name(spec.name());
    table.set_dim(DimOf(spec));
    table.set_device(spec.device());
    if (!remote_.empty()) table.add_shard_rows(table.rows());
    for (const std::vector<v1::TableStatus>& parts : remote_.tables()) {
      const v1::TableStatus part = index < parts.size() ? parts[index] : v1::TableStatus();
      table.add_shard_rows(part.rows());
      table.set_rows(table.rows() + part.rows());
      table.set_bytes(table.bytes() + part.bytes());
      table.set_memory_bytes(table.memory_bytes() + part.memory_bytes());
      table.set_cache_hits(table.cache_hits() + part.cache_hits());
      table.set_cache_misses(table.cache_misses() + part.cache_misses());
    }
  }
  return tables;
}

std::vector<uint64_t> ModelState::BytesByShard() const {
  std::vector<uint64_t> bytes = shard_bytes_;
  if (bytes.empty()) return bytes;
  const auto add = [&](size_t shard, const std::vector<v1::TableStatus>& parts) {
    for (const v1::TableStatus& part : parts) bytes[shard] += part.bytes();
  };
  add(0, shard_.tables().Status());
  for (size_t index = 0; index < remote_.tables().size(); ++index) {
    add(index + 1, remote_.tables()[index]);
  }
  return bytes;
}

}  // namespace stepwell::server
