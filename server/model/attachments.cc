#include "server/model/attachments.h"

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
#include "server/shard/fold.h"
#include "server/shard/limits.h"

namespace stepwell::server {
namespace {

constexpr size_t kMaxDigestBytes = 64;
constexpr size_t kMaxTypeNameBytes = 16;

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
  }
  return absl::OkStatus();
}

absl::Status CheckRoomForChanges(const Attachments& held, const Attachments& changes,
                                 const std::string& owner) {
  absl::flat_hash_map<std::string_view, size_t> sizes;
  for (const v1::Attachment& each : changes) {
    if (each.worker() == owner) sizes[each.name()] = each.ByteSizeLong();
  }
  if (sizes.empty()) return absl::OkStatus();
  for (const v1::Attachment& each : held) sizes.try_emplace(each.name(), each.ByteSizeLong());
  size_t bytes = 0;
  for (const auto& [name, size] : sizes) bytes += size;
  if (sizes.size() <= kMaxAttachments && bytes <= kMaxAttachmentListBytes) return absl::OkStatus();
  return InvalidArgument("a model or a worker has at most ", kMaxAttachments, " attachments, with ",
                         FormatBytes(kMaxAttachmentListBytes),
                         " of names, shapes and `data`; join small ones together");
}

absl::Status CheckNamesAreFree(const Attachments& changes, const TensorList& tensors) {
  for (const v1::Attachment& each : changes) {
    if (each.removed() || !each.worker().empty() || !tensors.Find(each.name())) continue;
    return InvalidArgument("an attachment and a tensor are both called ", Quoted(each.name()));
  }
  return absl::OkStatus();
}

absl::Status Distribute(const Attachments& attachments, stored::ModelHeader& header) {
  std::map<std::string, Attachments*> owners = {{"", header.mutable_attachments()}};
  for (stored::Seat& seat : *header.mutable_rounds()->mutable_seats()) {
    owners[seat.worker()] = seat.mutable_attachments();
  }
  for (const v1::Attachment& each : attachments) *owners.at(each.worker())->Add() = each;
  for (const auto& [owner, own] : owners) RETURN_IF_ERROR(CheckRoomForChanges({}, *own, owner));
  return absl::OkStatus();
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
  return selected;
}

void ListBlobs(const stored::ModelHeader& header, std::set<std::string>& keys) {
  for (const v1::Attachment& each : header.attachments()) keys.insert(each.blob());
  for (const stored::Seat& seat : header.rounds().seats()) {
    for (const v1::Attachment& each : seat.attachments()) keys.insert(each.blob());
  }
}

}  // namespace stepwell::server
