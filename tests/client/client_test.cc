// What the client itself adds to the protocol, against the real server.

#include "stepwell/client.h"

#include <algorithm>
#include <csignal>
#include <cstdlib>
#include <fstream>
#include <functional>
#include <future>
#include <limits>
#include <sstream>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using ::testing::Each;
using ::testing::ElementsAre;
using ::testing::Key;
using ::testing::Pair;

// For calls that are meant to time out. Others of the same client go through DespiteTimeouts.
constexpr absl::Duration kShortTimeout = absl::Seconds(3);

class ClientTest : public ::testing::Test {
 protected:
  Client Connect(absl::Duration timeout = kPatience, Transport transport = Transport::kTcp) const {
    const ConnectOptions options = {
        .timeout = timeout, .connect_timeout = kPatience, .transport = transport};
    return DespiteTimeouts([&] { return Client::Connect(server_.address(), options); },
                           Unavailable.code)
        .value();
  }

  // Model "m", with "w" = {0, 0} under plain SGD at rate 1.
  absl::StatusOr<Model> Open(const Client& client, OpenOptions options = {}) const {
    options.optimizer = SGD{.lr = 1};
    return client.Open("m", {{"w", {2}, zeros_}}, options);
  }

  // Model "m" as its worker "0" has it, with a short timeout. It must exist.
  Model ReopenImpatiently(const OpenOptions& options = {},
                          Transport transport = Transport::kTcp) const {
    const Client client = Connect(kShortTimeout, transport);
    return DespiteTimeouts([&] { return client.Open("m", {}, options); }).value();
  }

  // Workers "0" and "1" of "m".
  std::pair<Model, Model> OpenPair() const {
    auto second = std::async(std::launch::async,
                             [this] { return Open(Connect(), {.mode = Sync{2}, .worker = "1"}); });
    Model first = Open(Connect(), {.mode = Sync{2}, .worker = "0"}).value();
    return {std::move(first), second.get().value()};
  }

  ServerProcess server_;
  const std::vector<float> zeros_ = {0, 0};
  const std::vector<float> ones_ = {1, 1};
};

TEST_F(ClientTest, ConnectingToNothingSaysSo) {
  server_.Kill();
  EXPECT_THAT(Client::Connect(server_.address(), {.connect_timeout = absl::Milliseconds(200)}),
              FailsWith(Unavailable.code, "no Stepwell server at " + server_.address()));
  for (const char* address : {"127.0.0.1", ":7450", "127.0.0.1:99999", "http://127.0.0.1:7450"}) {
    EXPECT_THAT(Client::Connect(address), FailsWith(InvalidArgument.code, "HOST:PORT"));
  }
}

TEST_F(ClientTest, SharedMemoryIsUsedOnlyIfAllowedAndGivesTheSameBits) {
  std::vector<float> values(3'000'001);  // Several times round the ring.
  for (size_t i = 0; i < values.size(); ++i) values[i] = static_cast<float>(i);

  for (const Transport transport : {Transport::kTcp, Transport::kAuto}) {
    const bool shared = transport == Transport::kAuto;
    const Client client = Connect(kPatience, transport);
    ASSERT_OK_AND_ASSIGN(Model model,
                         client.Open(shared ? "shared" : "tcp", {{"w", {values.size()}, values}},
                                     {.optimizer = SGD{.lr = 1}}));
    ASSERT_OK(model.Step({{"w", values}}));
    ASSERT_OK(model.Step({{"w", values}}));
    EXPECT_TRUE(std::ranges::equal(model.params().at("w"), values, {}, std::negate<>()));

    std::ostringstream maps;
    maps << std::ifstream("/proc/self/maps").rdbuf();
    EXPECT_EQ(maps.str().find("/memfd:stepwell-") != std::string::npos, shared);
  }
}

