#include "proto/frame_codec.h"

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <vector>

#include "proto/read_elements.h"
#include "stepwell/v1/service.pb.h"
#include "tensor/casts.h"
#include "tests/support/status_matchers.h"

namespace stepwell {
namespace {

// `bytes` as the network may deliver them: cut every `piece` bytes.
grpc::ByteBuffer Cut(const std::string& bytes, size_t piece) {
  std::vector<grpc::Slice> slices;
  for (size_t at = 0; at < bytes.size(); at += piece) slices.emplace_back(bytes.substr(at, piece));
  return {slices.data(), slices.size()};
}

std::string Join(const grpc::ByteBuffer& frame) {
  grpc::Slice slice;
  EXPECT_TRUE(frame.DumpToSingleSlice(&slice).ok());
  return {slice.begin(), slice.end()};
}

std::string Drain(Payload& payload) {
  std::string data(payload.size(), '\0');
  payload.Read(std::as_writable_bytes(std::span(data)));
  return data;
}

v1::StepRequest SampleFrame() {
  v1::StepRequest frame;
  frame.mutable_push()->set_weight(2.5);
  frame.add_slices()->set_count(75);
  frame.set_data(std::string(300, 'x') + "end");
  return frame;
}

TEST(FrameCodec, DecodesWhatProtobufWroteHoweverItIsCut) {
  const v1::StepRequest sent = SampleFrame();
  for (const size_t piece : {1, 2, 3, 7, 64, 4096}) {
    FrameDecoder decoder;
    v1::StepRequest received;
    ASSERT_OK(decoder.Decode(Cut(sent.SerializeAsString(), piece), received));
    EXPECT_TRUE(received.data().empty());
    received.set_data(Drain(decoder.payload()));
    EXPECT_EQ(received.SerializeAsString(), sent.SerializeAsString());
  }
}

TEST(FrameCodec, AgreesWithProtobufOnEveryTruncation) {
  const std::string whole = SampleFrame().SerializeAsString();
  for (size_t size = 1; size < whole.size(); ++size) {
    v1::StepRequest frame;
    const bool valid = frame.ParseFromString(whole.substr(0, size));
    EXPECT_EQ(FrameDecoder().Decode(Cut(whole.substr(0, size), 5), frame).ok(), valid) << size;
  }
}

TEST(FrameCodec, WritesOrdinaryProtobufAndHoldsWhatItBorrows) {
  const auto large = std::make_shared<std::string>(100'000, 'L');
  const std::string small = "small";
  v1::Update header;
  header.set_last(true);

  FrameEncoder encoder;
  encoder.Borrow(std::as_bytes(std::span(*large)), large);
  encoder.Borrow(std::as_bytes(std::span(small)), nullptr);
  encoder.Extend(1).front() = std::byte{'!'};
  grpc::ByteBuffer frame = encoder.Finish(header);

  v1::Update parsed;
  ASSERT_TRUE(parsed.ParseFromString(Join(frame)));
  EXPECT_TRUE(parsed.last());
  EXPECT_EQ(parsed.data(), *large + "small!");
  EXPECT_EQ(large.use_count(), 2);
  frame.Clear();
  EXPECT_EQ(large.use_count(), 1);
}

TEST(Bounded, ASmallMessageThatWouldParseIntoAHugeOneIsRefusedUnparsed) {
  v1::StepRequest one_group;
  one_group.mutable_push()->mutable_hyperparameters()->add_groups();
  const std::string once = one_group.SerializeAsString();
  std::string repeated;  // Protobuf merges these into one push, with all of the groups.
  for (int i = 0; i < 400'000; ++i) repeated += once;

  v1::StepRequest frame;
  EXPECT_THAT(FrameDecoder().Decode(Cut(repeated, 8192), frame),
              testing::FailsWith(absl::StatusCode::kInvalidArgument, "too many"));
  EXPECT_FALSE(frame.has_push());
}

TEST(FrameCodec, RefusesSchedulesNestedDeeperThanTheStack) {
  const std::string length = "\xff\xff\xff\x07";
  // A push, its hyperparameters and their schedule, and then a sequence in each schedule.
  std::string push = "\x22" + length + "\x22" + length;
  const std::string level = "\x3a" + length + "\x0a" + length;
  while (push.size() < 4'000'000) push += level;
  push.resize(1 << 22);
  v1::StepRequest frame;
  EXPECT_THAT(FrameDecoder().Decode(Cut("\x12\x80\x80\x80\x02" + push, 8192), frame),
              testing::FailsWith(absl::StatusCode::kInvalidArgument, "StepRequest"));
}

TEST(FrameCodec, CountsValuesOfTheWrongTypeTowardsTheParsedSize) {
  std::string numbers;  // In the field of the session. Protobuf would keep each as unknown.
  for (int i = 0; i < 800'000; ++i) numbers += "\x09ghijklmn";
  v1::StepRequest frame;
  EXPECT_THAT(FrameDecoder().Decode(Cut(numbers, 8192), frame),
              testing::FailsWith(absl::StatusCode::kInvalidArgument, "too many"));
}

TEST(FrameCodec, CountsAGroupThatNeverEndsTowardsTheParsedSize) {
  // Protobuf would keep each of the group's numbers as unknown, before it missed the group's end.
  std::string group = "\x0b";
  for (int i = 0; i < 800'000; ++i) group += "\x09ghijklmn";
  v1::StepRequest frame;
  frame.GetReflection()->MutableUnknownFields(&frame)->AddLengthDelimited(
      v1::StepRequest::kPushFieldNumber, group);
  EXPECT_THAT(FrameDecoder().Decode(Cut(frame.SerializeAsString(), 8192), frame),
              testing::FailsWith(absl::StatusCode::kInvalidArgument, "too many"));
}

TEST(ReadElements, WidensElementsThatStraddlePieces) {
  std::vector<float> values(10'000);
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i % 256);
  for (const DType dtype : {DType::kF32, DType::kBF16, DType::kF16, DType::kF64}) {
    std::vector<std::byte> bytes(values.size() * ElementBytes(dtype));
    EncodeFloats(values, dtype, bytes);
    Payload payload;
    payload.Append(std::span(bytes).first(1001));
    payload.Append(std::span(bytes).subspan(1001));

    std::vector<float> read(values.size());
    ReadElements(payload, dtype, std::as_writable_bytes(std::span(read)));
    EXPECT_EQ(read, values);
  }
}

}  // namespace
}  // namespace stepwell
