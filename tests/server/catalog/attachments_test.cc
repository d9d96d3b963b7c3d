#include "server/job/attachments.h"

#include <gtest/gtest.h>

#include <string>

#include "base/errors.h"
#include "tests/support/status_matchers.h"

namespace stepwell::server {
namespace {

using testing::FailsWith;

v1::Attachment Named(const std::string& name, const std::string& worker) {
  v1::Attachment attachment;
  attachment.set_name(name);
  attachment.set_worker(worker);
  return attachment;
}

TEST(Attachments, AWorkerAtItsLimitMayExchangeOneForAnother) {
  Attachments held;
  for (int index = 0; index < 65536; ++index) *held.Add() = Named(std::to_string(index), "w");
  Attachments changes;
  *changes.Add() = Named("new", "w");
  EXPECT_THAT(CheckRoomForChanges(held, changes, "w"), FailsWith(InvalidArgument.code, "65536"));
  (*changes.Add() = Named("0", "w")).set_removed(true);
  EXPECT_OK(CheckRoomForChanges(held, changes, "w"));
}

TEST(Attachments, TheWorkersHaveALimitBetweenThem) {
  stored::Rounds rounds;
  for (int worker = 0; worker < 8; ++worker) {
    stored::Seat& seat = *rounds.add_seats();
    seat.set_worker(std::to_string(worker));
    for (int index = 0; index < 62'000; ++index) {
      *seat.add_attachments() = Named(std::to_string(index), seat.worker());
    }
  }
  rounds.add_seats()->set_worker("last");
  const Roster roster(rounds);

  stored::Stepped stepped;
  stored::Stepped::Member& member = *stepped.add_members();
  member.set_worker("last");
  *member.add_attachments() = Named("small", "last");
  EXPECT_OK(CheckRoomForMembers(roster, stepped));
  for (int index = 0; index < 62'000; ++index) {
    *member.add_attachments() = Named(std::to_string(index), "last");
  }
  EXPECT_THAT(CheckRoomForMembers(roster, stepped), FailsWith(InvalidArgument.code, "256.0 MiB"));
}

}  // namespace
}  // namespace stepwell::server
