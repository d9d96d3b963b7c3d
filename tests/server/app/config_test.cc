#include <gtest/gtest.h>

#include <csignal>
#include <fstream>
#include <map>
#include <string>
#include <vector>

#include "base/errors.h"
#include "server/app/load_config.h"
#include "server/partition/limits.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::server {
namespace {

using ::testing::ElementsAre;
using ::testing::HasSubstr;

auto IsRefused(const std::string& text) { return testing::FailsWith(InvalidArgument.code, text); }

class ConfigTest : public ::testing::Test {
 protected:
  absl::StatusOr<ServerConfig> Load(std::vector<const char*> arguments = {}) const {
    arguments.insert(arguments.begin(), "stepwell-server");
    ASSIGN_OR_RETURN(const CommandLine line, ParseCommandLine(arguments));
    return LoadConfig(line.flags, [this](const char* name) {
      const auto variable = variables_.find(name);
      return variable == variables_.end() ? nullptr : variable->second.c_str();
    });
  }

  absl::StatusOr<ServerConfig> LoadFile(const std::string& text,
                                        std::vector<const char*> arguments = {}) const {
    std::ofstream(file_, std::ios::binary) << text;
    arguments.insert(arguments.end(), {"--config", file_.c_str()});
    return Load(arguments);
  }

  const testing::TempDir directory_;
  const std::string file_ = directory_.path() / "stepwell.toml";
  std::map<std::string, std::string> variables_;
};

TEST_F(ConfigTest, DefaultsAreTheDocumentedOnes) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, Load());
  EXPECT_EQ(config.listen.ToString(), "127.0.0.1:7450");
  EXPECT_EQ(config.admin.ToString(), "127.0.0.1:7451");
  EXPECT_EQ(config.data_dir, "stepwell-data");
  EXPECT_EQ(config.models.durability, Durability::kJournal);
  EXPECT_EQ(config.models.snapshot_every, absl::Seconds(60));
  EXPECT_EQ(config.models.checkpoint_every, absl::Minutes(30));
  EXPECT_EQ(config.models.keep_checkpoints, std::nullopt);
  EXPECT_FALSE(config.memory_limit.has_value());
  EXPECT_FALSE(config.threads.has_value());
}

TEST_F(ConfigTest, StandbysAndBackupsNeedSettingsThatFitTogether) {
  const char* const arbiter = "--arbiter=etcd://etcd:2379/job";
  EXPECT_THAT(Load({"--min-copies=2"}).status(), IsRefused("needs --arbiter"));
  EXPECT_THAT(Load({"--keep-backups=2"}).status(), IsRefused("needs --backup-to"));
  EXPECT_THAT(Load({arbiter, "--durability=snapshot"}).status(), IsRefused("journal"));
  EXPECT_THAT(Load({arbiter, "--lease=10ms"}).status(), IsRefused("at least 200ms"));
  EXPECT_THAT(Load({arbiter, "--listen=0.0.0.0:7450"}).status(), IsRefused("--advertise"));
  EXPECT_THAT(Load({arbiter, "--advertise=[::]:7450"}).status(), IsRefused("cannot connect"));

  ASSERT_OK_AND_ASSIGN(const ServerConfig config,
                       Load({arbiter, "--listen=0.0.0.0:7450", "--advertise=a:7450"}));
  EXPECT_EQ(config.advertise.value_or(HostPort()).ToString(), "a:7450");
  EXPECT_EQ(config.copy.lease, absl::Seconds(5));
  EXPECT_EQ(config.copy.min_copies, 1);
}

