// The text that the server reads and writes: sizes, durations, addresses, log lines, the port file.

#include <gtest/gtest.h>

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <map>
#include <string>

#include "base/errors.h"
#include "server/app/logging.h"
#include "server/app/port_file.h"
#include "server/app/quantities.h"
#include "server/net/host_port.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using testing::FailsWith;

TEST(ByteSizeTest, TakesDecimalAndBinaryUnitsInAnyCase) {
  const std::map<std::string, uint64_t> sizes = {
      {"4096", 4096},       {"1e9", 1'000'000'000}, {"8GiB", uint64_t{8} << 30},
      {"512Mi", 512 << 20}, {"2G", 2'000'000'000},  {"1.5 gb", 1'500'000'000},
      {"0.5 KIB", 512},
  };
  for (const auto& [text, bytes] : sizes) EXPECT_EQ(ParseByteSize(text).value_or(0), bytes) << text;
}

TEST(ByteSizeTest, RefusesWhatItWouldHaveToGuessAt) {
  for (const char* text :
       {"", "GiB", "-1", "1,5GB", "8 GiBs", "50%", "nan", "inf", "1e30", "1e999"}) {
    EXPECT_THAT(ParseByteSize(text), FailsWith(InvalidArgument.code, "expected a size")) << text;
  }
}

TEST(IntervalTest, TakesUnitsSumsAndBareSeconds) {
  const std::map<std::string, absl::Duration> intervals = {
      {"0", absl::ZeroDuration()},
      {"90", absl::Seconds(90)},
      {"250ms", absl::Milliseconds(250)},
      {"30 min", absl::Minutes(30)},
      {"1.5H", absl::Minutes(90)},
      {"1h30m", absl::Minutes(90)},
      {"2d", absl::Hours(48)},
  };
  for (const auto& [text, interval] : intervals) {
    EXPECT_EQ(ParseInterval(text).value_or(absl::InfiniteDuration()), interval) << text;
  }
}

TEST(IntervalTest, RefusesNegativeEndlessAndUnknownOnes) {
  for (const char* text : {"", "s", "-5s", "inf", "1e300", "5 weeks", "1:30"}) {
    EXPECT_THAT(ParseInterval(text), FailsWith(InvalidArgument.code, "expected a duration"))
        << text;
  }
}

TEST(HostPortTest, OnlyLoopbackAddressesCountAsPrivate) {
  const std::map<std::string, bool> addresses = {
      {"127.0.0.1:1", true}, {"127.9.9.9:1", true}, {"[::1]:1", true},        {"localhost:0", true},
      {"0.0.0.0:1", false},  {"[::]:1", false},     {"127.example:1", false},
  };
  for (const auto& [text, is_loopback] : addresses) {
    ASSERT_OK_AND_ASSIGN(const HostPort address, HostPort::Parse(text));
    EXPECT_EQ(address.ToString(), text);
    EXPECT_EQ(address.IsLoopback(), is_loopback) << text;
  }
}

TEST(HostPortTest, NeedsBothAHostAndAPort) {
  for (const char* text : {"", "7450", ":7450", "localhost", "localhost:", "::1", "[::1]", "[]:1",
                           "localhost:65536", "localhost:-1", "http://localhost:1"}) {
    EXPECT_THAT(HostPort::Parse(text), FailsWith(InvalidArgument.code, "expected")) << text;
  }
}

TEST(LogLineTest, TextStaysOnOneLine) {
  EXPECT_EQ(FormatLogLine(LogFormat::kText, absl::FromUnixMillis(1500), "info", "two\nlines"),
            "1970-01-01T00:00:01.500Z info: two lines\n");
}

TEST(LogLineTest, JsonEscapesItsMessageAndReplacesInvalidUtf8) {
  EXPECT_EQ(FormatLogLine(LogFormat::kJson, absl::UnixEpoch(), "error", "\"a\"\\\n\xff"),
            R"({"time":"1970-01-01T00:00:00.000Z","level":"error","message":"\"a\"\\\n)"
            "\uFFFD\"}\n");
}

TEST(PortFileTest, ReplacesAnOldOneAndLeavesNothingElse) {
  const testing::TempDir directory;
  const std::filesystem::path path = directory.path() / "ports";
  std::ofstream(path) << "what an earlier, longer-winded server left behind";
  ASSERT_OK(WritePortFile(path, {"127.0.0.1", 1}, {"::1", 2}));

  std::ifstream file(path);
  EXPECT_EQ(std::string(std::istreambuf_iterator<char>(file), {}), "127.0.0.1:1\n[::1]:2\n");
  EXPECT_EQ(std::distance(std::filesystem::directory_iterator(directory.path()), {}), 1);
}

TEST(PortFileTest, SaysWhyItCannotBeWritten) {
  const testing::TempDir directory;
  EXPECT_THAT(WritePortFile(directory.path() / "missing/ports", {"a", 1}, {"b", 2}),
              FailsWith(InvalidArgument.code, "No such file"));
}

}  // namespace
}  // namespace stepwell::server
