#include "server/tables/row_update.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/optim/gradient_kernels.h"

namespace stepwell::server {
namespace {

using Intent = RowMap::Intent;
constexpr uint32_t kNoSlot = RowMap::kNoSlot;

// Rows are stepped in a chunk this large, which stays in the CPU's nearest cache.
constexpr size_t kElementsAtOnce = 1024;
constexpr size_t kRowsAhead = 8;
constexpr size_t kHeadsAhead = 24;

float CountIn(const Record& sighting) {
  float count = 0;
  std::memcpy(&count, sighting.columns(), sizeof(count));
  return count;
}

void SetCount(RowMap& sightings, uint32_t slot, float count, int64_t touched) {
  sightings.SetHead(slot, touched, touched);
  std::memcpy(sightings[slot].columns(), &count, sizeof(count));
}

float* ColumnOf(optim::Chunk& chunk, size_t column) {
  return (column == 0 ? chunk.values : chunk.state.slots[column - 1].values)->as<float>().data();
}

}  // namespace

absl::StatusOr<RowStep> RowStep::Plan(TableRows& table, const v1::Tensor& spec, RowBatch gradients,
                                      int64_t now, const Lifetime& lifetime, RowAges* ages) {
  RowStep plan(table, spec, std::move(gradients), now + 1, lifetime);
  const std::span<const int64_t> ids = plan.gradients_.ids();
  ASSIGN_OR_RETURN(plan.slots_, table.rows.Acquire(ids, Intent::kWrite));
  plan.fates_.resize(ids.size(), Fate::kLive);
  for (uint32_t place = 0; place < ids.size(); ++place) {
    if (place + kHeadsAhead < ids.size()) {
      table.rows[plan.slots_[place + kHeadsAhead]].Prefetch(sizeof(Record));
    }
    const Record& record = table.rows[plan.slots_[place]];
    if (!lifetime.Keeps(record)) plan.strangers_.push_back({.place = place});
    if (ages != nullptr) ages->Remove(record.id, record.touched);
  }
  RETURN_IF_ERROR(plan.MeetStrangers());
  for (size_t place = 0; ages != nullptr && place < ids.size(); ++place) {
    if (plan.fates_[place] == Fate::kNotAdmitted) continue;
    ages->Add(ids[place], lifetime.Surviving(ids[place], plan.step_));
  }
  return plan;
}

absl::Status RowStep::MeetStrangers() {
  if (strangers_.empty()) return absl::OkStatus();
  std::vector<int64_t> ids;
  ids.reserve(strangers_.size());
  for (const Stranger& stranger : strangers_) ids.push_back(gradients_.ids()[stranger.place]);
  const uint32_t admit_after = spec_->table().admit_after();
  // Counts may be left from a time when the table asked for more.
  const Intent counting = admit_after > 1 ? Intent::kWrite : Intent::kWriteIfPresent;
  ASSIGN_OR_RETURN(const auto sightings, table_->sightings.Acquire(ids, counting));
  ASSIGN_OR_RETURN(const auto departures, table_->departed.Acquire(ids, Intent::kWriteIfPresent));
  for (size_t i = 0; i < ids.size(); ++i) {
    Stranger& stranger = strangers_[i];
    stranger.sighting = sightings[i];
    stranger.departure = departures[i];
    if (sightings[i] != kNoSlot && lifetime_.Keeps(table_->sightings[sightings[i]])) {
      stranger.sightings += CountIn(table_->sightings[sightings[i]]);
    }
    const bool enough = stranger.sightings >= static_cast<float>(admit_after);
    fates_[stranger.place] = enough ? Fate::kNew : Fate::kNotAdmitted;
  }
  return absl::OkStatus();
}

void RowStep::Admit() {
  for (const Stranger& stranger : strangers_) {
    const int64_t touched = lifetime_.Surviving(gradients_.ids()[stranger.place], step_);
    if (fates_[stranger.place] == Fate::kNotAdmitted) {
      SetCount(table_->sightings, stranger.sighting, stranger.sightings, touched);
      continue;
    }
    table_->rows.SetHead(slots_[stranger.place], touched, step_);
    if (stranger.sighting != kNoSlot) table_->sightings.Erase(stranger.sighting);
    if (stranger.departure != kNoSlot) table_->departed.Erase(stranger.departure);
  }
}

optim::Chunk RowStep::NewChunk(size_t rows) const {
  const auto allocate = [&](size_t width) {
    return table_->space.device.Allocate(rows * width * sizeof(float), {.operation = "rows"});
  };
  optim::Chunk chunk{.values = allocate(table_->dim), .state = {.row_width = table_->dim}};
  for (const v1::Table::Slot& slot : spec_->table().slots()) {
    chunk.state.slots.push_back({.name = slot.name(), .values = allocate(slot.width())});
  }
  return chunk;
}

bool RowStep::Step(RowStepper stepper) const {
  std::vector<uint32_t> admitted;
  admitted.reserve(fates_.size());
  for (uint32_t place = 0; place < fates_.size(); ++place) {
    if (fates_[place] != Fate::kNotAdmitted) admitted.push_back(place);
  }
  const size_t most = std::max<size_t>(1, kElementsAtOnce / table_->dim);
  optim::Chunk chunk;
  bool finite = true;
  for (size_t first = 0; first < admitted.size(); first += most) {
    const size_t count = std::min(most, admitted.size() - first);
    if (first == 0 || count < most) chunk = NewChunk(count);
    finite &= StepSome(std::span(admitted).subspan(first), count, chunk, stepper);
  }
  return finite;
}

// Steps the first `count` of the rows at `places`, for which `chunk` has room.
bool RowStep::StepSome(std::span<const uint32_t> places, size_t count, optim::Chunk& chunk,
                       RowStepper stepper) const {
  const RowMap& rows = table_->rows;
  const std::span<const RowLayout::Column> columns = table_->layout.columns();
  const size_t dim = table_->dim;
  std::vector<float> scratch;
  for (size_t i = 0; i < count; ++i) {
    if (i + kRowsAhead < places.size()) {
      rows[slots_[places[i + kRowsAhead]]].Prefetch(rows.pages().record_bytes());
    }
    Record& record = rows[slots_[places[i]]];
    if (fates_[places[i]] == Fate::kNew) {
      scratch.resize(dim + table_->initial_state.size());
      table_->FillInitial(record.id, scratch);
      table_->layout.Write(scratch, record.columns());
    }
    for (size_t c = 0; c < columns.size(); ++c) {
      columns[c].Read(record.columns(), ColumnOf(chunk, c) + i * columns[c].width);
    }
  }

  std::span<const float> gradients = gradients_.floats().subspan(places[0] * dim, count * dim);
  if (places[count - 1] - places[0] >= count) {  // Some in between are not admitted.
    scratch.resize(count * dim);
    for (size_t i = 0; i < count; ++i) {
      std::copy_n(gradients_.row(places[i]).data(), dim, &scratch[i * dim]);
    }
    gradients = scratch;
  }
  bool finite = stepper(table_->index, chunk, gradients);

  for (size_t i = 0; i < count; ++i) {
    Record& record = rows[slots_[places[i]]];
    record.touched = lifetime_.Surviving(record.id, step_);
    record.changed = step_;
    for (size_t c = 0; c < columns.size(); ++c) {
      const std::span<float> floats(ColumnOf(chunk, c) + i * columns[c].width, columns[c].width);
      if (columns[c].dtype != DType::kF32) {
        const uint64_t noise = MixBits(table_->initializer.Noise(record.id, step_) + c);
        finite &= optim::RoundStochastically(floats, columns[c].dtype, noise);
      }
      columns[c].Write(floats.data(), record.columns());
    }
  }
  return finite;
}

int64_t RowWrite::Touched(size_t place, const Setting& setting) const {
  if (batch_.shape().form == v1::Rows::FORM_IDS) return kNeverTouched;
  const int64_t latest = std::max(setting.now, setting.lifetime.end);
  const int64_t touched =
      batch_.steps().empty() ? setting.now : std::min(batch_.steps()[place], latest);
  if (touched < setting.oldest_unexpired) return kNeverTouched;
  return setting.lifetime.Surviving(batch_.ids()[place], touched);
}

absl::StatusOr<RowWrite> RowWrite::Plan(TableRows& table, RowBatch batch, Setting& setting) {
  RowWrite plan(table, std::move(batch));
  const std::span<const int64_t> ids = plan.batch_.ids();
  const v1::Rows::Form form = plan.batch_.shape().form;
  if (form == v1::Rows::FORM_SIGHTINGS) {
    ASSIGN_OR_RETURN(plan.sightings_, table.sightings.Acquire(ids, Intent::kWrite));
    return plan;
  }
  const Intent intent = form == v1::Rows::FORM_IDS ? Intent::kWriteIfPresent : Intent::kWrite;
  ASSIGN_OR_RETURN(plan.slots_, table.rows.Acquire(ids, intent));
  ASSIGN_OR_RETURN(plan.sightings_, table.sightings.Acquire(ids, Intent::kWriteIfPresent));

  std::vector<int64_t> leaving;
  for (size_t place = 0; place < ids.size(); ++place) {
    if (plan.slots_[place] == kNoSlot) continue;
    const int64_t touched = plan.Touched(place, setting);
    if (touched == kNeverTouched) leaving.push_back(ids[place]);
    if (setting.ages == nullptr) continue;
    const int64_t stored = table.rows[plan.slots_[place]].touched;
    int64_t& latest = setting.touched.try_emplace(ids[place], stored).first->second;
    setting.ages->Remove(ids[place], std::exchange(latest, touched));
    setting.ages->Add(ids[place], touched);
  }
  // Deleting rows is how a full table gets room, so it must not depend on having some.
  setting.lost_departures |= !table.departed.Acquire(leaving, Intent::kWrite).ok();
  ASSIGN_OR_RETURN(plan.departures_, table.departed.Acquire(ids, Intent::kWriteIfPresent));
  return plan;
}

void RowWrite::Apply(const Setting& setting) const {
  const v1::Rows::Form form = batch_.shape().form;
  std::vector<float> floats(table_->dim);
  floats.insert(floats.end(), table_->initial_state.begin(), table_->initial_state.end());
  for (size_t place = 0; place < batch_.size(); ++place) {
    const int64_t touched = Touched(place, setting);
    if (form == v1::Rows::FORM_SIGHTINGS) {
      SetCount(table_->sightings, sightings_[place], batch_.row(place).front(), touched);
      continue;
    }
    if (sightings_[place] != kNoSlot) table_->sightings.Erase(sightings_[place]);
    const uint32_t slot = slots_[place];
    const uint32_t departure = departures_[place];
    if (touched != kNeverTouched) {
      table_->rows.SetHead(slot, touched, setting.changed);
      std::copy_n(batch_.row(place).data(), batch_.shape().width, floats.data());
      table_->layout.Write(floats, table_->rows[slot].columns());
      if (departure != kNoSlot) table_->departed.Erase(departure);
    } else if (slot != kNoSlot && table_->rows[slot].exists()) {
      Record head = table_->rows[slot];
      if (setting.lifetime.Keeps(head)) head = {.changed = setting.changed};
      if (departure != kNoSlot) table_->departed.SetHead(departure, head.touched, head.changed);
      table_->rows.Erase(slot);
    }
  }
}

}  // namespace stepwell::server
