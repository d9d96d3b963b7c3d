// The `stepwell` command, against the real server.

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <nlohmann/json.hpp>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "base/errors.h"
#include "stepwell/client.h"
#include "tests/support/eventually.h"
#include "tests/support/server_process.h"
#include "tests/support/status_matchers.h"

namespace stepwell::testing {
namespace {

using ::testing::AllOf;
using ::testing::ContainsRegex;
using ::testing::HasSubstr;
using ::testing::Not;

void ExpectOneLineError(const ProgramResult& result, int exit_code, const std::string& text) {
  EXPECT_EQ(result.exit_code, exit_code);
  EXPECT_EQ(result.out, "");
  EXPECT_THAT(result.err, HasSubstr(text));
  EXPECT_EQ(std::ranges::count(result.err, '\n'), 1) << result.err;
}

class CliTest : public ::testing::Test {
 protected:
  // Creates the model if need be, and takes one step.
  void Train(const std::string& name) const {
    const std::vector<float> values(1200, 1);
    ASSERT_OK_AND_ASSIGN(Model model,
                         client_.Open(name, {{"w", {30, 40}, values}}, {.optimizer = AdamW{}}));
    ASSERT_OK(model.Step({{"w", values}}, {.scalars = {{"loss", 0.25}}}));
  }

  ProgramResult RunOnce(std::vector<std::string> arguments) const {
    arguments.insert(arguments.begin(), ProgramPath("stepwell"));
    return RunProgram(std::move(arguments), {"STEPWELL_ADDRESS=" + server_.address()});
  }

  // The command gives up connecting after 3 s, which a busy machine may miss.
  ProgramResult Run(const std::vector<std::string>& arguments) const {
    ProgramResult result;
    EXPECT_TRUE(Eventually([&] {
      result = RunOnce(arguments);
      return result.err.find("no Stepwell server at") == std::string::npos;
    }));
    return result;
  }

  // The output of a command that must succeed.
  std::string Output(const std::vector<std::string>& arguments) const {
    const ProgramResult result = Run(arguments);
    EXPECT_EQ(result.exit_code, 0) << result.err;
    return result.out;
  }

  // Runs `delete m` on a terminal where `answer` has been typed.
  ProgramResult DeleteOnTerminal(const std::string& answer) const {
    const int terminal = posix_openpt(O_RDWR | O_NOCTTY);
    const absl::Cleanup hang_up = [terminal] { close(terminal); };
    if (terminal < 0 || grantpt(terminal) != 0 || unlockpt(terminal) != 0 ||
        write(terminal, answer.data(), answer.size()) < 0) {
      return {.exit_code = -1, .err = "cannot make a terminal"};
    }
    return RunProgram({"sh", "-c", R"(exec "$0" --address "$1" delete m <"$2")",
                       ProgramPath("stepwell"), server_.address(), ptsname(terminal)});
  }

