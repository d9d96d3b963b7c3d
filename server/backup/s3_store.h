#pragma once

#include <memory>
#include <string>

#include "server/backup/aws_settings.h"
#include "server/backup/object_store.h"

namespace stepwell::server {

inline constexpr const char* kS3Scheme = "s3://";

// OpenObjectStore for s3://BUCKET/PREFIX. The store reads the credentials again for each request,
// so their file may be replaced before they expire.
absl::StatusOr<std::unique_ptr<ObjectStore>> OpenS3Store(const std::string& location, bool insecure,
                                                         Variables variables,
                                                         const absl::Notification& cancelled);

// Where the objects of a location are.
struct S3Address {
  static absl::StatusOr<S3Address> Resolve(const std::string& location, const AwsSettings& settings,
                                           bool insecure);

  std::string bucket_url;  // With no slash at its end.
  std::string prefix;      // Empty, or with a slash at its end.
};

}  // namespace stepwell::server
