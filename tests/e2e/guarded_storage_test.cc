// Loss that a checksum or a client can witness is reported, never papered over.

#include <sys/resource.h>

#include <csignal>
#include <filesystem>
#include <fstream>

#include "storage/format_version.h"
#include "storage/volume/volume.h"
#include "tests/e2e/harness.h"
#include "tests/e2e/raw_call.h"

namespace stepwell::testing {
namespace {

namespace fs = std::filesystem;

// Flips a bit wherever `needle` is stored under `directory`, and returns the number of such files.
int Damage(const fs::path& directory, const std::string& needle) {
  int damaged = 0;
  for (const fs::directory_entry& file : fs::recursive_directory_iterator(directory)) {
    if (!file.is_regular_file()) continue;
    const size_t position = ReadFile(file).find(needle);
    if (position == std::string::npos) continue;
    std::fstream stream(file.path(), std::ios::in | std::ios::out | std::ios::binary);
    stream.seekp(static_cast<std::streamoff>(position)).put(static_cast<char>(needle[0] ^ 1));
    ++damaged;
  }
  return damaged;
}

std::string SomeBytesOf(const Tensors& tensors) {
  return {reinterpret_cast<const char*>(&tensors.at("w")[1000]), 32};
}

TEST(Guarded, AnEmptyVolumeIsStateLostEvenOnceTheModelIsCreatedAgain) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Model idle = server.Create({{"w", {0}}}, {}, "idle");
  Must(Step(worker, kOne));
  server.Kill();
  fs::remove_all(server.data_dir());

  server.Restart();

  EXPECT_THAT(idle.Pull(), FailsWith(StateLost.code, "\"idle\""));
  Model newcomer = server.Create({{"w", {0}}});
  Must(Step(newcomer, kOne));
  EXPECT_THAT(Step(worker, kOne), FailsWith(StateLost.code, "\"m\""));
  EXPECT_EQ(server.Status().global_step, 1);
}

// A server whose data directory can be put back as it was.
class BackedUpServer : public TestServer {
 public:
  void BackUp() {
    Kill();
    fs::copy(data_dir(), backup_.path(), fs::copy_options::recursive);
    Restart();
  }

  void Revert() {
    Kill();
    fs::remove_all(data_dir());
    fs::copy(backup_.path(), data_dir(), fs::copy_options::recursive);
    Restart();
  }

 private:
  TempDir backup_;
};

TEST(Guarded, AVolumeThatLacksAnAcknowledgedStepIsStateLost) {
  BackedUpServer server;
  Model worker = server.Create({{"w", {0}}});
  server.BackUp();
  Must(Step(worker, kOne));
  Reader reader = Must(server.client().Read("m"));

  server.Revert();

  EXPECT_THAT(Step(worker, kOne), FailsWith(StateLost.code, "\"m\""));
  EXPECT_THAT(reader.Pull(), FailsWith(StateLost.code, "\"m\""));
  EXPECT_EQ(server.Status().global_step, 0);
}

TEST(Guarded, AVolumeThatLacksASessionAGenerationOrAModelIsStateLost) {
  BackedUpServer server;
  server.Create({{"w", {0}}}, {}, "reopened");
  server.Create({{"w", {0}}}, {}, "restored");
  Must(server.client().Checkpoint("restored", "start"));
  server.BackUp();
  Model reopened = server.Resume("0", "reopened");
  Must(server.client().Restore("restored", "start"));
  Model restored = server.Resume("0", "restored");
  Model created = server.Create({{"w", {0}}}, {}, "created");

  server.Revert();

  EXPECT_THAT(Step(reopened, kOne), FailsWith(StateLost.code, "\"reopened\""));
  EXPECT_THAT(Step(restored, kOne), FailsWith(StateLost.code, "\"restored\""));
  EXPECT_THAT(Step(created, kOne), FailsWith(StateLost.code, "\"created\""));
}

// Restarts a server whose model "m" is damaged. No start may tidy the damage away.
void ExpectQuarantine(TestServer& server, const std::string& mention) {
  for (int start = 0; start < 2; ++start) {
    server.Restart();
    EXPECT_THAT(server.client().Read("m"), FailsWith(StateLost.code, "quarantined"));
    EXPECT_THAT(server.client().Open("m", {}), FailsWith(StateLost.code, mention));
    EXPECT_THAT(server.Status().problem, ::testing::HasSubstr(mention));
  }
}

TEST(Guarded, ACorruptLogQuarantinesItsModelAloneUntilItIsRestored) {
  TestServer server;
  Model bystander = server.Create({{"w", {0}}}, {}, "bystander");
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));
  Must(server.client().Checkpoint("m", "sound"));
  for (const char* cursor : {"the second step", "the third step", "the fourth step"}) {
    Must(Step(worker, kOne, {.cursor = cursor}));
  }
  server.Kill();
  ASSERT_GT(Damage(server.data_dir(), "the third step"), 0);

  ExpectQuarantine(server, "checksum");

  EXPECT_THAT(Step(worker, kOne), FailsWith(StateLost.code, "quarantined"));
  EXPECT_EQ(Must(Step(bystander, kOne)).global_step, 1);
  EXPECT_EQ(server.Read("m", "sound"), (Tensors{{"w", {-1}}}));
  Must(server.client().Restore("m", "sound"));
  EXPECT_EQ(server.Status().problem, "");
  worker = server.Resume();
  Must(Step(worker, kOne));
  server.Restart();
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-2}}}));
}

