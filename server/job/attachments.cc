#include "server/job/attachments.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "base/text.h"
#include "proto/known_fields.h"
#include "server/partition/fold.h"
#include "server/partition/limits.h"

namespace stepwell::server {
namespace {

constexpr size_t kMaxDigestBytes = 64;
constexpr size_t kMaxTypeNameBytes = 16;
// The most that a stored attachment takes besides what ListSize counts, mainly for its owner's
// name.
constexpr size_t kAttachmentOverhead = 512;

absl::Status CheckAttachment(const v1::Attachment& attachment) {
  RETURN_IF_ERROR(CheckKnown("it", attachment));
  for (const std::string& alias : attachment.aliases()) {
    RETURN_IF_ERROR(CheckName("tensor", alias, kMaxTensorNameBytes));
  }
  if (!attachment.dtype().empty()) {
    RETURN_IF_ERROR(CheckName("type", attachment.dtype(), kMaxTypeNameBytes));
  }
  if (attachment.size() > kMaxTensorElements || attachment.digest().size() > kMaxDigestBytes ||
      std::cmp_greater(attachment.shape_size(), kMaxRank)) {
    return InvalidArgument("it may have at most ", FormatBytes(kMaxTensorElements), ", ", kMaxRank,
                           " dimensions and ", kMaxDigestBytes, " bytes of digest");
  }
  if (attachment.has_data() &&
      (attachment.data().size() != attachment.size() || attachment.size() > kMaxInlineBytes)) {
    return InvalidArgument("its `data` must be of its size, and at most ",
                           FormatBytes(kMaxInlineBytes), "; send larger contents in frames");
  }
  if (attachment.removed() && attachment.size() > 0) {
    return InvalidArgument("it is removed, and so can have no contents");
  }
  return absl::OkStatus();
}

// The size of a list of attachments, with what they have inline.
struct ListSize {
  size_t count = 0;
  size_t bytes = 0;

  // Leaves out the fields that the server fills in, so that a list that was accepted still fits
  // later.
  void Add(const v1::Attachment& attachment) {
    ++count;
    bytes += attachment.name().size() + attachment.digest().size() + attachment.data().size() +
             sizeof(uint64_t) * attachment.shape().size();
    for (const std::string& alias : attachment.aliases()) bytes += alias.size();
  }

