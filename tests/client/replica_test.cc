// What the client makes of updates, those that no real server would send included.

#include "client/cpp/replica.h"

#include <google/protobuf/text_format.h>

#include <deque>
#include <string>
#include <utility>
#include <vector>

#include "base/check.h"
#include "proto/delta.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using ::testing::ElementsAre;

struct Frame {
  std::string header;  // An Update, in text format.
  std::vector<float> data;
  std::string bytes;  // The data that follows those.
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
    payload_.Append(std::as_bytes(std::span(current_.bytes)));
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
  explicit ReplicaTest(Replica::Updates updates = Replica::Updates::kInPlace) : replica_(updates) {}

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

class ReadersReplicaTest : public ReplicaTest {
 protected:
  ReadersReplicaTest() : ReplicaTest(Replica::Updates::kAtomic) {}
};

TEST_F(ReadersReplicaTest, AStepThatBreaksOffChangesNothing) {
  const std::span<const float> w = replica_.params().at("w");
  std::deque<Frame> frames = {{step6_ + "slices { count: 1 }", {7}}};
  EXPECT_THAT(Receive(frames), FailsWith(Unavailable.code, ""));
  EXPECT_EQ(replica_.version().step(), 5);
  EXPECT_THAT(w, ElementsAre(1, 2));

  frames.push_back({"slices { offset: 1 count: 1 } last: true", {8}});
  ASSERT_OK(Receive(frames));
  EXPECT_THAT(w, ElementsAre(7, 8));
}

TEST_F(ReadersReplicaTest, ANewTensorShowsOnlyOnceItsUpdateIsComplete) {
  std::deque<Frame> frames = {
      {"header { version { generation: 1 step: 6 tensors: 2 }"
       "         first_tensor: 1 tensors { name: 'x' } }"
       "slices { count: 2 }",
       {3, 4}}};
  EXPECT_THAT(Receive(frames), FailsWith(Unavailable.code, ""));
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(1, 2));
  EXPECT_FALSE(replica_.params().contains("x"));

  frames.push_back({"slices { index: 1 count: 1 } last: true", {5}});
  ASSERT_OK(Receive(frames));
  EXPECT_THAT(replica_.params().at("w"), ElementsAre(3, 4));
  EXPECT_THAT(replica_.params().at("x"), ElementsAre(5));
}

TEST_F(ReadersReplicaTest, ANewGenerationThatBreaksOffLeavesTheOldOneShown) {
  const std::span<const float> w = replica_.params().at("w");
  std::deque<Frame> frames = {
      {"header { version { generation: 2 tensors: 1 } tensors { name: 'other' } }"}};
  EXPECT_THAT(Receive(frames), FailsWith(Unavailable.code, ""));
  EXPECT_EQ(replica_.held().value_or(v1::Version()).generation(), 1);
  EXPECT_THAT(Receive({frames.front(), {"last: true"}}),
              FailsWith(absl::StatusCode::kInternal, "lacks values"));
  EXPECT_EQ(replica_.version().generation(), 1);
  ASSERT_TRUE(replica_.params().contains("w"));
  EXPECT_THAT(w, ElementsAre(1, 2));

  frames.push_back({"slices { count: 1 } last: true", {9}});
  ASSERT_OK(Receive(frames));
  EXPECT_FALSE(replica_.params().contains("w"));
  EXPECT_THAT(replica_.params().at("other"), ElementsAre(9));
}

// Starts with version 1 of a published model, whose "a" and "b" are 100 of that letter each.
class PublishedReplicaTest : public ReadersReplicaTest {
 protected:
  void SetUp() override {
    ASSERT_OK(
        Receive({Whole(0, 'a', Header(1, 0, Listed("a") + Listed("b"))), Whole(1, 'b'), last_}));
  }

  static std::string Listed(const std::string& name) {
    return "tensors { name: '" + name + "' shape: 100 role: ROLE_PUBLISHED dtype: DTYPE_BITS8 }";
  }

  static std::string Header(int version, int revision = 0, const std::string& tensors = "") {
    return absl::StrCat("header { version { generation: 1 tensors: 2 step: ", version,
                        " revision: ", revision, " } ", tensors, " } ");
  }

  static Frame Whole(int index, char letter, const std::string& header = "") {
    return {.header =
                absl::StrCat(header, "slices { count: 100 dtype: DTYPE_BITS8 index: ", index, " }"),
            .bytes = std::string(100, letter)};
  }

