#include "server/tables/table.h"

#include <algorithm>
#include <utility>

#include "base/copy.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"

namespace stepwell::server {
namespace {

using Intent = RowMap::Intent;

// Rows are stepped in a chunk this large, which stays in the CPU's nearest caches.
constexpr size_t kElementsAtOnce = 2048;
constexpr size_t kRowsAhead = 8;

RowMap::Options MapOptions(uint32_t index, const v1::Tensor& spec, v1::Rows::Form form) {
  // Counts are a tenth of a cache that has both.
  const uint64_t cache = spec.table().cache_bytes();
  const uint64_t for_counts = spec.table().admit_after() > 1 ? (cache + 9) / 10 : 0;
  return {.store = 2 * index + (form == v1::Rows::FORM_SIGHTINGS ? 1 : 0),
          .shape = {index, form, WidthOf(spec, form)},
          .on_disk = spec.device() == v1::DEVICE_DISK,
          .cache_bytes = form == v1::Rows::FORM_SIGHTINGS
                             ? for_counts
                             : std::max(cache - for_counts, std::min<uint64_t>(cache, 1))};
}

// Calls `copy(floats, chunk_floats, count)` for each part of a record and of row `index` of
// `chunk`.
template <typename Copy>
void ForEachPart(Record& record, optim::Chunk& chunk, size_t index, size_t rows, Copy copy) {
  float* floats = record.floats();
  const auto part = [&](const BufferRef& buffer) {
    const size_t width = buffer->as<float>().size() / rows;
    copy(floats, buffer->as<float>().data() + index * width, width);
    floats += width;
  };
  part(chunk.values);
  for (const optim::Slot& slot : chunk.state.slots) part(slot.values);
}

}  // namespace

Table::Table(RowSpace& space, uint32_t index, const v1::Tensor& spec)
    : space_(space),
      index_(index),
      spec_(spec),
      description_(Describe(spec)),
      dim_(DimOf(spec)),
      initializer_(spec),
      rows_(space, MapOptions(index, spec, v1::Rows::FORM_RECORDS)),
      sightings_(space, MapOptions(index, spec, v1::Rows::FORM_SIGHTINGS)) {
  for (const v1::Table::Slot& slot : spec.table().slots()) {
    initial_state_.insert(initial_state_.end(), slot.width(), slot.initial_value());
  }
  if (counts_sightings()) maps_.push_back(&sightings_);
}

int64_t Table::OldestLive(int64_t now) const {
  const uint64_t life = spec_.table().expire_after();
  return life == 0 || std::cmp_greater(life, now) ? 0 : now - static_cast<int64_t>(life) + 1;
}

absl::Status Table::CheckFits(const RowBatch& batch) const {
  if (batch.shape().width == WidthOf(spec_, batch.shape().form)) return absl::OkStatus();
  return StateLost("a batch of rows has the wrong width");
}

absl::Status Table::Sweep(size_t count, int64_t now) {
  for (RowMap* map : maps_) {
    map->ReleaseAll();
    if (OldestLive(now) > 0) RETURN_IF_ERROR(map->Sweep(count, OldestLive(now)));
  }
  return absl::OkStatus();
}

absl::StatusOr<Table::Held> Table::PrepareStep(RowBatch batch, int64_t now) {
  RETURN_IF_ERROR(CheckFits(batch));
  if (batch.shape().form != v1::Rows::FORM_VALUES) return StateLost("a step has no gradients");
  Held held{.batch = std::move(batch)};
  ASSIGN_OR_RETURN(held.slots, rows_.Acquire(held.batch.ids(), Intent::kWrite));
  if (!counts_sightings()) return held;
  std::vector<int64_t> strangers;
  for (const uint32_t slot : held.slots) {
    if (!rows_[slot].IsLive(OldestLive(now))) strangers.push_back(rows_[slot].id);
  }
  ASSIGN_OR_RETURN(held.sightings, sightings_.Acquire(strangers, Intent::kWrite));
  return held;
}

absl::StatusOr<Table::Held> Table::PrepareWrite(RowBatch batch) {
  RETURN_IF_ERROR(CheckFits(batch));
  Held held{.batch = std::move(batch)};
  const bool counts = held.batch.shape().form == v1::Rows::FORM_SIGHTINGS;
  if (!counts) {
    ASSIGN_OR_RETURN(held.slots, rows_.Acquire(held.batch.ids(), Intent::kWrite));
  }
  if (counts_sightings()) {
    ASSIGN_OR_RETURN(held.sightings, sightings_.Acquire(held.batch.ids(), Intent::kWrite));
  }
  return held;
}

// Counts a sighting, and returns whether it is the one that admits the row.
bool Table::Sight(uint32_t slot, int64_t now) {
  Record& record = sightings_[slot];
  float& count = *record.floats();
  count = record.IsLive(OldestLive(now)) ? count + 1 : 1;
  const bool enough = count >= static_cast<float>(spec_.table().admit_after());
  sightings_.Touch(slot, enough ? kNeverTouched : now + 1);
  return enough;
}

void Table::Admit(Held& held, int64_t now) {
  const int64_t oldest = OldestLive(now);
  auto sighting = held.sightings.begin();
  held.admitted.reserve(held.slots.size());
  for (size_t i = 0; i < held.slots.size(); ++i) {
    if (i + 2 * kRowsAhead < held.slots.size()) {
      rows_.pages().Prefetch(held.slots[i + 2 * kRowsAhead], sizeof(Record));
    }
    const bool live = rows_[held.slots[i]].IsLive(oldest);
    const bool admitted = live || !counts_sightings() || Sight(*sighting++, now);
    rows_.Touch(held.slots[i], admitted ? now + 1 : kNeverTouched);
    if (!admitted) continue;
    held.admitted.push_back(i);
    held.fresh.push_back(!live);
  }
}

optim::Chunk Table::NewChunk(size_t rows) const {
  const auto allocate = [&](size_t width) {
    return space_.device.Allocate(rows * width * sizeof(float), {.operation = "rows"});
  };
  optim::Chunk chunk{.values = allocate(dim_), .state = {.row_width = dim_}};
  for (const v1::Table::Slot& slot : spec_.table().slots()) {
    chunk.state.slots.push_back({.name = slot.name(), .values = allocate(slot.width())});
  }
  return chunk;
}

bool Table::Step(const Held& held, Stepper stepper) const {
  const size_t total = held.admitted.size();
  const size_t most = std::max<size_t>(1, kElementsAtOnce / dim_);
  const auto slot = [&](size_t i) { return held.slots[held.admitted[i]]; };
  optim::Chunk chunk;
  std::vector<float> gradients;
  bool finite = true;
  for (size_t first = 0; first < total; first += most) {
    const size_t count = std::min(most, total - first);
    if (first == 0 || count < most) chunk = NewChunk(count);
    gradients.resize(count * dim_);
    for (size_t i = first; i < first + count; ++i) {
      if (i + kRowsAhead < total) {
        rows_.pages().Prefetch(slot(i + kRowsAhead), rows_.pages().record_bytes());
      }
      Record& record = rows_[slot(i)];
      if (held.fresh[i]) {
        initializer_.Fill(record.id, {record.floats(), dim_});
        CopyBlock(initial_state_, record.floats() + dim_);
      }
      ForEachPart(record, chunk, i - first, count,
                  [](float* own, float* gathered, size_t n) { std::copy_n(own, n, gathered); });
      std::ranges::copy(held.batch.row(held.admitted[i]), &gradients[(i - first) * dim_]);
    }
    finite &= stepper(chunk, gradients);
    for (size_t i = first; i < first + count; ++i) {
      ForEachPart(rows_[slot(i)], chunk, i - first, count,
                  [](float* own, float* stepped, size_t n) { std::copy_n(stepped, n, own); });
    }
  }
  return finite;
}

void Table::Write(const Held& held, int64_t now) {
  const RowBatch& batch = held.batch;
  const v1::Rows::Form form = batch.shape().form;
  const bool counts = form == v1::Rows::FORM_SIGHTINGS;
  RowMap& map = counts ? sightings_ : rows_;
  const std::vector<uint32_t>& slots = counts ? held.sightings : held.slots;
  for (size_t i = 0; i < slots.size(); ++i) {
    const int64_t given = form == v1::Rows::FORM_IDS ? kNeverTouched : now;
    map.Touch(slots[i], HasSteps(form) ? std::clamp(batch.steps()[i], kNeverTouched, now) : given);
    float* const state = std::ranges::copy(batch.row(i), map[slots[i]].floats()).out;
    if (form == v1::Rows::FORM_VALUES) std::ranges::copy(initial_state_, state);
  }
  if (counts) return;
  for (const uint32_t slot : held.sightings) sightings_.Touch(slot, kNeverTouched);
}

absl::Status Table::LookUp(std::span<const RowBatch> ids, v1::Rows::Form form, int64_t now,
                           std::vector<RowBatch>& found) {
  RowBatch::Shape shape{index_, form, WidthOf(spec_, form)};
  while (!ids.empty()) {
    // Batches are held together, so that their misses are read together and none evicts another.
    std::vector<int64_t> together;
    std::vector<size_t> starts;
    do {
      starts.push_back(together.size());
      together.insert(together.end(), ids.front().ids().begin(), ids.front().ids().end());
      shape.count = ids.front().size();
      found.emplace_back(space_.device, shape);
      std::ranges::copy(ids.front().ids(), found.back().ids().begin());
      ids = ids.subspan(1);
    } while (!ids.empty() && together.size() + ids.front().size() <= rows_.room());

    if (on_disk()) rows_.ReleaseAll();
    ASSIGN_OR_RETURN(const std::vector<uint32_t> slots, rows_.Acquire(together, Intent::kRead));
    const std::span<const RowBatch> batches = std::span(found).last(starts.size());
    space_.for_each(batches.size(), [&](size_t i) {
      Gather(std::span(slots).subspan(starts[i], batches[i].size()), OldestLive(now), batches[i]);
    });
  }
  return absl::OkStatus();
}

// Fills a batch that has its ids, whose rows are held in `slots`.
void Table::Gather(std::span<const uint32_t> slots, int64_t oldest, const RowBatch& found) const {
  for (size_t i = 0; i < slots.size(); ++i) {
    const std::span<float> row = found.row(i);
    if (i + kRowsAhead < slots.size() && slots[i + kRowsAhead] != RowMap::kNoSlot) {
      rows_.pages().Prefetch(slots[i + kRowsAhead], sizeof(Record) + row.size_bytes());
    }
    const bool live = slots[i] != RowMap::kNoSlot && rows_[slots[i]].IsLive(oldest);
    if (live) {
      std::copy_n(rows_[slots[i]].floats(), row.size(), row.begin());
    } else {
      initializer_.Fill(found.ids()[i], row.first(dim_));
      std::copy_n(initial_state_.begin(), row.size() - dim_, row.subspan(dim_).begin());
    }
    if (!found.steps().empty()) found.steps()[i] = live ? rows_[slots[i]].touched : kNeverTouched;
  }
}

v1::TableStatus Table::Status() const {
  v1::TableStatus status;
  status.set_rows(rows_.size());
  status.set_bytes(rows_.bytes() + sightings_.bytes());
  status.set_memory_bytes(rows_.memory_bytes() + sightings_.memory_bytes());
  status.set_cache_hits(rows_.hits());
  status.set_cache_misses(rows_.misses());
  return status;
}

}  // namespace stepwell::server
