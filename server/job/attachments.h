// The rules for attachments: what a client may send, and which worker's changes a step keeps.

#pragma once

#include <set>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "server/partition/blob.h"
#include "server/partition/tensor_list.h"
#include "server/rounds/roster.h"
#include "stepwell/stored/records.pb.h"

namespace stepwell::server {

// InvalidArgument if one is malformed or listed twice, or belongs to none of the model and
// `workers`, or if they alone would take an owner past a limit.
absl::Status CheckAttachments(const Attachments& attachments, const std::set<std::string>& workers);

// InvalidArgument if applying `owner`'s entries in `changes` to the attachments that it has `held`
// would pass a limit. An empty `owner` is the model.
absl::Status CheckRoomForChanges(const Attachments& held, const Attachments& changes,
                                 const std::string& owner);

// InvalidArgument if `stepped` would take the workers' own attachments past their limit in all.
absl::Status CheckRoomForMembers(const Roster& roster, const stored::Stepped& stepped);

// InvalidArgument if one of the model's among `changes` has the name of one of `tensors`.
absl::Status CheckNamesAreFree(const Attachments& changes, const TensorList& tensors);

// Gives a new model, and the workers that it has seats for, their checked attachments.
void Distribute(const Attachments& attachments, stored::ModelHeader& header);

// Chooses a step's amendments, and its changes to the model's attachments, from `pushes`, and adds
// them to `stepped`. `pushes` are in worker order, and the first to make a change wins. With
// `unanimous`, fails unless they all set parameters alike.
absl::Status ChooseChanges(std::span<const v1::Push* const> pushes, bool unanimous,
                           stored::Stepped& stepped);

// The attachments of a model and its workers that `contents` asks for, on behalf of `worker`.
// NotFound if it names one that is not there, and InvalidArgument if no message could list them.
absl::StatusOr<Attachments> SelectAttachments(const stored::ModelHeader& header,
                                              const v1::PullRequest::Contents& contents,
                                              const std::string& worker);

// Adds the keys of the blobs that `header` refers to.
void ListBlobs(const stored::ModelHeader& header, std::set<std::string>& keys);

}  // namespace stepwell::server