TEST_F(ClientTest, TheEnvironmentGivesTheAddressTheWorkerAndTheirNumber) {
  const absl::Cleanup restore = [] {
    for (const char* name : {"STEPWELL_ADDRESS", "RANK", "WORLD_SIZE"}) unsetenv(name);
  };
  setenv("STEPWELL_ADDRESS", server_.address().c_str(), 1);
  setenv("RANK", "1", 1);
  setenv("WORLD_SIZE", "2", 1);
  ASSERT_OK_AND_ASSIGN(const Client client,
                       DespiteTimeouts([] { return Client::Connect(); }, Unavailable.code));
  auto other = std::async(std::launch::async,
                          [&] { return Open(client, {.mode = Sync{2}, .worker = "0"}); });
  ASSERT_OK_AND_ASSIGN(const Model model, Open(client));
  EXPECT_EQ(model.worker(), "1");
  EXPECT_OK(other.get());

  setenv("WORLD_SIZE", "two", 1);
  EXPECT_THAT(Open(client), FailsWith(InvalidArgument.code, "WORLD_SIZE"));
}

TEST_F(ClientTest, ViewsAreRefreshedInPlaceAcrossStepsAdditionsAndMoves) {
  ASSERT_OK_AND_ASSIGN(Model opened, Open(Connect()));
  const std::span<const float>& w = opened.params().at("w");
  const float* const memory = w.data();
  const std::vector<int64_t> count = {int64_t{1} << 60};
  ASSERT_OK(opened.Add({{"b", {2}, ones_}}, {{"count", {}, count}}));

  Model model = std::move(opened);
  ASSERT_OK_AND_ASSIGN(const Reply reply,
                       model.Step({{"w", ones_}}, {.cursor = "here", .scalars = {{"loss", 0.5}}}));
  EXPECT_EQ(w.data(), memory);
  EXPECT_THAT(w, ElementsAre(-1, -1));
  EXPECT_THAT(model.params().at("b"), ElementsAre(1, 1));
  EXPECT_THAT(std::get<std::span<const int64_t>>(model.buffers().at("count")),
              ElementsAre(count[0]));
  EXPECT_EQ(model.cursor(), "here");
  EXPECT_THAT(reply.contributors, ElementsAre("0"));
  EXPECT_THAT(reply.scalars, ElementsAre(Pair("loss", 0.5)));
}

TEST_F(ClientTest, ResumingInAnotherOrderStillStepsTheNamedTensorAndIsLogged) {
  const Client client = Connect();
  ASSERT_OK_AND_ASSIGN(Model model, client.Open("m", {{"a", {2}, zeros_}, {"b", {2}, zeros_}},
                                                {.optimizer = SGD{.lr = 1}}));
  EXPECT_FALSE(model.resumed());
  ASSERT_OK(model.Skip());

  ::testing::internal::CaptureStderr();
  auto resumed = client.Open("m", {{"b", {2}, ones_}, {"a", {2}, ones_}});
  EXPECT_EQ(::testing::internal::GetCapturedStderr(), "resumed m at step 1\n");
  ASSERT_OK(resumed);
  ASSERT_OK(resumed->Step({{"b", ones_}}));
  EXPECT_THAT(resumed->params().at("a"), Each(0));
  EXPECT_THAT(resumed->params().at("b"), Each(-1));
}

TEST_F(ClientTest, AGroupWithoutARateKeepsTheModels) {
  const Client client = Connect();
  const std::vector<Group> groups = {{{"a"}, SGD{.weight_decay = 0.5}}, {{"b"}, SGD{.lr = 4}}};
  ASSERT_OK_AND_ASSIGN(Model model, client.Open("m", {{"a", {2}, ones_}, {"b", {2}, ones_}},
                                                {.optimizer = SGD{.lr = 1}, .groups = groups}));
  ASSERT_OK(model.Step({{"a", ones_}}));
  EXPECT_THAT(model.params().at("a"), Each(1 - 1.5));

  const std::vector<Group> upwards = {{{"b"}, SGD{.weight_decay = 1, .maximize = true}}};
  ASSERT_OK(model.Step({{"b", zeros_}}, {.groups = upwards}));
  EXPECT_THAT(model.params().at("b"), Each(1 - 4));
  ASSERT_OK(model.Step({{"b", ones_}}, {.lr = 2, .groups = upwards}));
  EXPECT_THAT(model.params().at("b"), Each(-3 + 2 * (1 + 3)));

  EXPECT_THAT(client.Open("m", {}, {.groups = groups}), FailsWith(InvalidArgument.code, "no lr"));
}