TEST_F(ConfigTest, EachFlagSetsItsField) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config,
                       Load({"--listen=[::1]:1", "--admin=localhost:2", "--data-dir=my data",
                             "--durability=snapshot", "--snapshot-every=5s", "--checkpoint-every=0",
                             "--keep-checkpoints=7", "--memory-limit=2GiB", "--threads=5",
                             "--simd=AVX2", "--log-format=json", "--port-file=ports"}));
  EXPECT_EQ(config.listen.ToString(), "[::1]:1");
  EXPECT_EQ(config.admin.ToString(), "localhost:2");
  EXPECT_EQ(config.data_dir, "my data");
  EXPECT_EQ(config.models.durability, Durability::kSnapshot);
  EXPECT_EQ(config.models.snapshot_every, absl::Seconds(5));
  EXPECT_EQ(config.models.checkpoint_every, absl::ZeroDuration());
  EXPECT_EQ(config.models.keep_checkpoints, 7);
  EXPECT_EQ(config.memory_limit, uint64_t{2} << 30);
  EXPECT_EQ(config.threads, 5);
  EXPECT_EQ(config.simd, "avx2");
  EXPECT_EQ(config.log_format, LogFormat::kJson);
  EXPECT_EQ(config.port_file, "ports");
}

TEST_F(ConfigTest, AFlagBeatsItsVariableWhichBeatsItsKey) {
  variables_ = {{"STEPWELL_THREADS", "2"}, {"STEPWELL_KEEP_CHECKPOINTS", "2"}};
  ASSERT_OK_AND_ASSIGN(
      const ServerConfig config,
      LoadFile("threads = 3\nkeep-checkpoints = 3\ndata-dir = 'file'", {"--threads", "1"}));
  EXPECT_EQ(config.threads, 1);
  EXPECT_EQ(config.models.keep_checkpoints, 2);
  EXPECT_EQ(config.data_dir, "file");
}

TEST_F(ConfigTest, TheLastOfARepeatedFlagCounts) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, Load({"--threads", "1", "--threads", "4"}));
  EXPECT_EQ(config.threads, 4);
}

TEST_F(ConfigTest, AVariableCanNameTheFile) {
  std::ofstream(file_) << "threads = 6";
  variables_ = {{"STEPWELL_CONFIG", file_}};
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, Load());
  EXPECT_EQ(config.threads, 6);
}

TEST_F(ConfigTest, AnEmptyVariableIsUnsetAndALineEndingIsDropped) {
  variables_ = {{"STEPWELL_THREADS", ""}, {"STEPWELL_DATA_DIR", "data\r"}};
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, Load());
  EXPECT_FALSE(config.threads.has_value());
  EXPECT_EQ(config.data_dir, "data");
}

TEST_F(ConfigTest, AFileMayComeFromWindowsWithUnderscoresAndBareNumbers) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config,
                       LoadFile("\xEF\xBB\xBF"
                                "data_dir = 'data'\r\nsnapshot_every = 1.5\r\n"
                                "memory-limit = 1_234_567_890\r\nthreads = \"4\"\r\n"));
  EXPECT_EQ(config.data_dir, "data");
  EXPECT_EQ(config.models.snapshot_every, absl::Milliseconds(1500));
  EXPECT_EQ(config.memory_limit, 1'234'567'890U);
  EXPECT_EQ(config.threads, 4);
}

TEST_F(ConfigTest, AFileMayBeUtf16) {
  std::string saved = "\xFF\xFE";
  for (const char letter : std::string("threads = 4\r\n")) saved += {letter, '\0'};
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, LoadFile(saved));
  EXPECT_EQ(config.threads, 4);
}

TEST_F(ConfigTest, AnEmptyFileSetsNothing) { EXPECT_OK(LoadFile("")); }

