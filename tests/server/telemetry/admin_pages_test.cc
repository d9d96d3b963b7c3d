#include "server/telemetry/admin_pages.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <string>
#include <vector>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "base/errors.h"

namespace stepwell::server {
namespace {

using ::testing::Contains;
using ::testing::HasSubstr;
using ::testing::IsSupersetOf;
using ::testing::Not;
using ::testing::Pair;
using ::testing::StartsWith;

class AdminPagesTest : public ::testing::Test {
 protected:
  void BecomeReady() {
    pages_.SetReady(
        {.overview = [this] { return overview_; }, .health = [this] { return health_; }});
  }

  ModelOverview& AddModel(const std::string& name) {
    BecomeReady();
    ModelOverview& model = overview_.models.emplace_back();
    model.status.set_name(name);
    model.status.set_generation(overview_.models.size());
    return model;
  }

  // The first is the server itself.
  v1::ReplicationStatus::Copy& AddCopy(v1::ReplicationStatus::Role role) {
    BecomeReady();
    v1::ReplicationStatus::Copy& copy = *overview_.server.mutable_replication()->add_copies();
    copy.set_role(role);
    return copy;
  }

  std::vector<std::string> Scrape() const {
    return absl::StrSplit(pages_.Get("/metrics").body, '\n');
  }

  Overview overview_;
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

TEST_F(AdminPagesTest, OutOfServiceItIsNotReadyButStillHasItsPageAndMetrics) {
  pages_.SetReady({.overview = [this] { return overview_; },
                   .health = [this] { return health_; },
                   .in_service = [] { return false; }});
  EXPECT_EQ(pages_.Get("/readyz").code, 503U);
  EXPECT_EQ(pages_.Get("/healthz").code, 200U);
  EXPECT_EQ(pages_.Get("/status.json").code, 200U);
  EXPECT_THAT(Scrape(), IsSupersetOf({"stepwell_ready 0", "stepwell_storage_failed 0"}));
}

TEST_F(AdminPagesTest, APrimaryCountsOnlyTheCopiesThatAreInSync) {
  overview_.shard = 2;
  AddCopy(v1::ReplicationStatus::ROLE_PRIMARY);
  AddCopy(v1::ReplicationStatus::ROLE_IN_SYNC).set_mismatches(1);
  AddCopy(v1::ReplicationStatus::ROLE_CATCHING_UP);
  overview_.server.mutable_replication()->set_term(7);
  overview_.server.mutable_backup();
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_copy_role{shard="2",role="primary"} 1)",
                                      R"(stepwell_copy_role{shard="2",role="in_sync"} 0)",
                                      R"(stepwell_copies_in_sync{shard="2"} 2)",
                                      R"(stepwell_hash_mismatches_total{shard="2"} 0)",
                                      R"(stepwell_term{shard="2"} 7)"}));
  EXPECT_THAT(Scrape(), Not(Contains(HasSubstr("stepwell_backup_"))));  // It is not the lead.
}

TEST_F(AdminPagesTest, AStandbyHasItsOwnFiguresAndNoneOfAPrimary) {
  v1::ReplicationStatus::Copy& self = AddCopy(v1::ReplicationStatus::ROLE_IN_SYNC);
  self.set_lag_seconds(3);
  self.set_comparisons(5);
  self.set_mismatches(1);
  AddCopy(v1::ReplicationStatus::ROLE_PRIMARY);
  overview_.server.mutable_backup()->set_age_seconds(1e6);
  overview_.server.add_shards()->set_problem("not asked");
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_copy_role{shard="0",role="in_sync"} 1)",
                                      R"(stepwell_standby_lag_seconds{shard="0"} 3)",
                                      R"(stepwell_hash_comparisons_total{shard="0"} 5)",
                                      R"(stepwell_hash_mismatches_total{shard="0"} 1)"}));
  for (const char* name : {"stepwell_backup_", "stepwell_shard_up", "stepwell_copies_in_sync"}) {
    EXPECT_THAT(Scrape(), Not(Contains(HasSubstr(name))));
  }
}

TEST_F(AdminPagesTest, TheProblemsOfBackupsNameNoModelToATokenWithAPrefix) {
  BecomeReady();
  v1::BackupStatus& backup = *overview_.server.mutable_backup();
  backup.set_problem("cannot read team-b/secret");
  backup.mutable_last()->set_problem("it lacks team-b/secret");
  EXPECT_THAT(Scrape(), IsSupersetOf({"stepwell_backup_failed 1", "stepwell_backup_incomplete 1"}));
  EXPECT_THAT(pages_.Get("/status.json").body, HasSubstr("it lacks team-b/secret"));
  EXPECT_THAT(pages_.Get("/status.json", "team-a/").body, Not(HasSubstr("team-b")));
}

TEST_F(AdminPagesTest, AnUnknownPathIsNotFound) { EXPECT_EQ(pages_.Get("/metric").code, 404U); }

