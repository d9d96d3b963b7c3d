#include <gtest/gtest.h>

#include <sstream>
#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_replace.h"
#include "base/errors.h"
#include "formats/memory_ledger.h"
#include "formats/memory_reader.h"
#include "formats/memory_timeline.h"
#include "formats/tfrecord.h"
#include "tests/support/status_matchers.h"

namespace stepwell::formats {
namespace {

using testing::FailsWith;
using ::testing::HasSubstr;

constexpr const char* kDeferredLine =
    R"(__LOG_MEMORY__ MemoryLogRawDeallocation { step_id: 7 operation: "push" allocation_id: 42 )"
    R"(allocator_name: "cpu" deferred: true })";

MemoryEvent Parsed(const std::string& line) {
  return ParseMemoryLine(line).value().value_or(MemoryEvent());
}

std::string Hex(const std::string& payload) {
  std::string record;
  AppendTfRecord(payload, record);
  return absl::BytesToHexString(record);
}

absl::StatusOr<MemoryLogDamage> ReadInto(MemoryLedger& ledger, const std::string& bytes) {
  std::istringstream in(bytes);
  return ReadMemoryLog(in, [&](const MemoryEvent& event) { ledger.Add(event); });
}

std::string Made(int second, const char* maker, int id, int bytes) {
  return absl::StrCat("I0000 00:00:", second,
                      ".0 1 f.cc:1] __LOG_MEMORY__ MemoryLogRawAllocation { ", "operation: '",
                      maker, "' num_bytes: ", bytes, " allocation_id: ", id, " }\n");
}

std::string Freed(int second, int id, bool deferred = false) {
  return absl::StrCat("I0000 00:00:", second,
                      ".0 1 f.cc:1] __LOG_MEMORY__ MemoryLogRawDeallocation ",
                      "{ allocation_id: ", id, deferred ? " deferred: true" : "", " }\n");
}

TEST(TfRecord, MatchesKnownVectors) {
  EXPECT_EQ(MaskedCrc32c("123456789"), 0xc78ab0e5);
  EXPECT_EQ(Hex(""), "000000000000000029039807d8ea82a2");
  EXPECT_EQ(Hex(Parsed(kDeferredLine).raw_deallocation().SerializeAsString()),
            "11000000000000009d6db52e0807120470757368182a2203637075280127689a26");
}

TEST(MemoryLines, AreWrittenAsTheyAreRead) {
  for (const char* text :
       {kDeferredLine, "__LOG_MEMORY_DROPPED__ 12",
        R"(__LOG_MEMORY__ MemoryLogStep { step_id: 1 handle: "a\n} __LOG_MEMORY__ \"b\"" })",
        R"(__LOG_MEMORY__ MemoryLogTensorAllocation { step_id: -6 kernel_name: "w" tensor { )"
        R"(dtype: DT_FLOAT shape { dim { size: 4 } } allocation_description { requested_bytes: 16 )"
        R"(allocated_bytes: 64 allocator_name: "cpu" allocation_id: 43 } } })"}) {
    const std::string line = absl::StrCat("2023-06-26 20:36:51.766400: I stepwell] ", text);
    EXPECT_EQ(Parsed(line).time_micros(), 1687811811766400);
    std::string written;
    AppendMemoryEvent(Parsed(line), MemoryFormat::kLines, written);
    EXPECT_EQ(written, line + "\n");
  }
}

TEST(MemoryLines, SurviveANewDtypeAndProtobufsDebugMark) {
  const MemoryEvent event = Parsed(
      "__LOG_MEMORY__ MemoryLogTensorOutput { goo.gle/debugstr  index: 2 tensor { dtype: DT_NEW } "
      "}");
  EXPECT_EQ(event.tensor_output().index(), 2);
}

TEST(MemoryReader, ReadsLinesInAnyEncoding) {
  const std::string plain = "starting\n" + Made(1, "w", 1, 64) + "\nother\n" + Made(2, "v", 2, 8);
  std::string little;
  std::string big;
  for (const char letter : plain) {
    little += {letter, '\0'};
    big += {'\0', letter};
  }
  for (const std::string& bytes :
       {plain, "\xef\xbb\xbf" + plain, absl::StrReplaceAll(plain, {{"\n", "\r\n"}}),
        absl::StrReplaceAll(plain, {{"\n", "\r"}}), little, big, "\xff\xfe" + little,
        "\xfe\xff" + big}) {
    MemoryLedger ledger;
    ASSERT_OK_AND_ASSIGN(const MemoryLogDamage damage, ReadInto(ledger, bytes));
    EXPECT_FALSE(damage.cut_off || damage.places > 0);
    EXPECT_EQ(ledger.Summarize().allocators.at(0).peak_bytes, 72);
  }
}

