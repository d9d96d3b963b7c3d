// Sizes past what a protobuf message, or a 32-bit count of bytes, can hold.

#include "tests/e2e/harness.h"

namespace stepwell::testing {
namespace {

TEST(Large, ATensorAboveTwoGibibytesIsCreatedSteppedAndPulled) {
  const TestServer server({"--durability", "snapshot", "--snapshot-every", "24h"});
  // One array is both the initial value and the gradient. Its marks show a slice out of place.
  Tensors tensors;
  Floats& values = tensors["w"];
  values.resize(2048 * kFloatsPerMiB + 3);
  constexpr size_t kStride = 100'003;
  for (size_t i = 0; i < values.size(); i += kStride) values[i] = static_cast<float>(i);
  values.back() = 1;
  Model worker = server.Create(tensors, {.optimizer = SGD{.lr = 0.5}});

  Must(Step(worker, tensors));

  const std::span<const float> stepped = worker.params().at("w");
  ASSERT_EQ(stepped.size(), values.size());
  for (size_t i = 0; i < values.size(); i += kStride) ASSERT_EQ(stepped[i], values[i] / 2) << i;
  EXPECT_EQ(stepped.back(), 0.5);
}

}  // namespace
}  // namespace stepwell::testing