  absl::Status Check() const {
    if (count <= kMaxAttachments && bytes <= kMaxAttachmentListBytes) return absl::OkStatus();
    return InvalidArgument("a model or a worker has at most ", kMaxAttachments,
                           " attachments, with ", FormatBytes(kMaxAttachmentListBytes),
                           " of names, shapes and `data`; join small ones together");
  }
};

ListSize SizeAfter(const Attachments& held, const Attachments& changes, const std::string& owner) {
  ListSize size;
  absl::flat_hash_set<std::string_view> changed;
  for (const v1::Attachment& each : changes) {
    if (each.worker() != owner) continue;
    changed.insert(each.name());
    if (owner.empty() || !each.removed()) size.Add(each);  // A model remembers the name.
  }
  for (const v1::Attachment& each : held) {
    if (!changed.contains(each.name())) size.Add(each);
  }
  return size;
}

// Fails unless every push that has a say in one of the model's parameters sets it alike.
absl::Status CheckUnanimous(std::span<const v1::Push* const> pushes) {
  struct Votes {
    std::string_view digest;
    ptrdiff_t complete = 0;
  };
  std::map<std::string, Votes> parameters;
  for (const v1::Push* push : pushes) {
    for (const v1::Attachment& each : push->attachments()) {
      if (!each.parameter() || !each.worker().empty()) continue;
      Votes& votes = parameters.try_emplace(each.name(), Votes{each.digest()}).first->second;
      if (votes.digest != each.digest()) return ValuesDiffer(each.name());
      votes.complete += push->complete() ? 1 : 0;
    }
  }
  const ptrdiff_t complete = std::ranges::count_if(pushes, &v1::Push::complete);
  for (const auto& [name, votes] : parameters) {
    if (votes.complete < complete) return ValuesDiffer(name);
  }
  return absl::OkStatus();
}

absl::Status AddNamed(const Attachments& held,
                      const google::protobuf::RepeatedPtrField<std::string>& names,
                      Attachments& selected) {
  std::set<std::string> wanted(names.begin(), names.end());
  for (const v1::Attachment& attachment : held) {
    if (wanted.erase(attachment.name()) > 0) *selected.Add() = attachment;
  }
  return wanted.empty() ? absl::OkStatus()
                        : NotFound("there is no attachment ", Quoted(*wanted.begin()));
}

}  // namespace

absl::Status CheckAttachments(const Attachments& attachments,
                              const std::set<std::string>& workers) {
  absl::flat_hash_set<std::pair<std::string_view, std::string_view>> seen;
  absl::flat_hash_map<std::string_view, ListSize> sizes;
  for (const v1::Attachment& each : attachments) {
    RETURN_IF_ERROR(CheckName("tensor", each.name(), kMaxTensorNameBytes));
    absl::Status status = CheckAttachment(each);
    if (!each.worker().empty() && !workers.contains(each.worker())) {
      status.Update(InvalidArgument("this call cannot give it to worker ", Quoted(each.worker())));
    }
    if (!seen.emplace(each.worker(), each.name()).second) {
      status.Update(InvalidArgument("it is listed twice"));
    }
    if (!status.ok()) return Annotate(status, "attachment ", Quoted(each.name()));
    ListSize& size = sizes[each.worker()];
    size.Add(each);
    RETURN_IF_ERROR(size.Check());
  }
  return absl::OkStatus();
}

absl::Status CheckRoomForChanges(const Attachments& held, const Attachments& changes,
                                 const std::string& owner) {
  const auto owned = [&](const v1::Attachment& each) { return each.worker() == owner; };
  if (std::ranges::none_of(changes, owned)) return absl::OkStatus();
  return SizeAfter(held, changes, owner).Check();
}

absl::Status CheckRoomForMembers(const Roster& roster, const stored::Stepped& stepped) {
  absl::flat_hash_map<std::string_view, const Attachments*> changes;
  for (const stored::Stepped::Member& member : stepped.members()) {
    if (!member.attachments().empty()) changes[member.worker()] = &member.attachments();
  }
  if (changes.empty()) return absl::OkStatus();
  const Attachments none;
  size_t bytes = 0;
  for (const auto& [worker, seat] : roster.seats()) {
    const auto found = changes.find(worker);
    const Attachments& own = found == changes.end() ? none : *found->second;
    const ListSize size = SizeAfter(seat.stored.attachments(), own, worker);
    bytes += size.bytes + kAttachmentOverhead * size.count;
  }
  if (bytes <= kMaxWorkersAttachmentBytes) return absl::OkStatus();
  return InvalidArgument("the workers' attachments may have ",
                         FormatBytes(kMaxWorkersAttachmentBytes),
                         " of descriptions and `data` in all; send their contents in frames");
}

absl::Status CheckNamesAreFree(const Attachments& changes, const TensorList& tensors) {
  for (const v1::Attachment& each : changes) {
    if (each.removed() || !each.worker().empty() || !tensors.Find(each.name())) continue;
    return InvalidArgument("an attachment and a tensor are both called ", Quoted(each.name()));
  }
  return absl::OkStatus();
}

void Distribute(const Attachments& attachments, stored::ModelHeader& header) {
  std::map<std::string, Attachments*> owners = {{"", header.mutable_attachments()}};
  for (stored::Seat& seat : *header.mutable_rounds()->mutable_seats()) {
    owners[seat.worker()] = seat.mutable_attachments();
  }
  for (const v1::Attachment& each : attachments) {
    // A copy of a job keeps the steps, by which a worker tells what training has changed.
    (*owners.at(each.worker())->Add() = each)
        .set_step(std::min(each.step(), header.rounds().step()));
  }
}

absl::Status ChooseChanges(std::span<const v1::Push* const> pushes, bool unanimous,
                           stored::Stepped& stepped) {
  if (unanimous) RETURN_IF_ERROR(CheckUnanimous(pushes));
  absl::flat_hash_set<std::string_view> chosen;
  for (const v1::Push* push : pushes) {
    for (const v1::Attachment& each : push->attachments()) {
      if (!each.worker().empty() || !chosen.insert(each.name()).second) continue;
      (*stepped.add_attachments() = each).set_step(stepped.outcome().step());
    }
    if (stepped.amendments().empty()) *stepped.mutable_amendments() = push->amendments();
    if (push->complete()) break;
  }
  return absl::OkStatus();
}

absl::StatusOr<Attachments> SelectAttachments(const stored::ModelHeader& header,
                                              const v1::PullRequest::Contents& contents,
                                              const std::string& worker) {
  const auto& seats = header.rounds().seats();
  Attachments selected;
  if (!contents.names().empty() || !contents.own().empty()) {
    const auto seat = std::ranges::find(seats, worker, &stored::Seat::worker);
    const stored::Seat& own = seat == seats.end() ? stored::Seat::default_instance() : *seat;
    RETURN_IF_ERROR(AddNamed(header.attachments(), contents.names(), selected));
    RETURN_IF_ERROR(AddNamed(own.attachments(), contents.own(), selected));
  } else if (contents.everything()) {
    selected = header.attachments();
    for (const stored::Seat& seat : seats) selected.MergeFrom(seat.attachments());
  } else {
    for (const v1::Attachment& each : header.attachments()) {
      if (!each.hidden() && !each.removed()) *selected.Add() = each;
    }
  }
  size_t bytes = 0;
  for (const v1::Attachment& each : selected) bytes += each.ByteSizeLong();
  if (bytes <= kMaxJobBytes) return selected;
  return InvalidArgument("the attachments' descriptions and `data` take ", FormatBytes(bytes),
                         ", and a copy or an export can carry ", FormatBytes(kMaxJobBytes),
                         "; have the workers send their contents in frames");
}

void ListBlobs(const stored::ModelHeader& header, std::set<std::string>& keys) {
  const auto add = [&](const Attachments& attachments) {
    for (const v1::Attachment& each : attachments) {
      if (!each.blob().empty()) keys.insert(each.blob());  // Only framed contents have a blob.
    }
  };
  add(header.attachments());
  for (const stored::Seat& seat : header.rounds().seats()) add(seat.attachments());
}

}  // namespace stepwell::server
