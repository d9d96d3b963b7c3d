// Calls an Arbiter or an HttpClient for tests/standbys. It reads a JSON object a line, and answers
// each with one that has the status's "code" and "message", and any "result".

#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <thread>
#include <vector>

#include "absl/time/clock.h"
#include "base/status_macros.h"
#include "server/arbiter/arbiter.h"
#include "server/http/http_client.h"

namespace stepwell::server {
namespace {

using Json = nlohmann::json;

class Driver {
 public:
  absl::StatusOr<Json> Run(const Json& command) {
    const std::string call = command.at("call");
    if (call == "open") return Open(command);
    if (call == "send") return Send(command);
    const uint32_t shard = command.at("shard");
    if (call == "describe") return Json(arbiter_->Describe(shard));
    if (call == "race") return Race(shard, command.at("version"), command.at("texts"));
    if (call == "swap") {
      RETURN_IF_ERROR(
          arbiter_->Swap(shard, command.at("version"), command.at("text"), command.at("holder")));
      return Json();
    }
    ASSIGN_OR_RETURN(const Arbiter::Record record, arbiter_->Read(shard));
    return Json::array({record.text, record.version});
  }

 private:
  absl::StatusOr<Json> Open(const Json& command) {
    ArbiterOptions options;
    options.url = command.at("url");
    options.ca = command.value("arbiter_ca", "");
    options.cert = command.value("arbiter_cert", "");
    options.key = command.value("arbiter_key", "");
    options.credentials = command.value("arbiter_credentials", "");
    options.insecure = command.value("insecure", false);
    options.patience = absl::Seconds(command.value("patience", 60.0));
    ASSIGN_OR_RETURN(arbiter_, NewArbiter(options));
    return Json();
  }

  // Swaps each text in from a thread of its own, and gives their codes.
  Json Race(uint32_t shard, const std::string& version, const std::vector<std::string>& texts) {
    std::vector<std::string> codes(texts.size());
    std::vector<std::thread> threads;
    threads.reserve(texts.size());
    for (size_t index = 0; index < texts.size(); ++index) {
      threads.emplace_back([&, index] {
        const absl::Status status = arbiter_->Swap(shard, version, texts[index], "racer");
        codes[index] = absl::StatusCodeToString(status.code());
      });
    }
    for (std::thread& thread : threads) thread.join();
    return codes;
  }

  absl::StatusOr<Json> Send(const Json& command) {
    const std::string body = command.value("body", "");
    HttpClient::Request request;
    request.method = command.value("method", request.method);
    request.url = command.at("url");
    request.headers = command.value("headers", request.headers);
    request.body = body;
    request.at_most_once = command.value("at_most_once", false);
    request.ca = command.value("ca", "");
    request.most_response_bytes = command.value("most_response_bytes", request.most_response_bytes);
    request.stall = absl::Seconds(command.value("stall", 600.0));
    if (command.contains("timeout")) request.timeout = absl::Seconds(command.value("timeout", 0.0));
    if (command.contains("cancel_after")) {
      const absl::Time when = absl::Now() + absl::Seconds(command.value("cancel_after", 0.0));
      request.cancelled = [when] { return absl::Now() >= when; };
    }
    ASSIGN_OR_RETURN(const HttpClient::Response response, http_.Send(request));
    return Json::array({response.code, response.headers, response.body});
  }

  std::unique_ptr<Arbiter> arbiter_;
  HttpClient http_;
};

}  // namespace
}  // namespace stepwell::server

int main() {
  stepwell::server::Driver driver;
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<nlohmann::json> result = driver.Run(nlohmann::json::parse(line));
    const nlohmann::json answer{{"code", absl::StatusCodeToString(result.status().code())},
                                {"message", std::string(result.status().message())},
                                {"result", result.value_or(nullptr)}};
    std::cout << answer << '\n' << std::flush;
  }
}
