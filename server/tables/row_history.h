#pragma once

#include <cstdint>
#include <vector>

#include "server/tables/lifetime.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// Which rows of a table were live at earlier steps, as far back as a feed may start. Where it has
// dropped detail to save memory, it errs towards calling a row live. Not thread-safe.
class RowHistory {
 public:
  RowHistory(int64_t earliest, const v1::Table& options);

  // The earliest step that it knows of.
  int64_t earliest() const { return earliest_; }
  // `step` must not be before earliest().
  Lifetime At(int64_t step) const;

  // The table has had these options since `step`, which never falls.
  void Note(int64_t step, const v1::Table& options);
  void ForgetBefore(int64_t step);

  void Save(stored::TableState& state) const;
  void Load(const stored::TableState& state);

 private:
  int64_t earliest_;
  std::vector<stored::TableState::Rule> rules_;  // Oldest first, and never none.
};

}  // namespace stepwell::server
