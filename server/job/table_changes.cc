#include "server/job/table_changes.h"

#include <algorithm>
#include <set>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/known_fields.h"
#include "server/partition/row_query.h"

namespace stepwell::server {

absl::StatusOr<TableChanges> SelectTableChanges(const TableChanges& changes,
                                                const Replica::Summary& model, bool opening) {
  const TensorList& tensors = *model.tensors;
  TableChanges selected;
  std::set<uint32_t> seen;
  for (v1::TableChange change : changes) {
    RETURN_IF_ERROR(CheckKnown("a change to a table", change));
    if (opening && change.drop()) return InvalidArgument("opening a model drops no table");
    if (!tensors.Find(change.table()) && (opening || change.drop())) continue;
    ASSIGN_OR_RETURN(const uint32_t index, FindTable(tensors, change.table()));
    if (!seen.insert(index).second) {
      return InvalidArgument("table ", Quoted(change.table()), " is changed twice; change it once");
    }
    const v1::Table& own = tensors[index].table();
    if (std::max(change.admit_after(), 1U) == std::max(own.admit_after(), 1U)) {
      change.clear_admit_after();
    }
    if (change.expire_after() == own.expire_after()) change.clear_expire_after();
    if (change.cache_bytes() == own.cache_bytes()) change.clear_cache_bytes();
    if (change.max_rows() == own.max_rows()) change.clear_max_rows();
    // A table that did not fit in memory is on disk. That must not keep a worker from opening it.
    const auto place = std::ranges::lower_bound(tensors.tables(), index) - tensors.tables().begin();
    if (change.device() == tensors[index].device() &&
        (opening || change.device() == model.tables[place].device())) {
      change.clear_device();
    }
    if (change.drop() || change.has_admit_after() || change.has_expire_after() ||
        change.has_cache_bytes() || change.has_max_rows() || change.has_device()) {
      *selected.Add() = std::move(change);
    }
  }
  if (!selected.empty()) RETURN_IF_ERROR(tensors.Amended(selected).status());
  return selected;
}

}  // namespace stepwell::server
