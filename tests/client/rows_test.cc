// What the client itself adds to the calls on tables, against the real server.

#include "stepwell/rows.h"

#include <algorithm>
#include <fstream>
#include <numeric>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "base/errors.h"
#include "stepwell/client.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;

class RowsTest : public ::testing::Test {
 protected:
  static constexpr uint32_t kDim = 1024;

  // Model "m", whose table "t" has that many rows of ones, with the ids from 0.
  Model OpenWithRows(size_t rows) {
    const Table table = {.dim = kDim, .optimizer = SGD{.lr = 1}, .init = std::nullopt};
    Model model = client_.Open("m", {}, {.tables = {{"t", table}}}).value();
    ids_.resize(rows);
    std::iota(ids_.begin(), ids_.end(), 0);
    EXPECT_OK(model.LoadRows("t", ids_, std::vector<float>(rows * kDim, 1)));
    return model;
  }

  static bool SharesMemory() {
    std::ostringstream maps;
    maps << std::ifstream("/proc/self/maps").rdbuf();
    return maps.str().find("/memfd:stepwell-") != std::string::npos;
  }

  ServerProcess server_;
  const Client client_ =
      Client::Connect(server_.address(), {.timeout = kPatience, .connect_timeout = kPatience})
          .value();
  std::vector<int64_t> ids_;
};

TEST_F(RowsTest, LookupsShareMemoryOnlyOnceOneHasBeenLarge) {
  Model model = OpenWithRows(100);
  for (int repeat = 0; repeat < 2; ++repeat) ASSERT_OK(model.Lookup("t", std::span(ids_).first(1)));
  ASSERT_OK(model.Lookup("t", ids_));
  EXPECT_FALSE(SharesMemory());
  EXPECT_THAT(model.Lookup("t", ids_).value(), Each(1));
  EXPECT_TRUE(SharesMemory());

  server_.Restart();
  EXPECT_THAT(model.Lookup("t", ids_).value(), Each(1));
}

TEST_F(RowsTest, AScanThatBreaksOffSaysSoAndTheNextIsWhole) {
  Model model = OpenWithRows(12'000);  // More than sockets buffer.
  const auto kill_server = [&](const RowBatch& /*batch*/) {
    server_.Kill();
    return absl::OkStatus();
  };
  EXPECT_THAT(model.Scan("t", kill_server), FailsWith(Unavailable.code, "incomplete"));

  server_.Restart();
  std::vector<int64_t> seen;
  ASSERT_OK(model.Scan("t", [&](const RowBatch& batch) {
    seen.insert(seen.end(), batch.ids.begin(), batch.ids.end());
    return absl::OkStatus();
  }));
  std::ranges::sort(seen);
  EXPECT_EQ(seen, ids_);
}

TEST_F(RowsTest, TheCallersErrorEndsAScanAndIsNotTakenForTheServers) {
  Model model = OpenWithRows(1000);
  for (const absl::Status& own : {Unavailable("mine"), Fenced("mine")}) {
    int batches = 0;
    const auto refuse = [&](const RowBatch& /*batch*/) {
      ++batches;
      return own;
    };
    EXPECT_EQ(model.Scan("t", refuse).status(), own);
    EXPECT_EQ(batches, 1);
  }
}

TEST_F(RowsTest, AnEditorThatWasMovedDeletesRowsAsItScansThem) {
  OpenWithRows(1000);
  ASSERT_OK_AND_ASSIGN(Editor first, client_.Edit("m"));
  Editor editor = std::move(first);
  ASSERT_OK(
      editor.Scan("t", [&](const RowBatch& batch) { return editor.DeleteRows("t", batch.ids); }));
  EXPECT_THAT(editor.GetRows("t", ids_).value().steps, Each(-1));
}

TEST_F(RowsTest, APushInDoubtKeepsItsOwnCopyOfItsBags) {
  OpenWithRows(0);
  const auto connect = [&] {
    return Client::Connect(server_.address(), {.timeout = absl::Seconds(3)});
  };
  const Client impatient = DespiteTimeouts(connect, Unavailable.code).value();
  ASSERT_OK_AND_ASSIGN(Model model, DespiteTimeouts([&] { return impatient.Open("m"); }));
  const std::vector<int64_t> ids = {1, 2};
  const std::vector<float> grads(kDim, 1);
  std::vector<int64_t> offsets = {0};
  std::vector<float> weights = {2, 3};
  const auto step = [&] { return model.Step({{"t", Rows{ids, grads, offsets, weights}}}); };
  server_.Kill();
  EXPECT_THAT(step(), FailsWith(Timeout.code, "in doubt"));
  weights[0] = 100;

  server_.Restart();
  EXPECT_THAT(DespiteTimeouts(step), FailsWith(InvalidArgument.code, "this one differs"));
  const std::vector<float> rows = DespiteTimeouts([&] { return model.Lookup("t", ids); }).value();
  EXPECT_THAT((std::vector{rows.front(), rows.back()}), ElementsAre(-2, -3));
}

}  // namespace
}  // namespace stepwell::testing
