#include "client/cpp/table_scan.h"

#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "client/cpp/messages.h"

namespace stepwell {
inline namespace client {

absl::StatusOr<std::unique_ptr<TableScan>> TableScan::Start(const Connection& connection,
                                                            const Subject& subject,
                                                            const std::string& table,
                                                            const ScanOptions& options,
                                                            Wait& wait) {
  RETURN_IF_ERROR(CheckName("table", table));
  if (options.generation && !options.since) {
    return InvalidArgument("a scan's generation is that of its `since`; give both, or neither");
  }
  v1::PullRequest request = subject.NewPull();
  request.mutable_scan()->set_table(table);
  if (options.since) request.mutable_scan()->set_since(*options.since);
  request.mutable_scan()->set_generation(options.generation.value_or(0));

  auto scan = std::make_unique<TableScan>();
  ASSIGN_OR_RETURN(scan->download_, Download::Start(connection, request, scan->device_, wait));
  if (!HasTableShape(scan->table())) return BrokenProtocol("a scan does not describe its table");
  return scan;
}

absl::StatusOr<std::optional<RowSpan>> TableScan::Next() {
  ASSIGN_OR_RETURN(std::optional<Piece> piece, download_->ReadPiece());
  if (!piece) return std::nullopt;
  if (auto* const rows = std::get_if<RowSpan>(&*piece)) return std::move(*rows);
  return BrokenProtocol("a scan has more than rows");
}

}  // namespace client
}  // namespace stepwell
