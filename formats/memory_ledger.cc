#include "formats/memory_ledger.h"

#include <algorithm>
#include <functional>
#include <utility>

namespace stepwell::formats {
namespace {

class Shares {
 public:
  void Add(const std::string& maker, uint64_t bytes) {
    MemoryShare& share = by_maker_[maker];
    ++share.buffers;
    share.bytes += bytes;
  }

  std::vector<MemoryShare> LargestFirst() const {
    std::vector<MemoryShare> shares;
    shares.reserve(by_maker_.size());
    for (const auto& [maker, share] : by_maker_) shares.emplace_back(share).maker = maker;
    std::ranges::stable_sort(shares, std::greater(), &MemoryShare::bytes);
    return shares;
  }

 private:
  std::map<std::string, MemoryShare> by_maker_;
};

uint64_t AtLeastZero(int64_t number) { return std::max<int64_t>(number, 0); }

}  // namespace

MemoryLedger::Effect MemoryLedger::Add(const MemoryEvent& event) {
  if (event.time_micros() > 0) {
    if (!std::exchange(totals_.timed, true)) start_micros_ = event.time_micros();
    totals_.micros = std::max(totals_.micros, event.time_micros() - start_micros_);
  }
  if (!event.has_dropped()) ++totals_.events;

  Effect effect;
  if (event.has_step()) {
    ++totals_.steps;
    latest_step_ = event.step().step_id();
    handles_[latest_step_] = event.step().handle();
  } else if (event.has_tensor_allocation()) {
    const auto& made = event.tensor_allocation();
    effect = AllocateTensor(made.tensor(), made.step_id(), made.kernel_name());
  } else if (event.has_raw_allocation()) {
    const auto& made = event.raw_allocation();
    effect = Allocate(made.allocator_name(), made.allocation_id(), made.step_id(),
                      {made.operation(), AtLeastZero(made.num_bytes()), made.ptr()});
  } else if (event.has_tensor_deallocation()) {
    const auto& freed = event.tensor_deallocation();
    effect = Free(freed.allocator_name(), freed.allocation_id(), /*deferred=*/false);
  } else if (event.has_raw_deallocation()) {
    const auto& freed = event.raw_deallocation();
    effect = Free(freed.allocator_name(), freed.allocation_id(), freed.deferred());
  } else if (event.has_tensor_output()) {
    effect = NoteOutput(event.tensor_output());
  }
  totals_.dropped += event.dropped();
  effect.micros = totals_.micros;
  return effect;
}

MemoryLedger::Effect MemoryLedger::Allocate(const std::string& allocator, int64_t id, int64_t step,
                                            Allocation allocation) {
  if (id == 0) {
    ++totals_.untracked;
    return {};
  }
  auto& [name, account] = *accounts_.try_emplace(allocator).first;
  if (const auto known = account.live.find(id); known != account.live.end()) {
    // TensorFlow logs some tensors twice: when they are made, and when a kernel takes them.
    if (known->second.address == allocation.address && known->second.bytes == allocation.bytes) {
      if (known->second.serial == account.peak_serial) account.totals.peak_maker = allocation.maker;
      known->second.maker = std::move(allocation.maker);
      return {};
    }
    ++totals_.reused_ids;
    Free(allocator, id, /*deferred=*/false);
  }

  AllocatorSummary& totals = account.totals;
  allocation.serial = totals_.events;
  ++totals.allocations;
  totals.allocated_bytes += allocation.bytes;
  account.level.bytes += allocation.bytes;
  if (account.level.bytes > totals.peak_bytes) {
    totals.peak_bytes = account.level.bytes;
    totals.peak_micros = totals_.micros;
    totals.peak_maker = allocation.maker;
    totals.peak_step = handles_[handles_.contains(step) ? step : latest_step_];
    account.peak_serial = allocation.serial;
    account.freed_since_peak.clear();
  }
  account.live.emplace(id, std::move(allocation));
  return {.allocator = &name, .level = account.level};
}

MemoryLedger::Effect MemoryLedger::Free(const std::string& allocator, int64_t id, bool deferred) {
  const auto entry = accounts_.find(allocator);
  if (entry == accounts_.end() || !entry->second.live.contains(id)) {
    if (id != 0 && !deferred) ++totals_.unmatched_frees;
    return {};
  }
  auto& [name, account] = *entry;
  AllocatorSummary& totals = account.totals;
  Allocation& allocation = account.live.at(id);
  if (deferred) {
    if (allocation.deferred_since) return {};
    allocation.deferred_since = totals_.micros;
    ++totals.deferred;
    account.level.deferred_bytes += allocation.bytes;
    totals.deferred_peak_bytes = std::max(totals.deferred_peak_bytes, account.level.deferred_bytes);
    return {.allocator = &name, .level = account.level};
  }

  account.level.bytes -= allocation.bytes;
  if (allocation.deferred_since) {
    const int64_t waited = totals_.micros - *allocation.deferred_since;
    account.level.deferred_bytes -= allocation.bytes;
    totals.deferred_micros += std::min(waited, INT64_MAX - totals.deferred_micros);
    totals.longest_deferred_micros = std::max(totals.longest_deferred_micros, waited);
  }
  const Effect effect{.allocator = &name,
                      .level = account.level,
                      .deferred_since = allocation.deferred_since,
                      .freed_bytes = allocation.bytes};
  if (allocation.serial <= account.peak_serial) {
    account.freed_since_peak.push_back(std::move(allocation));
  }
  account.live.erase(id);
  return effect;
}

MemoryLedger::Effect MemoryLedger::AllocateTensor(const tensorflow::TensorDescription& tensor,
                                                  int64_t step, const std::string& maker) {
  const tensorflow::AllocationDescription& buffer = tensor.allocation_description();
  const uint64_t bytes = AtLeastZero(std::max(buffer.allocated_bytes(), buffer.requested_bytes()));
  return Allocate(buffer.allocator_name(), buffer.allocation_id(), step,
                  {maker, bytes, buffer.ptr()});
}

// A buffer whose maker is unknown goes by the first kernel that outputs it. TensorFlow logs no
// allocation at all for some results of eager operations, which then count from here.
MemoryLedger::Effect MemoryLedger::NoteOutput(const tensorflow::MemoryLogTensorOutput& output) {
  const tensorflow::AllocationDescription& buffer = output.tensor().allocation_description();
  if (buffer.allocation_id() == 0) return {};
  Account& account = accounts_[buffer.allocator_name()];
  const auto known = account.live.find(buffer.allocation_id());
  if (known == account.live.end()) {
    return AllocateTensor(output.tensor(), output.step_id(), output.kernel_name());
  }
  if (known->second.maker.starts_with("Unknown")) {
    known->second.maker = output.kernel_name();
    if (known->second.serial == account.peak_serial)
      account.totals.peak_maker = output.kernel_name();
  }
  return {};
}

MemorySummary MemoryLedger::Summarize() const {
  MemorySummary summary = totals_;
  for (const auto& [name, account] : accounts_) {
    AllocatorSummary& totals = summary.allocators.emplace_back(account.totals);
    Shares at_peak;
    Shares live;
    for (const Allocation& freed : account.freed_since_peak) at_peak.Add(freed.maker, freed.bytes);
    for (const auto& [id, allocation] : account.live) {
      live.Add(allocation.maker, allocation.bytes);
      if (allocation.serial <= account.peak_serial) at_peak.Add(allocation.maker, allocation.bytes);
      if (allocation.deferred_since) ++totals.deferred_pending;
    }
    totals.name = name;
    totals.live_buffers = account.live.size();
    totals.live_bytes = account.level.bytes;
    totals.at_peak = at_peak.LargestFirst();
    totals.live = live.LargestFirst();
  }
  return summary;
}

}  // namespace stepwell::formats
