// What the client makes of updates, those that no real server would send included.

#include "client/cpp/replica.h"

#include <google/protobuf/text_format.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;

struct Frame {
  std::string header;  // An Update, in text format.
  std::vector<float> data;
};

// Plays back frames, and then breaks.
class ScriptedCall final : public Call {
 public:
  explicit ScriptedCall(std::deque<Frame> frames) : frames_(std::move(frames)) {}

  absl::Status Read(Message& header, absl::Time /*deadline*/) override {
    if (frames_.empty()) return Unavailable("the script has ended");
    current_ = std::move(frames_.front());
    frames_.pop_front();
    STEPWELL_CHECK(google::protobuf::TextFormat::ParseFromString(
        current_.header, &static_cast<v1::Update&>(header)));
    payload_ = Payload(std::as_bytes(std::span(current_.data)));
    return absl::OkStatus();
  }
  Payload& payload() override { return payload_; }

  void Borrow(std::span<const std::byte> /*bytes*/) override {}
  std::span<std::byte> Extend(size_t /*size*/) override { return {}; }
  size_t room() const override { return 0; }
  absl::Status Write(const Message& /*header*/, absl::Time /*deadline*/) override { return {}; }
  absl::Status WriteLast(const Message& /*header*/, absl::Time /*deadline*/) override { return {}; }
  bool GiveBack(absl::Time /*deadline*/) override { return true; }
  void AwaitEnd(absl::Time /*deadline*/) override {}
  absl::Status CheckServer(absl::Duration /*waited*/) override { return absl::OkStatus(); }
  void Cancel() override {}

 private:
  std::deque<Frame> frames_;
  Frame current_;
  Payload payload_;
};

// Starts with "w" = {1, 2} at step 5.
class ReplicaTest : public ::testing::Test {
 protected:
  void SetUp() override {
    ASSERT_OK(
        Receive({{"header { version { generation: 1 step: 5 tensors: 1 }"
                  "         tensors { name: 'w' shape: 2 } }"
                  "slices { count: 2 } last: true",
                  {1, 2}}}));
  }

  absl::Status Receive(std::deque<Frame> frames) {
    ScriptedCall call(std::move(frames));
    Wait wait;
    return replica_.Receive(call, wait).status();
  }

  const std::string step6_ = "header { version { generation: 1 step: 6 tensors: 1 } } ";
  Replica replica_;
};

TEST_F(ReplicaTest, AnUpdateThatBreaksOffIsAskedForAgainFromTheOldStep) {
  EXPECT_THAT(Receive({{step6_ + "slices { count: 1 }", {7}}}), FailsWith(Unavailable.code, ""));
  EXPECT_EQ(replica_.held().value_or(v1::Version()).step(), 5);

  ASSERT_OK(Receive({{"waiting { reason: 'x' }"},
                     {step6_ + "slices { count: 1 }", {7}},
                     {"slices { offset: 1 count: 1 } last: true", {8}}}));
  EXPECT_EQ(replica_.version().step(), 6);
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(7, 8));
}

TEST_F(ReplicaTest, ANewGenerationThatBreaksOffLeavesNothingHeld) {
  EXPECT_THAT(Receive({{"header { version { generation: 2 tensors: 1 }"
                        "         tensors { name: 'other' shape: 3 } }"}}),
              FailsWith(Unavailable.code, ""));
  EXPECT_FALSE(replica_.held().has_value());
}

TEST_F(ReplicaTest, ViewsFollowTheirTensorsToNewPositions) {
  const std::span<const float> w = replica_.params().at("w");
  ASSERT_OK(
      Receive({{"header { version { generation: 2 tensors: 2 }"
                "         tensors { name: 'a' } tensors { name: 'w' shape: 2 } }"
                "slices { count: 1 } slices { index: 1 count: 2 } last: true",
                {3, 4, 5}}}));
  EXPECT_THAT(w, ElementsAre(4, 5));
  EXPECT_THAT(replica_.params().at("a"), ElementsAre(3));
}

TEST_F(ReplicaTest, AViewFollowsItsTensorToANewName) {
  const std::span<const float> w = replica_.params().at("w");
  ASSERT_OK(
      Receive({{"header { version { generation: 1 step: 6 tensors: 2 revision: 1 }"
                "         tensors { name: 'v' shape: 2 } tensors { name: 'w' shape: 2 } }"
                "slices { count: 2 } slices { index: 1 count: 2 } last: true",
                {3, 4, 5, 6}}}));
  EXPECT_THAT(w, ElementsAre(3, 4));
  EXPECT_THAT(replica_.params().at("v"), ElementsAre(3, 4));
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(5, 6));
}

