#include "client/cli/file_rows.h"

#include <algorithm>
#include <utility>

#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/frame_codec.h"

namespace stepwell::cli {

FileRows::FileRows(const stored::Manifest& manifest,
                   const std::vector<storage::TableColumns>& tables)
    : manifest_(manifest) {
  for (const storage::TableColumns& table : tables) {
    const auto add = [&](const storage::ColumnSet& columns, v1::Rows::Form form) {
      const auto width = static_cast<uint32_t>(columns.width());
      runs_.push_back({&columns, {.index = table.index, .form = form, .width = width}});
    };
    add(table.rows, table.rows.has_steps() ? v1::Rows::FORM_RECORDS : v1::Rows::FORM_VALUES);
    add(table.sightings, v1::Rows::FORM_SIGHTINGS);
  }
}

uint64_t FileRows::bytes() const {
  uint64_t sum = 0;
  for (const Run& run : runs_) sum += run.columns->rows() * run.kind.RowBytes();
  return sum;
}

absl::StatusOr<std::optional<RowSpan>> FileRows::ReadRows() {
  for (; run_ < runs_.size(); ++run_, row_ = 0) {
    const Run& run = runs_[run_];
    if (row_ == run.columns->rows()) continue;
    const std::string& table = manifest_.tensors(static_cast<int>(run.kind.index)).name();
    RETURN_IF_ERROR(Annotate(Read(run), "table ", Quoted(table)));
    RowSpan rows = run.kind;
    rows.ids = held_.ids;
    rows.steps = held_.steps;
    rows.floats = held_.floats;
    return rows;
  }
  return std::nullopt;
}

absl::Status FileRows::Read(const Run& run) {
  const uint64_t count =
      std::clamp<uint64_t>(kFrameBytes / run.kind.RowBytes(), 1, run.columns->rows() - row_);
  RETURN_IF_ERROR(storage::ReadColumns(*run.columns, row_, count, held_));
  row_ += count;
  // The server would take a step of -1 as an order to delete the row.
  const uint64_t latest = manifest_.job().step();
  for (size_t row = 0; row < held_.steps.size(); ++row) {
    if (held_.steps[row] < 0 || std::cmp_greater(held_.steps[row], latest)) {
      return StateLost("row ", held_.ids[row], " was last touched at step ", held_.steps[row],
                       ", and the file is of step ", latest);
    }
  }
  return absl::OkStatus();
}

}  // namespace stepwell::cli
