// Publishing, and reading by deltas, against the real server.

#include <algorithm>
#include <cstring>
#include <future>
#include <numeric>
#include <string>
#include <vector>

#include "base/errors.h"
#include "stepwell/client.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

class PublishTest : public ::testing::Test {
 protected:
  PublishTest() { std::iota(bits_.begin(), bits_.end(), 0); }

  Client Connect() const {
    return Client::Connect(server_.address(), {.timeout = kPatience, .connect_timeout = kPatience})
        .value();
  }

  // `bits_`, under a name.
  PublishedTensor Weights(const std::string& name = "w") const {
    return {name, "BF16", {bits_.size()}, std::as_bytes(std::span(bits_))};
  }

  void ChangeAFew() {
    for (size_t at = 0; at < bits_.size(); at += 997) ++bits_[at];
  }

  void ExpectShown(const Reader& reader, uint64_t version, const std::string& name = "w") const {
    EXPECT_EQ(reader.global_step(), version);
    const std::span<const std::byte> bytes = reader.published().at(name).bytes;
    ASSERT_EQ(bytes.size(), Weights().bytes.size());
    EXPECT_EQ(std::memcmp(bytes.data(), bits_.data(), bytes.size()), 0);
  }

  double Counter(const std::string& name) const {
    std::string page;
    EXPECT_TRUE(Eventually([&] { return !(page = server_.Get("/metrics").body).empty(); }));
    return std::stod(page.substr(page.find("\n" + name + " ") + name.size() + 2));
  }

  double BytesMoved() const {
    return Counter("stepwell_received_bytes_total") + Counter("stepwell_sent_bytes_total");
  }

  ServerProcess server_;
  const Client client_ = Connect();
  std::vector<uint16_t> bits_ = std::vector<uint16_t>(1'100'001);  // Two spans, and some more.
};

