#include "server/app/logging.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>
#include <grpcpp/version_info.h>
#include <spdlog/formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_format.h"

#if GOOGLE_PROTOBUF_VERSION < 4022000
#include <google/protobuf/stubs/logging.h>
#endif

namespace stepwell::server {
namespace {

class LineFormatter final : public spdlog::formatter {
 public:
  explicit LineFormatter(LogFormat format) : format_(format) {}

  void format(const spdlog::details::log_msg& entry, spdlog::memory_buf_t& out) override {
    const auto level = spdlog::level::to_string_view(entry.level);
    const std::string line =
        FormatLogLine(format_, absl::FromChrono(entry.time), {level.data(), level.size()},
                      {entry.payload.data(), entry.payload.size()});
    out.append(line.data(), line.data() + line.size());
  }

  std::unique_ptr<spdlog::formatter> clone() const override {
    return std::make_unique<LineFormatter>(format_);
  }

 private:
  const LogFormat format_;
};

// Later releases of both libraries have no such hooks, and write through Abseil's log.
void RouteLibraryLogs() {
#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR < 65
  gpr_set_log_function([](gpr_log_func_args* entry) {
    const bool is_error = entry->severity == GPR_LOG_SEVERITY_ERROR;
    spdlog::log(is_error ? spdlog::level::warn : spdlog::level::info, "gRPC: {}", entry->message);
  });
#endif
#if GOOGLE_PROTOBUF_VERSION < 4022000
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& message) {
        spdlog::warn("protobuf: {}", message);
      });
#endif
}

}  // namespace

std::string FormatLogLine(LogFormat format, absl::Time time, const std::string& level,
                          std::string message) {
  const std::string stamp = absl::FormatTime("%Y-%m-%dT%H:%M:%E3SZ", time, absl::UTCTimeZone());
  if (format == LogFormat::kJson) {
    using Json = nlohmann::ordered_json;
    const Json entry = {{"time", stamp}, {"level", level}, {"message", std::move(message)}};
    return entry.dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace) + "\n";
  }
  std::ranges::replace_if(message, absl::ascii_iscntrl, ' ');
  return absl::StrFormat("%s %s: %s\n", stamp, level, message);
}

void StartLogging(LogFormat format) {
  auto logger = std::make_shared<spdlog::logger>("stepwell",
                                                 std::make_shared<spdlog::sinks::stderr_sink_mt>());
  logger->set_formatter(std::make_unique<LineFormatter>(format));
  spdlog::set_default_logger(std::move(logger));
  RouteLibraryLogs();
}

}  // namespace stepwell::server
