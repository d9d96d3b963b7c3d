#include "client/cli/memlog_report.h"

#include <nlohmann/json.hpp>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "base/text.h"
#include "client/cli/tables.h"

namespace stepwell::cli {
namespace {

using formats::AllocatorSummary;
using formats::MemoryShare;

constexpr size_t kMostShares = 10;

std::string Lasting(int64_t micros) { return absl::FormatDuration(absl::Microseconds(micros)); }

std::string Counted(uint64_t count, const char* noun) {
  return absl::StrCat(WithCommas(count), " ", noun, count == 1 ? "" : "s");
}

std::string ShareTable(const std::vector<MemoryShare>& shares) {
  if (shares.empty()) return "";
  std::vector<Row> rows = {{"", "SIZE", "BUFFERS", "MADE BY"}};
  MemoryShare rest;
  for (const MemoryShare& share : shares) {
    if (rows.size() <= kMostShares) {
      rows.push_back({"", FormatBytes(share.bytes), WithCommas(share.buffers), share.maker});
    } else {
      rest.bytes += share.bytes;
      rest.buffers += share.buffers;
    }
  }
  if (rest.buffers > 0) {
    rows.push_back({"", FormatBytes(rest.bytes), WithCommas(rest.buffers),
                    absl::StrCat("(", shares.size() - kMostShares, " more)")});
  }
  return Align(rows);
}

std::string AllocatorReport(const AllocatorSummary& allocator, bool timed) {
  std::string text = absl::StrCat("\nallocator ", Quoted(allocator.name), ": ",
                                  Counted(allocator.allocations, "allocation"), ", ",
                                  FormatBytes(allocator.allocated_bytes), " in all\n");
  absl::StrAppend(&text, "peak: ", FormatBytes(allocator.peak_bytes), " (",
                  Counted(allocator.peak_bytes, "byte"), ")");
  if (timed) absl::StrAppend(&text, " at ", Lasting(allocator.peak_micros));
  absl::StrAppend(&text, ", reached by ", Quoted(allocator.peak_maker));
  if (!allocator.peak_step.empty()) {
    absl::StrAppend(&text, ", in or after ", Quoted(allocator.peak_step));
  }
  absl::StrAppend(&text, "\n", ShareTable(allocator.at_peak));
  absl::StrAppend(&text, "live at the end: ", FormatBytes(allocator.live_bytes), " in ",
                  Counted(allocator.live_buffers, "allocation"), "\n", ShareTable(allocator.live));
  absl::StrAppend(&text, "deferred: ", Counted(allocator.deferred, "free"));
  if (allocator.deferred > 0) {
    absl::StrAppend(&text, ", at most ", FormatBytes(allocator.deferred_peak_bytes), " at once, ",
                    WithCommas(allocator.deferred_pending), " still pending");
    if (timed) {
      absl::StrAppend(&text, "; ", Lasting(allocator.deferred_micros), " in all, the longest ",
                      Lasting(allocator.longest_deferred_micros));
    }
  }
  return text + "\n";
}

std::vector<std::string> Caveats(const formats::MemorySummary& summary,
                                 const formats::MemoryLogDamage& damage) {
  std::vector<std::string> caveats;
  const auto note = [&](uint64_t count, const char* noun, const std::string& what) {
    if (count > 0) caveats.push_back(absl::StrCat(Counted(count, noun), " ", what));
  };
  if (summary.events == 0) caveats.emplace_back("the log has no events");
  if (damage.cut_off) caveats.emplace_back("the last event is cut off, and is left out");
  note(damage.places, "damaged place", "could not be read, starting with " + damage.first);
  note(summary.dropped, "event", "dropped, so the figures are incomplete");
  note(summary.unmatched_frees, "free", "of memory whose allocation is not in the log");
  note(summary.untracked, "allocation", "left out for lack of an allocation_id");
  note(summary.reused_ids, "allocation", "took the id of a live one; is this several processes?");
  return caveats;
}

nlohmann::ordered_json SharesJson(const std::vector<MemoryShare>& shares) {
  auto list = nlohmann::ordered_json::array();
  for (const MemoryShare& share : shares) {
    list.push_back({{"maker", share.maker}, {"buffers", share.buffers}, {"bytes", share.bytes}});
  }
  return list;
}

}  // namespace

std::string MemoryReport(const formats::MemorySummary& summary,
                         const formats::MemoryLogDamage& damage) {
  std::string text =
      absl::StrCat(Counted(summary.events, "event"), ", ", Counted(summary.steps, "step"), ", ",
                   WithCommas(summary.dropped), " dropped",
                   summary.timed ? ", over " + Lasting(summary.micros) : "", "\n");
  for (const std::string& caveat : Caveats(summary, damage)) {
    absl::StrAppend(&text, "warning: ", Shown(caveat), "\n");
  }
  for (const AllocatorSummary& allocator : summary.allocators) {
    text += AllocatorReport(allocator, summary.timed);
  }
  return text;
}

std::string MemoryJson(const formats::MemorySummary& summary,
                       const formats::MemoryLogDamage& damage) {
  using nlohmann::ordered_json;
  const auto seconds = [&](int64_t micros) {
    return summary.timed ? ordered_json(static_cast<double>(micros) / 1e6) : ordered_json();
  };
  auto allocators = ordered_json::array();
  for (const AllocatorSummary& allocator : summary.allocators) {
    ordered_json entry;
    entry["name"] = allocator.name;
    entry["allocations"] = allocator.allocations;
    entry["allocated_bytes"] = allocator.allocated_bytes;
    entry["peak_bytes"] = allocator.peak_bytes;
    entry["peak_seconds"] = seconds(allocator.peak_micros);
    entry["peak_maker"] = allocator.peak_maker;
    entry["peak_step"] = allocator.peak_step;
    entry["at_peak"] = SharesJson(allocator.at_peak);
    entry["live_buffers"] = allocator.live_buffers;
    entry["live_bytes"] = allocator.live_bytes;
    entry["live"] = SharesJson(allocator.live);
    entry["deferred"] = allocator.deferred;
    entry["deferred_pending"] = allocator.deferred_pending;
    entry["deferred_peak_bytes"] = allocator.deferred_peak_bytes;
    entry["deferred_seconds"] = seconds(allocator.deferred_micros);
    entry["longest_deferred_seconds"] = seconds(allocator.longest_deferred_micros);
    allocators.push_back(std::move(entry));
  }
  ordered_json report;
  report["events"] = summary.events;
  report["steps"] = summary.steps;
  report["dropped"] = summary.dropped;
  report["seconds"] = seconds(summary.micros);
  report["warnings"] = Caveats(summary, damage);
  report["allocators"] = std::move(allocators);
  return report.dump(2, ' ', true, ordered_json::error_handler_t::replace) + "\n";
}

}  // namespace stepwell::cli