TEST_F(PublishTest, OnlyDifferencesTravelAfterTheFirstVersion) {
  ASSERT_OK(client_.Publish("m", {Weights()}));
  ASSERT_OK_AND_ASSIGN(Reader reader, client_.Read("m", {.wire = Wire::kF16}));
  ExpectShown(reader, 1);
  const std::byte* const view = reader.published().at("w").bytes.data();

  const double before = BytesMoved();
  for (const uint64_t version : {2, 3}) {
    ChangeAFew();
    EXPECT_EQ(client_.Publish("m", {Weights()}).value(), version);
  }
  ASSERT_OK(reader.Pull({.after = 1}));
  ExpectShown(reader, 3);
  EXPECT_EQ(reader.published().at("w").bytes.data(), view);
  EXPECT_LT(BytesMoved() - before, 10'000);
  EXPECT_TRUE(client_.Status("m").value().models.at(0).published);
}

TEST_F(PublishTest, AVersionHasExactlyItsTensorsInTheirOwnTypes) {
  ASSERT_OK(client_.Publish("m", {Weights("old"), Weights()}));
  ASSERT_OK_AND_ASSIGN(Reader reader, client_.Read("m"));
  const std::span<const std::byte> bytes = Weights().bytes.last(24);
  const std::vector<PublishedTensor> tensors = {{"w", "F8_E4M3", {4, 6}, bytes, {"tied"}},
                                                {"z", "C64", {3}, bytes},
                                                {"n", "I32", {}, bytes.last(4)},
                                                {"empty", "BOOL", {2, 0}, {}}};
  EXPECT_EQ(client_.Publish("m", tensors, {.version = 10}).value(), 10);
  ASSERT_OK(reader.Pull());
  ASSERT_EQ(reader.published().size(), tensors.size());
  for (const PublishedTensor& sent : tensors) {
    const PublishedTensor& shown = reader.published().at(sent.name);
    EXPECT_EQ(std::tie(shown.dtype, shown.shape, shown.aliases),
              std::tie(sent.dtype, sent.shape, sent.aliases));
    EXPECT_TRUE(std::ranges::equal(shown.bytes, sent.bytes)) << sent.name;
  }
  EXPECT_THAT(client_.Publish("m", tensors, {.version = 10}), FailsWith(AlreadyExists.code, ""));
}

TEST_F(PublishTest, PartsMakeOneVersionEvenIfOneHasTheWrongBase) {
  const auto publish_parts = [&](const Client& second) {
    auto other = std::async(std::launch::async, [&] {
      return second.Publish("m", {Weights("b")}, {.part = 1, .parts = 2});
    });
    const uint64_t version = client_.Publish("m", {Weights("a")}, {.parts = 2}).value();
    EXPECT_EQ(other.get().value(), version);
    return version;
  };
  const Client lagging = Connect();
  EXPECT_EQ(publish_parts(lagging), 1);
  ChangeAFew();
  EXPECT_EQ(publish_parts(Connect()), 2);
  ChangeAFew();
  EXPECT_EQ(publish_parts(lagging), 3);
  ASSERT_OK_AND_ASSIGN(const Reader reader, client_.Read("m"));
  for (const char* name : {"a", "b"}) ExpectShown(reader, 3, name);
}

TEST_F(PublishTest, VersionsRiseThroughARestoreAndARestart) {
  ASSERT_OK(client_.Publish("m", {Weights()}));
  ASSERT_OK(client_.Checkpoint("m", "first"));
  ASSERT_OK_AND_ASSIGN(Reader reader, client_.Read("m"));
  ChangeAFew();
  ASSERT_OK(client_.Publish("m", {Weights()}));
  ASSERT_OK(client_.Restore("m", "first"));
  server_.Restart();
  ChangeAFew();
  EXPECT_EQ(client_.Publish("m", {Weights()}).value(), 3);
  ASSERT_OK(reader.Pull());
  ExpectShown(reader, 3);
}

TEST_F(PublishTest, AReaderOfATrainedModelGetsDifferencesInItsWiresType) {
  std::vector<float> values(300'001, 1);
  ASSERT_OK_AND_ASSIGN(Model model, client_.Open("m", {{"w", {values.size()}, values}},
                                                 {.optimizer = SGD{.lr = 1}}));
  std::vector<float> gradient(values.size());
  gradient[5] = gradient.back() = 0.125;
  for (const Wire wire : {Wire::kF32, Wire::kBF16, Wire::kF16}) {
    ASSERT_OK_AND_ASSIGN(Reader reader, client_.Read("m", {.wire = wire}));
    ASSERT_OK(model.Step({{"w", gradient}}));
    const double encodings = Counter("stepwell_delta_encodings_total");
    ASSERT_OK(reader.Pull());
    EXPECT_TRUE(std::ranges::equal(reader.params().at("w"), model.params().at("w")));
    EXPECT_GT(Counter("stepwell_delta_encodings_total"), encodings);
  }
}

TEST_F(PublishTest, MistakesAreNamedAndMakeNoModel) {
  const auto expect_refused = [&](const PublishedTensor& tensor, const PublishOptions& options,
                                  const std::string& complaint) {
    EXPECT_THAT(client_.Publish("m", {tensor}, options),
                FailsWith(InvalidArgument.code, complaint));
  };
  const std::span<const std::byte> bytes = Weights().bytes.first(4);
  expect_refused({"w", "bfloat16", {2}, bytes}, {}, "safetensors' types");
  expect_refused({"w", "BF16", {4}, bytes}, {}, "4 bytes do not fit");
  expect_refused({"w", "U8", {4, uint64_t{1} << 62}, {}}, {}, "0 bytes do not fit");
  expect_refused({"w", "U8", {4}, bytes, {"\xff"}}, {}, "is not text");
  expect_refused(Weights(), {.part = 1}, "no part 1 of 1");
  expect_refused(Weights(), {.version = 0}, "start at 1");
  EXPECT_THAT(client_.Read("m"), FailsWith(NotFound.code, ""));
}

}  // namespace
}  // namespace stepwell::testing