TEST_F(ClientTest, ALearningRateOverridesEveryGroupThatIsNotItselfOverridden) {
  ASSERT_OK_AND_ASSIGN(
      Model model, Connect().Open("m", {{"a", {2}, zeros_}, {"b", {2}, zeros_}, {"c", {2}, zeros_}},
                                  {.optimizer = SGD{.lr = 1},
                                   .groups = {{{"b", "c"}, SGD{.lr = 2, .maximize = true}}}}));
  const std::vector<NamedValues> gradients = {{"a", ones_}, {"b", ones_}, {"c", ones_}};

  ASSERT_OK(model.Step(gradients, {.lr = 10, .groups = {{{"c"}, SGD{.lr = 100}}}}));
  ASSERT_OK(model.Step(gradients));
  EXPECT_THAT(model.params().at("a"), Each(-10 - 1));
  EXPECT_THAT(model.params().at("b"), Each(10 + 2));
  EXPECT_THAT(model.params().at("c"), Each(-100 + 2));
}

TEST_F(ClientTest, TensorsThatStraddleFramesArriveWholeOnEveryWire) {
  std::vector<float> gradient(1'200'001);
  for (size_t i = 0; i < gradient.size(); ++i) gradient[i] = static_cast<float>(i % 251);
  const std::vector<float> none;
  const Client client = Connect();
  for (const Wire wire : {Wire::kF32, Wire::kBF16, Wire::kF16}) {
    ASSERT_OK_AND_ASSIGN(
        Model model,
        client.Open("m",
                    {{"w", {2}, zeros_}, {"big", {gradient.size()}, gradient}, {"no", {0}, none}},
                    {.optimizer = SGD{.lr = 1, .maximize = true}, .wire = wire}));
    ASSERT_OK(model.Step({{"w", ones_}, {"no", none}, {"big", gradient}}));
    EXPECT_THAT(model.params().at("w"), Each(1));
    EXPECT_TRUE(std::ranges::equal(model.params().at("big"), gradient,
                                   [](float got, float sent) { return got == 2 * sent; }));
    ASSERT_OK(client.Delete("m"));
  }
}

TEST_F(ClientTest, MistakesNameTheWorkerTheTensorAndTheRemedy) {
  const std::vector<float> three = {1, 2, 3};
  const std::vector<int64_t> integers = {1, 2};
  ASSERT_OK_AND_ASSIGN(Model model, Open(Connect(), {.buffers = {{"n", {2}, integers}}}));
  const auto refused = [](const std::string& text) {
    return FailsWith(InvalidArgument.code, "worker \"0\": " + text);
  };

  EXPECT_THAT(model.Step({{"x", ones_}}), refused("the model has no tensor \"x\"; check"));
  EXPECT_THAT(model.Step({{"w", three}}),
              refused("parameter \"w\" has shape [2] but was sent 3 values; send 2"));
  EXPECT_THAT(model.Step({{"w", ones_}, {"w", ones_}}), refused("parameter \"w\" is listed twice"));
  EXPECT_THAT(model.Step({{"n", integers}}), refused("buffer \"n\" takes no gradient"));
  EXPECT_THAT(model.Step({}, {.buffers = {{"n", ones_}}}),
              refused("buffer \"n\" was sent the wrong type; send int64_t"));
  EXPECT_THAT(model.Add({{"x", {2, 2}, three}}), refused("parameter \"x\" has shape [2, 2] but 3"));
  EXPECT_THAT(model.Add({{"\xff", {2}, ones_}}), refused("the tensor name \"\\xff\" is not text"));

  const std::vector<float> nan(2, std::numeric_limits<float>::quiet_NaN());
  EXPECT_THAT(model.Step({{"w", nan}}, {.cursor = "lost"}), FailsWith(NonFinite.code, "\"w\""));
  ASSERT_OK(model.Step({{"w", ones_}}));
  EXPECT_EQ(model.global_step(), 1);
  EXPECT_EQ(model.cursor(), std::nullopt);
}