TEST_F(ReplicaTest, ARemovedTensorIsHiddenAndItsOldViewStaysReadable) {
  const std::span<const float> w = replica_.params().at("w");
  const std::string removed = "tensors { name: 'w' shape: 0 role: ROLE_BUFFER removed: true }";
  ASSERT_OK(Receive({{"header { version { generation: 1 step: 6 tensors: 1 revision: 1 }" +
                      removed + "} last: true"}}));
  EXPECT_TRUE(replica_.params().empty() && replica_.buffers().empty() && replica_.shapes().empty());

  ASSERT_OK(
      Receive({{"header { version { generation: 1 step: 7 tensors: 2 revision: 2 }" + removed +
                    "tensors { name: 'w' } } slices { index: 1 count: 1 } last: true",
                {9}}}));
  EXPECT_EQ(replica_.Find("w"), 1);
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(9));
  EXPECT_THAT(w, ElementsAre(1, 2));
}

TEST_F(ReplicaTest, ValuesMayComeAgainWithoutAStep) {
  ASSERT_OK(
      Receive({{"header { version { generation: 1 step: 5 tensors: 1 } }"
                "slices { count: 2 } last: true",
                {3, 4}}}));
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(3, 4));
}

TEST_F(ReplicaTest, ARevisionThatBreaksOffIsAskedForAgainAndMustBringEverything) {
  const std::string revised =
      "header { version { generation: 1 step: 5 tensors: 1 revision: 1 }"
      "         tensors { name: 'w' shape: 2 } }";
  EXPECT_THAT(Receive({{revised}}), FailsWith(Unavailable.code, ""));
  EXPECT_EQ(replica_.held().value_or(v1::Version()).revision(), 0);
  EXPECT_THAT(Receive({{revised + "last: true"}}),
              FailsWith(absl::StatusCode::kInternal, "lacks values"));
}

TEST_F(ReplicaTest, AnEarlierStepOfTheSameGenerationIsStateLost) {
  EXPECT_THAT(Receive({{"header { version { generation: 1 step: 4 tensors: 1 } } last: true"}}),
              FailsWith(StateLost.code, "had reached step 5"));
}

TEST_F(ReplicaTest, MalformedUpdatesAreRefused) {
  const std::string growing = "header { version { generation: 1 step: 6 tensors: 2 } ";
  const std::vector<std::pair<Frame, std::string>> cases = {
      {{"slices { count: 2 }", {1, 2}}, "no header"},
      {{step6_ + "slices { index: 1 count: 1 }", {1}}, "no known tensor"},
      {{step6_ + "slices { count: 3 }", {1, 2, 3}}, "of range"},
      {{step6_ + "slices { offset: 18446744073709551615 count: 2 }", {1, 2}}, "of range"},
      {{step6_ + "slices { count: 2 dtype: DTYPE_I64 }", {1, 2, 3, 4}}, "wrong type"},
      {{step6_ + "slices { count: 2 dtype: 99 }", {1, 2, 3, 4}}, "wrong type"},
      {{step6_ + "slices { count: 2 }", {1}}, "less data"},
      {{step6_ + "slices { count: 2 }", {1, 2, 3}}, "more data"},
      {{step6_ + "slices { count: 1 } last: true", {1}}, "lacks values"},
      {{growing + "first_tensor: 1 }"}, "does not continue"},
      {{growing + "first_tensor: 2 }"}, "does not continue"},
      {{growing + "first_tensor: 1 tensors { name: 'w' shape: 2 } }"}, "twice"},
      {{growing + "first_tensor: 1 tensors { name: 'x' shape: [4294967296, 4294967296] } }"},
       "impossible"},
      {{growing + "first_tensor: 1 tensors { name: 'x' dtype: DTYPE_F16 } }"}, "impossible"},
      {{growing + "first_tensor: 1 tensors { name: 'x' } } last: true"}, "lacks values"},
  };
  for (const auto& [frame, complaint] : cases) {
    EXPECT_THAT(Receive({frame}), FailsWith(absl::StatusCode::kInternal, complaint))
        << frame.header;
    EXPECT_EQ(replica_.version().step(), 5) << frame.header;
  }
}

}  // namespace
}  // namespace stepwell::testing