TEST_F(ConfigTest, AMistakeInAFileIsReportedWithItsLine) {
  EXPECT_THAT(LoadFile("threads = 1\n\ndata-dri = 'x'"),
              IsRefused(R"(stepwell.toml" line 3: unknown key "data-dri")"));
  EXPECT_THAT(LoadFile("[server]\nthreads = 1"), IsRefused(R"(line 1: unknown key "server")"));
  EXPECT_THAT(LoadFile("config = 'other.toml'"), IsRefused(R"(unknown key "config")"));
  EXPECT_THAT(LoadFile("\nsnapshot-every = 60s"), IsRefused("line 2: "));
  EXPECT_THAT(LoadFile("threads = [1]"), IsRefused("line 1: threads must be a string, a number"));
  EXPECT_THAT(LoadFile("data-dir = 'a'\ndata_dir = 'b'"), IsRefused("line 2: data_dir repeats"));
}

TEST_F(ConfigTest, AControlCharacterInASyntaxErrorIsEscaped) {
  EXPECT_THAT(LoadFile("insecure = fal\fe"), IsRefused(R"(saw 'fal\x0c')"));
}

TEST_F(ConfigTest, NoNestingInAFileOverflowsTheStack) {
  const auto key = [](size_t dots) {
    std::string text = "a";
    for (size_t i = 0; i < dots; ++i) text += ".a";
    return text;
  };
  EXPECT_THAT(LoadFile(key(4096) + " = 1"), IsRefused("unknown key"));
  EXPECT_THAT(LoadFile(key(200'000) + " = 1"), IsRefused("over 4096 dots"));
  EXPECT_THAT(LoadFile("[" + key(200'000) + "]"), IsRefused("over 4096 dots"));
  EXPECT_THAT(LoadFile("a = " + std::string(200'000, '[')), IsRefused("depth"));
}

TEST_F(ConfigTest, AFileThatCannotBeReadIsReportedWithTheReason) {
  EXPECT_THAT(Load({"--config", file_.c_str()}), IsRefused("No such file"));
  EXPECT_THAT(Load({"--config", directory_.path().c_str()}), IsRefused("Is a directory"));
  EXPECT_THAT(LoadFile(std::string("threads\0", 8)), IsRefused("save it as UTF-8"));
  EXPECT_THAT(LoadFile(std::string(2 << 20, '#')), IsRefused("over 1.0 MiB"));
}

TEST_F(ConfigTest, ABadValueIsReportedWithItsSource) {
  EXPECT_THAT(Load({"--durability", "always"}),
              IsRefused(R"(--durability is "always": expected journal or snapshot)"));
  EXPECT_THAT(LoadFile("threads = 0"), IsRefused(R"(line 1: threads is "0": expected a whole)"));
  variables_ = {{"STEPWELL_LISTEN", "7450"}};
  EXPECT_THAT(Load(), IsRefused(R"(STEPWELL_LISTEN is "7450": expected HOST:PORT)"));
}

TEST_F(ConfigTest, ValuesThatCouldNotWorkAreRefused) {
  EXPECT_THAT(Load({"--memory-limit", "8"}), IsRefused("at least 64.0 MiB"));
  EXPECT_THAT(Load({"--snapshot-every", "0"}), IsRefused("above zero"));
  EXPECT_THAT(Load({"--keep-checkpoints", "0"}), IsRefused("from 1 to"));
  EXPECT_THAT(Load({"--data-dir", "~/data"}), IsRefused("write the path in full"));
  EXPECT_THAT(Load({"--data-dir", ""}), IsRefused("--data-dir"));
}

TEST_F(ConfigTest, UnknownAndIncompleteArgumentsAreRefused) {
  EXPECT_THAT(Load({"--data-dri", "x"}), IsRefused(R"(unknown argument "--data-dri")"));
  EXPECT_THAT(Load({"serve"}), IsRefused(R"(unknown argument "serve")"));
  EXPECT_THAT(Load({"--threads"}), IsRefused("--threads"));
}

TEST_F(ConfigTest, AServerIsAloneUnlessItsClusterListsOthers) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig plain, Load());
  EXPECT_TRUE(plain.models.alone());
  ASSERT_OK_AND_ASSIGN(const ServerConfig listed, Load({"--cluster=a:1", "--shard=0"}));
  EXPECT_TRUE(listed.models.alone());
}

TEST_F(ConfigTest, AClusterKeepsItsOrderButNotItsSpacesOrCase) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config,
                       Load({"--cluster", "PS-1.Local:7450, [::1]:2,\n a:3,", "--shard", "2"}));
  EXPECT_THAT(config.models.cluster, ElementsAre("ps-1.local:7450", "[::1]:2", "a:3"));
  EXPECT_EQ(config.models.shard, 2U);
}

TEST_F(ConfigTest, AClusterMayComeFromAFileAndTheShardFromAVariable) {
  variables_ = {{"STEPWELL_SHARD", "1"}};
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, LoadFile("cluster = 'a:1,b:1'"));
  EXPECT_EQ(config.models.shards(), 2U);
  EXPECT_EQ(config.models.shard, 1U);
}

TEST_F(ConfigTest, AShardNeedsItsPlaceInACluster) {
  EXPECT_THAT(Load({"--cluster=a:1,b:1"}), IsRefused("give both, or neither"));
  EXPECT_THAT(Load({"--shard=0"}), IsRefused("give both, or neither"));
  EXPECT_THAT(Load({"--cluster=a:1,b:1", "--shard=2"}), IsRefused("numbered from 0"));
  EXPECT_THAT(Load({"--cluster=a:1,b:1", "--shard=-1"}), IsRefused(R"(--shard is "-1")"));
}

TEST_F(ConfigTest, AClusterThatCouldNotWorkIsRefused) {
  const auto load = [this](const std::string& list) {
    return Load({"--shard=0", "--cluster", list.c_str()});
  };
  EXPECT_THAT(load("a:1,A:1"), IsRefused(R"("A:1" is listed twice)"));
  EXPECT_THAT(load("a:1,b"), IsRefused(R"("b": expected HOST:PORT)"));
  EXPECT_THAT(load(" , "), IsRefused("expected HOST:PORT of each shard"));
  for (const char* unreachable : {"a:0", "0.0.0.0:1", "[::]:1"}) {
    EXPECT_THAT(load(unreachable), IsRefused("cannot connect to"));
  }
  std::string most;
  for (size_t port = 1; port <= kMaxShards; ++port) absl::StrAppend(&most, "a:", port, ",");
  EXPECT_OK(load(most));
  EXPECT_THAT(load(most + "b:1"), IsRefused("the limit is"));
}

TEST_F(ConfigTest, AFailPointKillsOnlyOnItsNthPass) {
  ASSERT_OK_AND_ASSIGN(const ServerConfig config, Load({"--fail-at=voted:2"}));
  config.models.at_point(Point::kStaged);
  config.models.at_point(Point::kVoted);
  config.models.at_point(Point::kApplied);
  EXPECT_EXIT(config.models.at_point(Point::kVoted), ::testing::KilledBySignal(SIGKILL), "");
}

TEST_F(ConfigTest, AFailPointNeedsAKnownNameAndACount) {
  for (const char* mistake : {"voted", "voted:0", "voted:x", "voted:1:2", "elected:1"}) {
    EXPECT_THAT(Load({"--fail-at", mistake}), IsRefused("expected POINT:N, with one of staged"));
  }
}

TEST(CommandLineTest, VersionIsAnsweredInPlaceOfServing) {
  ASSERT_OK_AND_ASSIGN(const CommandLine line,
                       ParseCommandLine(std::vector{"server", "--version"}));
  EXPECT_EQ(line.reply, "stepwell-server " STEPWELL_VERSION "\n");
}

TEST(CommandLineTest, EverySettingIsInTheHelpAndTheDocumentation) {
  ASSERT_OK_AND_ASSIGN(const CommandLine line, ParseCommandLine(std::vector{"server", "--help"}));
  std::ifstream file(STEPWELL_SOURCE_DIR "/docs/configuration.md");
  std::string page;
  std::getline(file, page, '\0');
  for (const Setting& setting : AllSettings()) {
    EXPECT_THAT(line.reply, HasSubstr(absl::StrCat("--", setting.name, " ")));
    EXPECT_THAT(page, ::testing::ContainsRegex(absl::StrCat("\\| `--", setting.name, "[ `]")));
  }
}

}  // namespace
}  // namespace stepwell::server
