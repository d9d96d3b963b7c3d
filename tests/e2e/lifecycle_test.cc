// The server as a process: starting, refusing to start, being probed, and stopping.

#include <algorithm>

#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

using ::testing::HasSubstr;

void ExpectOneLineError(const std::string& listen, const std::string& admin,
                        const std::filesystem::path& data_dir, const std::string& mention) {
  const ProgramResult result = RunProgram({ProgramPath("stepwell-server"), "--listen", listen,
                                           "--admin", admin, "--data-dir", data_dir});
  EXPECT_EQ(result.exit_code, 1);
  EXPECT_THAT(result.err, HasSubstr(mention));
  EXPECT_EQ(std::count(result.err.begin(), result.err.end(), '\n'), 1) << result.err;
}

TEST(Lifecycle, ATakenPortIsAOneLineError) {
  const TestServer server;
  const TempDir other;

  ExpectOneLineError(server.address(), "127.0.0.1:0", other.path(), server.address());
  ExpectOneLineError("127.0.0.1:0", server.admin_address(), other.path(), server.admin_address());
}

TEST(Lifecycle, ALockedDirectoryIsAOneLineErrorThatHarmsNothing) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});

  ExpectOneLineError("127.0.0.1:0", "127.0.0.1:0", server.data_dir(), server.data_dir());

  Must(Step(worker, {{"w", {1}}}));
  server.Restart();
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-1}}}));
}

TEST(Lifecycle, TheAdminPortServesProbesAndMetrics) {
  const TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, {{"w", {1}}}));

  EXPECT_EQ(server.Get("/healthz").status, 200);
  EXPECT_EQ(server.Get("/readyz").status, 200);
  EXPECT_EQ(server.Get("/nothing").status, 404);
  const HttpResponse metrics = server.Get("/metrics");
  EXPECT_THAT(metrics.headers, HasSubstr("text/plain; version=0.0.4"));
  EXPECT_THAT(metrics.body, HasSubstr("stepwell_steps_total{model=\"m\"} 1"));
}

TEST(Lifecycle, TheLogNamesTheInstructionSet) {
  const TestServer server({"--simd", "scalar"});

  EXPECT_THAT(server.Log(), HasSubstr("SIMD target scalar"));
}

TEST(Lifecycle, GrpcHealthAndReflectionAnswer) {
  const TestServer server;
  const std::string serving = "\x08\x01";         // status: SERVING
  const std::string list_services = "\x3a\x01*";  // list_services: "*"

  EXPECT_EQ(
      Must(RawCall(server.address(), "/grpc.health.v1.Health/Check").SendBytes("").ReadBytes()),
      serving);
  RawCall reflection(server.address(),
                     "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo");
  EXPECT_THAT(Must(reflection.SendBytes(list_services).ReadBytes()),
              HasSubstr("stepwell.v1.ParameterServer"));
}

TEST(Lifecycle, SigtermEndsWaitsAndStalledStreamsAndTakesASnapshot) {
  TestServer server;
  const Tensors zeros = {{"w", Floats(16 * kFloatsPerMiB)}, {"x", {0}}};
  std::vector<Model> workers = server.CreateSync(2, zeros);
  StepAll(workers, {zeros, zeros});
  PendingReply waiting = server.Stage(workers[0], {{"x", {2}}});
  const RawCall half_sent =
      RawWorker(server.address(), "1").Start("Step", "slices { name: 'w' floats: 1 }");
  RawCall stalled(server.address(), "Pull");
  Must(stalled.Send("model: 'm'").BeginUpdate());
  RawCall watching(server.address(), "Pull");
  Must(watching.Send("model: 'absent' wait: true").Read());

  EXPECT_EQ(server.Terminate(), 0);

  EXPECT_EQ(watching.Finish().code(), Unavailable.code);
  server.Restart();
  EXPECT_EQ(server.Status().snapshot_step, 1);
  workers[1] = server.Resume("1");
  Must(Step(workers[1], {{"x", {4}}}));
  EXPECT_EQ(Must(waiting.get()).global_step, 2);
  EXPECT_EQ(server.Read().at("x"), Floats{-3});
}

}  // namespace
}  // namespace stepwell::testing
