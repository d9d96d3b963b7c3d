// Reads the client's arguments out of JSON. A missing key leaves the client's own default.

#pragma once

#include <cstdint>
#include <deque>
#include <span>
#include <string>
#include <vector>

#include "nlohmann/json.hpp"
#include "stepwell/client.h"

namespace stepwell::conformance {

using Json = nlohmann::json;

// One request. It owns the values that its tensors borrow.
class Arguments {
 public:
  explicit Arguments(const Json& request) : request_(request) {}

  std::vector<Tensor> Tensors(const char* key);
  std::vector<NamedValues> Flat(const char* key);
  // Dense gradients, and rows.
  std::vector<NamedValues> Gradients();
  std::vector<NamedIds> Ids(const char* key);
  std::span<const int64_t> Ints(const char* key);
  std::span<const float> Floats(const char* key);
  RowRecords Records();
  Tables NewTables() const;
  TableChanges Changes() const;
  std::string table() const { return request_.at("table"); }

  ConnectOptions ForConnect() const;
  OpenOptions ForOpen();
  StepOptions ForStep();
  SkipOptions ForSkip() const;
  ReadOptions ForRead() const;
  PullOptions ForPull() const;
  ScanOptions ForScan() const;

 private:
  Values Keep(const Json& tensor);

  const Json& request_;
  std::deque<std::vector<float>> floats_;
  std::deque<std::vector<int64_t>> ints_;
};

}  // namespace stepwell::conformance