TEST(MemoryReader, NoticesEveryCutAndEveryChangedByteOfARecord) {
  MemoryEvent event = Parsed(kDeferredLine);
  event.set_time_micros(1);
  std::string record;
  AppendMemoryEvent(event, MemoryFormat::kRecords, record);
  for (size_t at = 0; at < record.size(); ++at) {
    MemoryLedger ledger;
    EXPECT_EQ(ReadInto(ledger, record + record.substr(0, at))->cut_off, at > 0);
    std::string changed = record;
    changed[at] ^= 1;
    EXPECT_THAT(ReadInto(ledger, record + changed)->first,
                HasSubstr(absl::StrCat("at byte ", record.size())));
    EXPECT_EQ(ledger.Summarize().events, 2);
  }
}

TEST(MemoryReader, NamesABadLineAndRefusesOtherFiles) {
  MemoryLedger ledger;
  EXPECT_THAT(ReadInto(ledger, "a\r\n__LOG_MEMORY__ MemoryLogStep { step_id: x }\r\n")->first,
              HasSubstr("line 2"));
  EXPECT_THAT(ReadInto(ledger, "hello\n"), FailsWith(InvalidArgument.code, "neither"));
  std::string other;
  AppendTfRecord("an example", other);
  EXPECT_THAT(ReadInto(ledger, other), FailsWith(InvalidArgument.code, "not memory events"));
}

TEST(MemoryLedger, CountsADeferredBufferUntilItsSecondEvent) {
  MemoryLedger ledger;
  ASSERT_OK(ReadInto(ledger, Made(1, "old", 1, 100) + Made(1, "brief", 2, 5) + Freed(1, 2) +
                                 Freed(2, 1, true) + Made(3, "new", 3, 70) + Freed(5, 1) +
                                 Made(6, "late", 4, 10) + Freed(7, 99)));
  const MemorySummary summary = ledger.Summarize();
  EXPECT_EQ(summary.unmatched_frees, 1);
  const AllocatorSummary& cpu = summary.allocators.at(0);
  EXPECT_EQ(cpu.peak_bytes, 170);
  EXPECT_EQ(cpu.peak_maker, "new");
  EXPECT_EQ(cpu.peak_micros, 2'000'000);
  ASSERT_EQ(cpu.at_peak.size(), 2);
  EXPECT_EQ(cpu.at_peak[0].maker, "old");
  EXPECT_EQ(cpu.live_bytes, 80);
  EXPECT_EQ(cpu.deferred_micros, 3'000'000);
  EXPECT_EQ(cpu.deferred_pending, 0);
}

TEST(MemoryLedger, TimesStopAtTheLargestAndDoNotWrap) {
  MemoryLedger ledger;
  std::ostringstream trace;
  MemoryTimeline timeline(trace);
  const auto add = [&](const std::string& line, int64_t micros) {
    MemoryEvent event = Parsed(line);
    event.set_time_micros(micros);
    timeline.Add(event, ledger.Add(event));
  };
  for (const int id : {1, 2}) add(Made(1, "a", id, 8), 1);
  for (const int id : {1, 2}) add(Freed(1, id, true), 1);
  for (const int id : {1, 2}) add(Freed(1, id), INT64_MAX);
  for (const int id : {3, 4}) add(Made(1, "a", id, 8), 0);
  EXPECT_EQ(ledger.Summarize().allocators.at(0).deferred_micros, INT64_MAX);
  EXPECT_THAT(trace.str(), ::testing::Not(HasSubstr(R"("ts":-)")));
}

TEST(MemoryLedger, LearnsOfBuffersAndTheirMakersFromOutputs) {
  const auto output = [](const char* kernel, int id) {
    return absl::StrCat(
        "__LOG_MEMORY__ MemoryLogTensorOutput { kernel_name: '", kernel, "' tensor { ",
        "allocation_description { allocated_bytes: 64 allocation_id: ", id, " } } }\n");
  };
  MemoryLedger ledger;
  ASSERT_OK(ReadInto(ledger, Made(1, "Unknown", 1, 64) + output("a", 1) + output("b", 2) +
                                 output("c", 2) + output("d", 0)));
  const std::vector<MemoryShare> live = ledger.Summarize().allocators.at(0).live;
  ASSERT_EQ(live.size(), 2);
  EXPECT_EQ(live[0].maker + live[1].maker, "ab");
}

}  // namespace
}  // namespace stepwell::formats