  static Frame Encoded(int index, const std::string& bytes) {
    return {.header = absl::StrCat("slices { count: 100 dtype: DTYPE_BITS8 index: ", index,
                                   " encoded_bytes: ", bytes.size(), " }"),
            .bytes = bytes};
  }

  static std::string DeltaBetween(char before, char after) {
    const std::vector old(100, static_cast<std::byte>(before));
    const std::vector now(100, static_cast<std::byte>(after));
    DeltaEncoder encoder(1);
    encoder.Add(old, now);
    return encoder.Finish().value();
  }

  // The version, and each tensor's name and first byte: "1 a=a b=b".
  std::string Shown() const {
    std::string text = std::to_string(replica_.version().step());
    for (const auto& [name, tensor] : replica_.published()) {
      text += " " + name + "=" + static_cast<char>(tensor.bytes.front());
    }
    return text;
  }

  const Frame last_ = {"last: true"};
};

TEST_F(PublishedReplicaTest, AVersionThatBreaksOffChangesNothing) {
  std::deque<Frame> frames = {{Header(2)}, Encoded(0, DeltaBetween('a', 'x')), Whole(1, 'y')};
  EXPECT_THAT(Receive(frames), FailsWith(Unavailable.code, ""));
  EXPECT_EQ(Shown(), "1 a=a b=b");
  frames.push_back(last_);
  ASSERT_OK(Receive(frames));
  EXPECT_EQ(Shown(), "2 a=x b=y");
}

TEST_F(PublishedReplicaTest, ANewListShowsOnlyOnceItIsCompleteAndViewsFollowTheirNames) {
  const std::span<const std::byte> b = replica_.published().at("b").bytes;
  EXPECT_THAT(Receive({Whole(0, 'x', Header(2, 1, Listed("c") + Listed("a"))), Whole(1, 'y')}),
              FailsWith(Unavailable.code, ""));
  EXPECT_EQ(Shown(), "1 a=a b=b");
  ASSERT_OK(
      Receive({Whole(0, 'x', Header(3, 2, Listed("b") + Listed("c"))), Whole(1, 'y'), last_}));
  EXPECT_EQ(Shown(), "3 b=x c=y");
  EXPECT_EQ(b.data(), replica_.published().at("b").bytes.data());
  EXPECT_FALSE(replica_.shapes().contains("a"));
}

TEST_F(PublishedReplicaTest, AFailedChecksumChangesNothingAndAsksForTheWhole) {
  const std::deque<Frame> frames = {
      {Header(2)}, Encoded(0, DeltaBetween('a', 'x')), Encoded(1, DeltaBetween('c', 'y')), last_};
  EXPECT_THAT(Receive(frames), FailsWith(Unavailable.code, "checksum"));
  EXPECT_EQ(Shown(), "1 a=a b=b");
  EXPECT_FALSE(replica_.held().has_value());
  EXPECT_THAT(Receive(frames), FailsWith(absl::StatusCode::kInternal, "holds no base"));
  ASSERT_OK(
      Receive({Whole(0, 'x', Header(2, 0, Listed("a") + Listed("b"))), Whole(1, 'y'), last_}));
  EXPECT_EQ(Shown(), "2 a=x b=y");
}

TEST_F(PublishedReplicaTest, MalformedDeltasAreRefused) {
  const std::vector<std::pair<Frame, std::string>> cases = {
      {Encoded(1, DeltaBetween('b', 'y') + "!"), "malformed"},
      {Encoded(1, std::string(100, '\0')), "smaller than"},
      {{Encoded(1, DeltaBetween('b', 'y')).header}, "less data"},
      {{"slices { index: 1 count: 101 dtype: DTYPE_BITS8 encoded_bytes: 12 }", {0, 0, 0}}, "range"},
      {{"slices { index: 1 count: 99 dtype: DTYPE_BITS16 encoded_bytes: 12 }", {0, 0, 0}}, "type"},
  };
  for (const auto& [frame, complaint] : cases) {
    EXPECT_THAT(Receive({Whole(0, 'x', Header(2)), frame, last_}),
                FailsWith(absl::StatusCode::kInternal, complaint));
    EXPECT_EQ(Shown(), "1 a=a b=b") << complaint;
  }
}

}  // namespace
}  // namespace stepwell::testing