TEST_F(ClientTest, AStepRidesOutARestart) {
  ASSERT_OK_AND_ASSIGN(Model model, Open(Connect()));
  ASSERT_OK(model.Step({{"w", ones_}}));
  server_.Kill();
  auto reply = std::async(std::launch::async, [&] { return model.Step({{"w", ones_}}); });
  server_.Restart();
  ASSERT_OK(reply.get());
  EXPECT_THAT(model.params().at("w"), Each(-2));
}

TEST_F(ClientTest, APushInDoubtIsSettledOnceByTheNextCall) {
  Model other = OpenPair().second;
  Model impatient = ReopenImpatiently({.mode = Sync{2}});
  const auto step = [&] { return impatient.Step({{"w", ones_}}, {.cursor = "after"}); };
  const std::string awaited = "waiting for worker \"1\"";
  EXPECT_THAT(AwaitTimeout(step, awaited), FailsWith(Timeout.code, awaited));
  ASSERT_OK(other.Step({{"w", ones_}}));

  ASSERT_OK(other.Close());
  const auto skip = [&] { return impatient.Skip(); };
  EXPECT_THAT(DespiteTimeouts(skip), FailsWith(InvalidArgument.code, "in doubt"));
  EXPECT_EQ(impatient.global_step(), 1);
  ASSERT_OK_AND_ASSIGN(const Reply next, DespiteTimeouts(skip));
  EXPECT_EQ(next.global_step, 2);
  EXPECT_EQ(impatient.cursor(), "after");
  EXPECT_THAT(impatient.params().at("w"), Each(-1));
}

TEST_F(ClientTest, APushInDoubtKeepsItsOwnCopyOfTheGradients) {
  ASSERT_OK(Open(Connect()));
  Model model = ReopenImpatiently();
  server_.Kill();
  std::vector<float> gradient = {1, 2};
  EXPECT_THAT(model.Step({{"w", gradient}}),
              FailsWith(Timeout.code, server_.address() + " is unreachable"));
  std::ranges::fill(gradient, 100);

  server_.Restart();
  ASSERT_OK(DespiteTimeouts([&] { return model.Pull(); }));
  EXPECT_THAT(model.params().at("w"), ElementsAre(-1, -2));
}

TEST_F(ClientTest, APushToAFrozenServerTimesOutAndLetsGoOfTheGradients) {
  std::vector<float> values(size_t{8} << 20, 1);  // More than sockets buffer.
  ASSERT_OK(Connect().Open("m", {{"w", {values.size()}, values}}, {.optimizer = SGD{.lr = 1}}));
  Model model = ReopenImpatiently();
  kill(server_.pid(), SIGSTOP);
  EXPECT_THAT(model.Step({{"w", values}}), FailsWith(Timeout.code, server_.address()));
  std::ranges::fill(values, 100);
  kill(server_.pid(), SIGCONT);

  ASSERT_TRUE(Eventually([&] { return model.Pull().ok(); }));
  EXPECT_EQ(model.global_step(), 1);
  EXPECT_EQ(std::ranges::count(model.params().at("w"), 0), std::ssize(values));
}

TEST_F(ClientTest, APushThatFillsTheRingOfAFrozenServerCountsOnce) {
  std::vector<float> values(size_t{2} << 20, 1);
  ASSERT_OK(Connect().Open("m", {{"w", {values.size()}, values}}, {.optimizer = SGD{.lr = 1}}));
  Model model = ReopenImpatiently({}, Transport::kAuto);
  ASSERT_OK(DespiteTimeouts([&] { return model.Skip(); }));
  kill(server_.pid(), SIGSTOP);
  EXPECT_THAT(model.Step({{"w", values}}), FailsWith(Timeout.code, server_.address()));
  std::ranges::fill(values, 100);
  kill(server_.pid(), SIGCONT);

  ASSERT_TRUE(Eventually([&] { return model.Pull().ok(); }));
  EXPECT_EQ(model.global_step(), 2);
  EXPECT_EQ(std::ranges::count(model.params().at("w"), 0), std::ssize(values));
}

