#include "server/rounds/attachment_list.h"

#include <algorithm>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace stepwell::server {

void ApplyChanges(google::protobuf::RepeatedPtrField<v1::Attachment>& list,
                  const google::protobuf::RepeatedPtrField<v1::Attachment>& changes) {
  if (changes.empty()) return;
  absl::flat_hash_map<std::string, v1::Attachment*> by_name;
  for (v1::Attachment& attachment : list) by_name[attachment.name()] = &attachment;
  for (const v1::Attachment& change : changes) {
    const auto found = by_name.find(change.name());
    *(found == by_name.end() ? list.Add() : found->second) = change;
  }
  const auto forgotten = [](const v1::Attachment& each) {
    return each.removed() && !each.worker().empty();
  };
  list.erase(std::remove_if(list.begin(), list.end(), forgotten), list.end());
}

}  // namespace stepwell::server