  ServerProcess server_;
  const Client client_ = Client::Connect(server_.address(), {.connect_timeout = kPatience}).value();
};

TEST_F(CliTest, StatusListsModelsAndDescribesOne) {
  EXPECT_THAT(Output({"status"}), AllOf(HasSubstr(server_.address()), HasSubstr("no models")));
  Train("m");
  Train("a-longer-name");
  EXPECT_THAT(Output({"status"}),
              AllOf(HasSubstr("\nMODEL          STEP  MODE     OPTIMIZER  PARAMETERS"),
                    HasSubstr("\nm              1     sync(1)  adamw      1,200")));
  EXPECT_THAT(Output({"status", "m"}), AllOf(ContainsRegex("\nstep +1\n"),
                                             ContainsRegex("\nloss +0.25\n"), HasSubstr("WORKER")));
}

TEST_F(CliTest, JsonHasNumbersAsNumbersAndNamesAsText) {
  Train("007");
  Output({"checkpoint", "007", "1e3"});

  const auto model = nlohmann::json::parse(Output({"status", "007", "--json"})).at("models").at(0);
  EXPECT_EQ(model.at("name").dump(), R"("007")");
  EXPECT_EQ(model.at("workers").at(0).at("name").dump(), R"("0")");
  EXPECT_EQ(model.at("parameters").dump(), "1200");
  EXPECT_EQ(model.at("last_step").at("scalars").dump(), R"({"loss":0.25})");

  const auto checkpoint = nlohmann::json::parse(Output({"checkpoints", "007", "--json"})).at(0);
  EXPECT_EQ(checkpoint.at("name").dump(), R"("1e3")");
  EXPECT_EQ(checkpoint.at("global_step").dump(), "1");
}

TEST_F(CliTest, StatusShowsTables) {
  const std::vector<int64_t> ids = {-1, 5};
  const std::vector<float> grads(8, 1);
  const Table users = {.dim = 4,
                       .optimizer = RowwiseAdagrad{},
                       .device = DeviceKind::kDisk,
                       .dtype = RowType::kBF16,
                       .max_rows = 1000};
  ASSERT_OK_AND_ASSIGN(Model model, client_.Open("m", {}, {.tables = {{"users", users}}}));
  ASSERT_OK(model.Step({{"users", Rows{ids, grads}}}));

  EXPECT_THAT(Output({"status"}), ContainsRegex("\nm +users +4 +disk +2 "));
  EXPECT_THAT(Output({"status", "m"}), ContainsRegex("\nusers +4 +disk +2 .* bf16 +1,000 +0\n"));
  const auto shown = nlohmann::json::parse(Output({"status", "--json"})).at("models").at(0);
  EXPECT_EQ(shown.at("unloaded"), false);
  EXPECT_EQ(shown.at("tables").at(0).at("device"), "disk");
  EXPECT_EQ(shown.at("tables").at(0).at("rows"), 2);
  EXPECT_EQ(shown.at("tables").at(0).at("dtype"), "bf16");
  EXPECT_EQ(shown.at("tables").at(0).at("max_rows"), 1000);
  EXPECT_EQ(shown.at("tables").at(0).at("evictions"), 0);
  EXPECT_TRUE(shown.at("tables").at(0).contains("hit_rate"));
}

TEST_F(CliTest, PurgingNamesTheCheckpointsThatAreLeftAndNeedsYesToDeleteThem) {
  Train("m");
  Output({"checkpoint", "m", "kept"});
  EXPECT_THAT(Output({"purge", "m"}), HasSubstr("may still have them: \"kept\""));
  ExpectOneLineError(Run({"purge", "m", "--delete-checkpoints"}), 1, "--yes");
  EXPECT_EQ(client_.Checkpoints("m").value().size(), 1);
  EXPECT_THAT(Output({"purge", "m", "--delete-checkpoints", "--yes"}), HasSubstr("no checkpoints"));
  EXPECT_TRUE(client_.Checkpoints("m").value().empty());
}

TEST_F(CliTest, IdsAndStepsThatAreNoSuchNumbersAreRefused) {
  for (const char* id : {"1.5", "0x10", "1,2", "18446744073709551616", "-9223372036854775809"}) {
    ExpectOneLineError(Run({"rows", "m", "t", "1", id}), 2, id);
  }
  ExpectOneLineError(Run({"export", "m", "f.safetensors", "--since", "-1"}), 2, "--since");
  ExpectOneLineError(Run({"export", "m", "f.safetensors", "--generation", "1"}), 2, "--since");
  Train("m");
  ExpectOneLineError(Run({"export", "m", "f.safetensors", "--since", "0"}), 1, "has no tables");
}

TEST_F(CliTest, StatusShowsAnElasticModelsOptionsAndWhoHasLapsed) {
  const std::vector<float> one = {1};
  const Elastic mode = {
      .min_workers = 2, .grace = absl::Seconds(30), .lease = absl::Milliseconds(200)};
  ASSERT_OK(
      client_.Open("m", {{"w", {1}, one}}, {.optimizer = SGD{}, .mode = mode, .worker = "gone"}));
  ASSERT_TRUE(Eventually([&] { return client_.Status("m").value().models[0].workers[0].lapsed; }));

  EXPECT_THAT(Output({"status"}), HasSubstr(" elastic(2) "));
  EXPECT_THAT(Output({"status", "m"}), AllOf(HasSubstr("elastic(2), grace 30s, lease 200ms\n"),
                                             ContainsRegex("\ngone +0 +lapsed\n")));
  const auto model = nlohmann::json::parse(Output({"status", "m", "--json"})).at("models").at(0);
  EXPECT_EQ(model.at("mode").dump(),
            R"({"grace":30.0,"kind":"elastic","lease":0.2,"min_workers":2})");
  EXPECT_EQ(model.at("workers").at(0).at("lapsed").dump(), "true");
}

TEST_F(CliTest, StatusShowsAnAsyncModelsStalenessAndItsSchedulesFactor) {
  const std::vector<float> one = {1};
  OpenOptions options = {.optimizer = SGD{},
                         .mode = Async{.max_staleness = 4},
                         .worker = "a",
                         .schedule = ConstantLR{0.5}};
  ASSERT_OK_AND_ASSIGN(Model first, client_.Open("m", {{"w", {1}, one}}, options));
  options.worker = "b";
  ASSERT_OK_AND_ASSIGN(Model second, client_.Open("m", {}, options));
  ASSERT_OK(first.Step({{"w", one}}));
  ASSERT_OK(second.Step({{"w", one}}));

  EXPECT_THAT(Output({"status", "m"}), AllOf(HasSubstr("async(1), max_staleness 4, lease 10s\n"),
                                             ContainsRegex("\nstaleness +1\nlr scale +0.5\n")));
  const auto model = nlohmann::json::parse(Output({"status", "m", "--json"})).at("models").at(0);
  EXPECT_EQ(model.at("mode").at("max_staleness").dump(), "4");
  EXPECT_EQ(model.at("mode").at("max_ahead").dump(), "null");
  EXPECT_EQ(model.at("last_step").at("staleness").dump(), "1");
  EXPECT_EQ(model.at("last_step").at("lr_scale").dump(), "0.5");
}

TEST_F(CliTest, AModelMayHaveTheNameOfACommand) {
  Train("delete");
  Output({"checkpoint", "delete", "status"});
  EXPECT_THAT(Output({"status", "delete"}), ContainsRegex("model +delete\n"));
  EXPECT_THAT(Output({"checkpoints", "delete"}), ContainsRegex("\nstatus +1 "));
}

TEST_F(CliTest, ACheckpointIsMadeRestoredAndDeleted) {
  Train("m");
  EXPECT_EQ(Output({"checkpoints", "m"}), "no checkpoints\n");
  EXPECT_THAT(Output({"checkpoint", "m", "first"}), HasSubstr("saved step 1"));
  Train("m");
  EXPECT_THAT(Output({"restore", "m", "first"}), HasSubstr("to step 1"));
  EXPECT_EQ(client_.Read("m").value().global_step(), 1);

  Output({"delete-checkpoint", "m", "first"});
  EXPECT_THAT(Output({"checkpoints", "m"}),  // What the restore replaced is left.
              AllOf(Not(HasSubstr("\nfirst ")), ContainsRegex("\n[^ ]+ +2 ")));
}

TEST_F(CliTest, WithoutATerminalDeletingNeedsYes) {
  Train("m");
  ExpectOneLineError(Run({"delete", "m"}), 1, "--yes");
  EXPECT_OK(client_.Status("m"));
  Output({"delete", "m", "--yes"});
  EXPECT_THAT(client_.Status("m"), FailsWith(NotFound.code, ""));
}

TEST_F(CliTest, OnATerminalDeletingAsksAndTheDefaultIsNo) {
  Train("m");
  ExpectOneLineError(DeleteOnTerminal("\n"), 1, "nothing was deleted");
  EXPECT_OK(client_.Status("m"));
  EXPECT_EQ(DeleteOnTerminal("y\n").exit_code, 0);
  EXPECT_THAT(client_.Status("m"), FailsWith(NotFound.code, ""));
}

TEST_F(CliTest, ErrorsAreOneLineAndAFailingExitCode) {
  ExpectOneLineError(Run({"status", "absent"}), 1, "\"absent\"");
  ExpectOneLineError(Run({"status", "a\nb"}), 1, "a\\x0ab");
  ExpectOneLineError(Run({}), 2, "--help");
  ExpectOneLineError(Run({"frobnicate"}), 2, "frobnicate");
  ExpectOneLineError(Run({"restore", "m"}), 2, "NAME");
  ExpectOneLineError(Run({"--address", "nonsense", "status"}), 1, "HOST:PORT");

  server_.Kill();
  ExpectOneLineError(RunOnce({"status", "--timeout", "0.2"}), 1,
                     "no Stepwell server at " + server_.address());
  EXPECT_EQ(Output({"--version"}), "stepwell " STEPWELL_VERSION "\n");
}

}  // namespace
}  // namespace stepwell::testing