TEST_F(ClientTest, AnInt8PushOfManyFramesIsCutBetweenBlocks) {
  // Each block's scale is exactly 1, 2 or 4, and a cut anywhere else would give it another.
  std::vector<float> gradient((size_t{3} << 20) + 5);
  for (size_t i = 0; i < gradient.size(); ++i) {
    gradient[i] = static_cast<float>((i % 256 == 0 ? 127 : i % 100) << (i / 256 % 3));
  }
  for (const Transport transport : {Transport::kTcp, Transport::kAuto}) {
    const Client client = Connect(kPatience, transport);
    ASSERT_OK_AND_ASSIGN(Model model,
                         client.Open("m", {{"b", {2}, zeros_}, {"w", {gradient.size()}, gradient}},
                                     {.optimizer = SGD{.lr = 1}, .wire = Wire::kInt8}));
    ASSERT_OK(model.Step({{"b", ones_}, {"w", gradient}}));
    EXPECT_EQ(std::ranges::count(model.params().at("w"), 0), std::ssize(gradient));
    ASSERT_OK(client.Delete("m"));
  }
}

TEST_F(ClientTest, AZeroThatTheServerWouldTakeForTheDefaultIsRefused) {
  EXPECT_THAT(Open(Connect(), {.mode = Async{.pushes_per_step = 0}, .worker = "a"}),
              FailsWith(InvalidArgument.code, "pushes_per_step"));
  EXPECT_THAT(Open(Connect(), {.mode = Elastic{.lease = absl::ZeroDuration()}, .worker = "a"}),
              FailsWith(InvalidArgument.code, "lease"));
}

TEST_F(ClientTest, OnlyCloseFinishesAWorker) {
  const Client client = Connect();
  ASSERT_OK(Open(client));
  ASSERT_OK_AND_ASSIGN(Reader reader, client.Read("m"));
  EXPECT_FALSE(reader.finished());

  ASSERT_OK_AND_ASSIGN(Model model, Open(client));
  ASSERT_OK(model.Close());
  EXPECT_OK(model.Close());
  EXPECT_THAT(model.Skip(), FailsWith(InvalidArgument.code, "is closed"));
  ASSERT_OK(reader.Pull({.after = 0}));
  EXPECT_TRUE(reader.finished());
}

TEST_F(ClientTest, FencedIsFinalWithoutAskingTheServerAgain) {
  const Client client = Connect();
  ASSERT_OK_AND_ASSIGN(Model old, Open(client));
  ASSERT_OK(Open(client));
  EXPECT_THAT(old.Step({{"w", ones_}}), FailsWith(Fenced.code, ""));
  server_.Kill();
  EXPECT_THAT(old.Pull(), FailsWith(Fenced.code, ""));
  EXPECT_THAT(old.Close(), FailsWith(Fenced.code, ""));
}

TEST_F(ClientTest, AReaderFollowsARestoreWhileACheckpointStandsStill) {
  const Client client = Connect();
  ASSERT_OK_AND_ASSIGN(Model model, Open(client));
  ASSERT_OK(client.Checkpoint("m", "start"));
  ASSERT_OK(model.Add({{"b", {2}, ones_}}));
  ASSERT_OK(model.Step({{"w", ones_}}));
  ASSERT_OK_AND_ASSIGN(const Reader kept, client.Read("m", {.checkpoint = "start"}));
  EXPECT_THAT(kept.params(), ElementsAre(Pair("w", Each(0))));

  ASSERT_OK_AND_ASSIGN(Reader live, client.Read("m"));
  const std::span<const float> w = live.params().at("w");
  EXPECT_THAT(w, Each(-1));
  ASSERT_OK(client.Restore("m", "start"));
  ASSERT_OK(live.Pull({.after = 1}));
  EXPECT_THAT(live.params(), ElementsAre(Key("w")));
  EXPECT_THAT(w, Each(0));
  EXPECT_THAT(model.Skip(), FailsWith(RolledBack.code, ""));
}

}  // namespace
}  // namespace stepwell::testing