TEST(Guarded, ACorruptGradientInTheLastStepQuarantinesTheModel) {
  TestServer server;
  const Tensors gradients = Noise({{"w", Floats(kFloatsPerMiB)}}, 1);
  Model worker = server.Create(Filled(gradients, 0));
  Must(Step(worker, gradients));
  server.Kill();
  ASSERT_GT(Damage(server.data_dir(), SomeBytesOf(gradients)), 0);

  ExpectQuarantine(server, "checksum");
}

TEST(Guarded, ACorruptSnapshotQuarantinesTheModelUntilItIsDeleted) {
  TestServer server({"--durability", "snapshot"});
  const Tensors params = Noise({{"w", Floats(kFloatsPerMiB)}}, 1);
  server.Create(params);
  ASSERT_EQ(server.Terminate(), 0);
  ASSERT_GT(Damage(server.data_dir(), SomeBytesOf(params)), 0);

  ExpectQuarantine(server, "checksum");

  Must(server.client().Delete("m"));
  server.Create({{"w", {5}}});
  EXPECT_EQ(server.Read(), (Tensors{{"w", {5}}}));
}

TEST(Guarded, AModelWhoseCatalogEntryIsLostKeepsItsNameAndCanBeRestored) {
  TestServer server;
  Model worker = server.Create({{"w", {0}}});
  Must(Step(worker, kOne));
  Must(server.client().Checkpoint("m", "sound"));
  server.Kill();
  const fs::path entry =
      server.data_dir() / storage::kModelsFolder / std::to_string(worker.generation()) / "entry";
  const std::string garbage(fs::file_size(entry), 'x');
  std::ofstream(entry) << garbage;

  ExpectQuarantine(server, "catalog entry");

  Must(server.client().Restore("m", "sound"));
  server.Restart();
  EXPECT_EQ(server.Read(), (Tensors{{"w", {-1}}}));
}

TEST(Guarded, ANewerFormatRefusesStartUp) {
  TestServer server;
  ASSERT_EQ(server.Terminate(), 0);
  const auto files = storage::NewPosixFileSystem();
  const fs::path path = server.data_dir() / storage::kLabelFile;
  stored::VolumeLabel label;
  Must(storage::ReadMessageFile(*files, path, label));
  label.set_format_version(storage::kFormatVersion + 1);
  Must(storage::WriteMessageFile(*files, path, label));

  EXPECT_THAT(server.TryRestart(), FailsWith(Unavailable.code, "format"));
}

TEST(Guarded, AFailedCommitIsInDoubtUntilStorageReopens) {
  std::signal(SIGXFSZ, SIG_IGN);  // Inherited, so that a write past the limit fails and no more.
  TestServer server;
  server.Create({{"w", {0}}});
  const RawWorker worker(server.address());
  const std::string push = "slices { name: 'w' floats: 1 } push { sequence: 1 }";
  const rlimit no_writes = {0, 0};
  ASSERT_EQ(prlimit(server.pid(), RLIMIT_FSIZE, &no_writes, nullptr), 0);

  EXPECT_EQ(worker.Push(push).status().code(), Unavailable.code);

  EXPECT_EQ(worker.Push(push).status().code(), Unavailable.code);
  EXPECT_NE(Must(server.client().Status()).storage_error, "");
  EXPECT_EQ(server.Get("/healthz").status, 503);
  EXPECT_EQ(server.Read(), (Tensors{{"w", {0}}}));
  server.Restart();
  EXPECT_EQ(Must(worker.Push(push)).tensors, (Tensors{{"w", {-1}}}));
}

}  // namespace
}  // namespace stepwell::testing