TEST_F(AdminPagesTest, MetricsNameTheirFormatAndStartAtZero) {
  EXPECT_THAT(pages_.Get("/metrics").content_type, HasSubstr("text/plain; version=0.0.4"));
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_pushes_refused_total{reason="non_finite"} 0)",
                                      R"(stepwell_snapshots_total{result="failed"} 0)"}));
}

TEST_F(AdminPagesTest, StepsAreCountedAndTimedForEachModel) {
  AddModel("a");
  AddModel("b");
  v1::Outcome outcome;
  outcome.set_grad_norm(4);
  const StepReport report = {.prepare = absl::Seconds(1),
                             .commit = absl::Seconds(2),
                             .apply = absl::Seconds(3),
                             .outcome = &outcome};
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
  AddModel("kept");
  metrics_.OnStep("doomed", {});
  metrics_.OnStep("kept", {});
  metrics_.OnModelDeleted("doomed");
  metrics_.OnModelDeleted("never stepped");
  EXPECT_THAT(Scrape(), Not(Contains(HasSubstr("doomed"))));

  AddModel("doomed");
  metrics_.OnStep("doomed", {});
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_steps_total{model="doomed"} 1)",
                                      R"(stepwell_steps_total{model="kept"} 1)"}));
}

TEST_F(AdminPagesTest, GaugesShowTheStatusAtTheTimeOfTheScrape) {
  overview_.server.set_disk_free_bytes(123'456'789'012);
  v1::ModelStatus& model = AddModel("m").status;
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

  overview_.models.clear();
  EXPECT_THAT(Scrape(), Not(Contains(HasSubstr("stepwell_model_"))));
}

TEST_F(AdminPagesTest, AModelsNameIsEscaped) {
  AddModel(R"(a"b\c)");
  metrics_.OnStep(R"(a"b\c)", {});
  EXPECT_THAT(Scrape(), Contains(R"(stepwell_steps_total{model="a\"b\\c"} 1)"));
}

TEST_F(AdminPagesTest, AModelsSeriesAreBoundedWhateverItReports) {
  v1::ModelStatus& model = AddModel("m").status;
  model.set_waiting_for("everyone");
  v1::Hyperparameters hyperparameters;
  hyperparameters.mutable_optimizer();
  for (int step = 1; step <= 200; ++step) {
    const std::string name = absl::StrCat(step);
    model.add_workers()->set_name(name);
    hyperparameters.add_groups();
    v1::Outcome outcome;
    (*outcome.mutable_scalars())[step < 200 ? name : "loss"] = 2;
    metrics_.OnStep("m", {.wait = absl::Seconds(step),
                          .last_worker = name,
                          .last_worker_delay = absl::Seconds(step),
                          .outcome = &outcome,
                          .hyperparameters = &hyperparameters});
  }
  EXPECT_THAT(Scrape(), Contains(HasSubstr(R"(model="m")")).Times(171));  // As in docs/metrics.md.
  EXPECT_THAT(Scrape(),
              IsSupersetOf({R"(stepwell_reported_scalar{model="m",scalar="loss"} 2)",
                            R"(stepwell_worker_delay_seconds_total{model="m",worker="200"} 200)"}));
}

TEST_F(AdminPagesTest, ATableHasItsFormItsBoundAndAHistogramOfItsLookups) {
  v1::ModelStatus& model = AddModel("m").status;
  model.add_tables()->set_name("plain");
  v1::TableStatus& table = *model.add_tables();
  table.set_name(R"(a"b)");
  table.set_dtype(v1::DTYPE_BF16);
  table.set_device(v1::DEVICE_DISK);
  table.set_max_rows(1000);
  table.set_evictions(7);
  table.mutable_lookups()->Resize(15, 0);
  table.set_lookups(0, 2);
  table.set_lookups(13, 3);
  table.set_lookups(14, 1);
  table.set_lookup_seconds(4);

  const std::string lookups = "stepwell_table_lookup_duration_seconds";
  EXPECT_THAT(Scrape(),
              IsSupersetOf(std::vector<std::string>{
                  R"(stepwell_table_info{model="m",table="plain",dtype="f32",device="cpu"} 1)",
                  R"(stepwell_table_info{model="m",table="a\"b",dtype="bf16",device="disk"} 1)",
                  R"(stepwell_table_max_rows{model="m",table="a\"b"} 1000)",
                  R"(stepwell_table_evictions_total{model="m",table="a\"b"} 7)",
                  lookups + R"(_bucket{model="m",table="a\"b",le="0.4096"} 2)",
                  lookups + R"(_bucket{model="m",table="a\"b",le="0.8192"} 5)",
                  lookups + R"(_bucket{model="m",table="a\"b",le="+Inf"} 6)",
                  lookups + R"(_sum{model="m",table="a\"b"} 4)",
                  lookups + R"(_count{model="m",table="plain"} 0)",
              }));
  EXPECT_THAT(Scrape(), Contains(StartsWith("stepwell_table_max_rows{")).Times(1));
  EXPECT_THAT(Scrape(), Contains(HasSubstr(R"(table="a\"b")")).Times(24));  // As in the docs.
}

TEST_F(AdminPagesTest, ModelsShareTheTablesThatAScrapeHasRoomFor) {
  v1::ModelStatus& model = AddModel("wide").status;
  model.add_workers();
  for (int table = 0; table < 200; ++table) model.add_tables()->set_name(absl::StrCat(table));
  EXPECT_THAT(Scrape(), Contains(StartsWith("stepwell_table_rows{")).Times(200));

  for (int other = 0; other < 150; ++other) AddModel(absl::StrCat(other));
  EXPECT_THAT(Scrape(), Contains(StartsWith("stepwell_table_rows{")).Times(32));
}

TEST_F(AdminPagesTest, ThePageHasTheBucketsOfALookupsPercentiles) {
  v1::TableStatus& table = *AddModel("m").status.add_tables();
  const auto data = [&] { return pages_.Get("/status.json").body; };
  EXPECT_THAT(data(), HasSubstr(R"("lookup_median":null,"lookup_p99":null)"));

  table.mutable_lookups()->Resize(15, 0);
  table.set_lookups(1, 50);
  table.set_lookups(4, 49);
  table.set_lookups(14, 1);
  EXPECT_THAT(data(), HasSubstr(R"("lookup_median":{"edge":0.0002,"over":false})"));
  EXPECT_THAT(data(), HasSubstr(R"("lookup_p99":{"edge":0.0016,"over":false})"));

  table.set_lookups(14, 2);
  EXPECT_THAT(data(), HasSubstr(R"("lookup_p99":{"edge":0.8192,"over":true})"));
}

TEST_F(AdminPagesTest, OfTooManyModelsThoseAtWorkAndTheNewestAreScraped) {
  AddModel("at work").status.add_workers();
  for (int model = 0; model < 150; ++model) AddModel(absl::StrCat(model));
  EXPECT_THAT(Scrape(), Contains(StartsWith("stepwell_model_step{")).Times(100));
  EXPECT_THAT(Scrape(), IsSupersetOf({"stepwell_models_omitted 51",
                                      R"(stepwell_model_step{model="at work"} 0)",
                                      R"(stepwell_model_step{model="149"} 0)"}));
}

TEST_F(AdminPagesTest, InterruptedRunsDoNotCrowdALiveJobOutOfAScrape) {
  AddModel("live").status.add_workers();
  for (int model = 0; model < 150; ++model) {
    ModelOverview& interrupted = AddModel(absl::StrCat(model));
    interrupted.status.add_workers();
    interrupted.idle = absl::Hours(1);
  }
  EXPECT_THAT(Scrape(), Contains(R"(stepwell_model_step{model="live"} 0)"));
}

TEST_F(AdminPagesTest, ThePageHasAStrictPolicyAndItsDataWaitsForRecovery) {
  const HttpResponse page = pages_.Get("/");
  EXPECT_THAT(page.content_type, StartsWith("text/html"));
  EXPECT_THAT(page.headers,
              Contains(Pair("Content-Security-Policy", StartsWith("default-src 'none'"))));
  EXPECT_THAT(pages_.Get("/status.js").content_type, StartsWith("text/javascript"));
  EXPECT_EQ(pages_.Get("/status.json").code, 503U);
}

TEST_F(AdminPagesTest, ThePageShowsOnlyTheModelsUnderAPrefix) {
  AddModel("ours/model");
  AddModel("theirs/model");
  overview_.parts = {{.model = "ours/part"}, {.model = "theirs/part"}};
  const std::string data = pages_.Get("/status.json", "ours/").body;
  EXPECT_THAT(data, HasSubstr("ours/model"));
  EXPECT_THAT(data, HasSubstr("ours/part"));
  EXPECT_THAT(data, Not(HasSubstr("theirs")));
  const std::string chosen = "/status.json/" + absl::BytesToHexString("theirs/model");
  EXPECT_EQ(pages_.Get(chosen, "ours/").body, data);
  EXPECT_EQ(pages_.Get("/status.json/theirs", "ours/").code, 404U);
}

TEST_F(AdminPagesTest, AQuarantinedModelIsScrapedAmongManyAndIsNotTakenForALostPart) {
  v1::ModelStatus& damaged = AddModel("damaged").status;
  damaged.set_unloaded(true);
  damaged.set_problem("its catalog entry is damaged");
  AddModel("partial").status.set_problem("shard 1 has lost its part");
  for (int index = 0; index < 200; ++index) AddModel(absl::StrCat("newer-", index));
  EXPECT_THAT(Scrape(), IsSupersetOf({R"(stepwell_model_quarantined{model="damaged"} 1)",
                                      R"(stepwell_model_state_lost{model="damaged"} 0)",
                                      R"(stepwell_model_quarantined{model="partial"} 0)",
                                      R"(stepwell_model_state_lost{model="partial"} 1)"}));
}

}  // namespace
}  // namespace stepwell::server
