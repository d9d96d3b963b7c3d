#include "server/telemetry/admin_pages.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <fstream>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"

namespace stepwell::server {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;

class AdminPagesTest : public ::testing::Test {
 protected:
  void BecomeReady() {
    pages_.SetReady({.status = [this] { return status_; }, .health = [this] { return health_; }});
  }

  std::vector<std::string> Scrape() const {
    return absl::StrSplit(pages_.Get("/metrics").body, '\n');
  }

  v1::GetStatusResponse status_;
  absl::Status health_;
  Metrics metrics_;
  AdminPages pages_{metrics_};
};

TEST_F(AdminPagesTest, IsHealthyThroughoutButReadyOnlyWhileServing) {
  EXPECT_EQ(pages_.Get("/healthz").code, 200U);
  EXPECT_EQ(pages_.Get("/readyz").code, 503U);
  BecomeReady();
  EXPECT_EQ(pages_.Get("/healthz").code, 200U);
  EXPECT_EQ(pages_.Get("/readyz").code, 200U);
  pages_.SetNotReady();
  EXPECT_EQ(pages_.Get("/healthz").code, 200U);
  EXPECT_EQ(pages_.Get("/readyz").code, 503U);
}

TEST_F(AdminPagesTest, FailedStorageIsUnhealthyAndSaysWhy) {
  BecomeReady();
  health_ = Unavailable("the disk is gone");
  EXPECT_EQ(pages_.Get("/healthz").code, 503U);
  EXPECT_EQ(pages_.Get("/healthz").body, "the disk is gone\n");
}

TEST_F(AdminPagesTest, AnUnknownPathIsNotFound) { EXPECT_EQ(pages_.Get("/metric").code, 404U); }

TEST_F(AdminPagesTest, MetricsNameTheirFormatAndStartAtZero) {
  EXPECT_THAT(pages_.Get("/metrics").content_type, HasSubstr("text/plain; version=0.0.4"));
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_pushes_refused_total{reason="non_finite"} 0)",
                                      R"(stepwell_snapshots_total{result="failed"} 0)"}));
}

TEST_F(AdminPagesTest, StepsAreCountedAndTimedForEachModel) {
  const StepReport report = {absl::Seconds(1), absl::Seconds(2), absl::Seconds(3), 4};
  for (const char* model : {"a", "b", "a"}) metrics_.OnStep(model, report);
  EXPECT_THAT(Scrape(),
              IsSupersetOf({
                  R"(stepwell_steps_total{model="a"} 2)",
                  R"(stepwell_steps_total{model="b"} 1)",
                  R"(stepwell_gradient_norm{model="a"} 4)",
                  R"(stepwell_step_stage_duration_seconds_sum{model="a",stage="prepare"} 2)",
                  R"(stepwell_step_stage_duration_seconds_sum{model="a",stage="commit"} 4)",
                  R"(stepwell_step_stage_duration_seconds_sum{model="a",stage="apply"} 6)",
              }));
}

TEST_F(AdminPagesTest, TrafficRefusalsAndSnapshotsAreCounted) {
  metrics_.OnReceived(100);
  metrics_.OnSent(200);
  metrics_.OnPushRefused(NonFinite.code);
  metrics_.OnPushRefused(absl::StatusCode::kInternal);
  metrics_.OnSnapshot(absl::OkStatus(), absl::Seconds(2));
  metrics_.OnSnapshot(ResourceExhausted("full"), absl::Seconds(5));
  EXPECT_THAT(Scrape(), IsSupersetOf({
                            "stepwell_received_bytes_total 100",
                            "stepwell_sent_bytes_total 200",
                            R"(stepwell_pushes_refused_total{reason="non_finite"} 1)",
                            R"(stepwell_pushes_refused_total{reason="other"} 1)",
                            R"(stepwell_snapshots_total{result="ok"} 1)",
                            R"(stepwell_snapshots_total{result="failed"} 1)",
                            "stepwell_snapshot_duration_seconds_sum 2",
                        }));
}

TEST_F(AdminPagesTest, ADeletedModelLeavesNoSeriesAndItsNameStartsAfresh) {
  metrics_.OnStep("doomed", {});
  metrics_.OnStep("kept", {});
  metrics_.OnModelDeleted("doomed");
  metrics_.OnModelDeleted("never stepped");
  EXPECT_THAT(Scrape(), Not(Contains(HasSubstr("doomed"))));

  metrics_.OnStep("doomed", {});
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_steps_total{model="doomed"} 1)",
                                      R"(stepwell_steps_total{model="kept"} 1)"}));
}

TEST_F(AdminPagesTest, GaugesShowTheStatusAtTheTimeOfTheScrape) {
  BecomeReady();
  status_.set_disk_free_bytes(123'456'789'012);
  v1::ModelStatus& model = *status_.add_models();
  model.set_name("m");
  model.set_step(7);
  model.set_journal_bytes(300);
  model.set_diverged(true);
  model.add_workers();
  model.add_workers()->set_pushed(true);
  model.add_workers()->set_pushed(true);
  EXPECT_THAT(Scrape(), IsSupersetOf({
                            "stepwell_disk_free_bytes 123456789012",
                            R"(stepwell_model_step{model="m"} 7)",
                            R"(stepwell_model_journal_bytes{model="m"} 300)",
                            R"(stepwell_model_diverged{model="m"} 1)",
                            R"(stepwell_model_workers{model="m",state="working"} 1)",
                            R"(stepwell_model_workers{model="m",state="pushed"} 2)",
                            R"(stepwell_model_workers{model="m",state="finished"} 0)",
                        }));

  status_.clear_models();
  EXPECT_THAT(Scrape(), Not(Contains(HasSubstr("stepwell_model_"))));
}

TEST_F(AdminPagesTest, AModelsNameIsEscaped) {
  metrics_.OnStep(R"(a"b\c)", {});
  EXPECT_THAT(Scrape(), Contains(R"(stepwell_steps_total{model="a\"b\\c"} 1)"));
}

TEST_F(AdminPagesTest, EveryMetricIsDocumented) {
  BecomeReady();
  status_.add_models();
  metrics_.OnStep("m", {});
  std::ifstream file(STEPWELL_SOURCE_DIR "/docs/configuration.md");
  std::string page;
  std::getline(file, page, '\0');

  int families = 0;
  for (const std::string& line : Scrape()) {
    if (!absl::StartsWith(line, "# TYPE ")) continue;
    const std::vector<std::string> words = absl::StrSplit(line, ' ');
    EXPECT_THAT(page, HasSubstr(absl::StrCat("| `", words[2], "` | ", words[3], " |")));
    ++families;
  }
  const std::vector<std::string> rows = absl::StrSplit(page, "\n| `stepwell_");
  EXPECT_EQ(families, static_cast<int>(rows.size()) - 1);
}

}  // namespace
}  // namespace stepwell::server
