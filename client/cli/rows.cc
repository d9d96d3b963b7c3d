#include "client/cli/rows.h"

#include <array>
#include <charconv>
#include <cmath>
#include <iostream>
#include <nlohmann/json.hpp>
#include <span>
#include <utility>
#include <vector>

#include "absl/strings/numbers.h"
#include "base/errors.h"
#include "base/status_macros.h"
#include "client/cpp/messages.h"
#include "client/cpp/table_calls.h"

namespace stepwell::cli {
namespace {

// Writes a line for each row. As JSON they are inside one object, which only Finish closes, so
// output that was cut short does not parse.
class RowPrinter {
 public:
  explicit RowPrinter(bool json) : json_(json) {}

  // `facts` are the JSON object's other members. Only the first call counts.
  void Start(const nlohmann::ordered_json& facts) {
    if (std::exchange(started_, true) || !json_) return;
    text_ = facts.dump();
    text_.pop_back();
    text_ += R"(,"rows":[)";
  }

  // `step` is as in RowRecords, if it is known.
  void Add(int64_t id, std::span<const float> values, std::optional<int64_t> step = {}) {
    if (!json_) {
      absl::StrAppend(&text_, id, "\t");
      AddValues(values, " ");
      text_ += step == -1 ? "\t(not stored)\n" : "\n";
      return;
    }
    absl::StrAppend(&text_, std::exchange(has_rows_, true) ? ",\n" : "\n", R"({"id":)", id);
    if (step) absl::StrAppend(&text_, R"(,"step":)", *step < 0 ? "null" : std::to_string(*step));
    text_ += R"(,"values":[)";
    AddValues(values, ",");
    text_ += "]}";
  }

  absl::Status Flush() {
    std::cout << std::exchange(text_, {}) << std::flush;
    return std::cout ? absl::OkStatus() : Unavailable("cannot write to standard output");
  }

  // What is left to print.
  std::string Finish() const { return json_ ? text_ + "\n]}\n" : text_; }

 private:
  // Each has the fewest digits that give its float32 back.
  void AddValues(std::span<const float> values, const char* separator) {
    for (size_t at = 0; at < values.size(); ++at) {
      if (at > 0) text_ += separator;
      if (json_ && !std::isfinite(values[at])) {
        text_ += "null";
        continue;
      }
      std::array<char, 32> digits{};
      char* const end = std::to_chars(digits.data(), digits.data() + digits.size(), values[at]).ptr;
      text_.append(digits.data(), end);
    }
  }

  const bool json_;
  bool started_ = false;
  bool has_rows_ = false;
  std::string text_;
};

absl::Status PrintNamedRows(TableCalls& calls, const Arguments& arguments, RowPrinter& printer) {
  ASSIGN_OR_RETURN(const RowRecords records, calls.GetRows(arguments.table, arguments.ids));
  const size_t dim = records.values.size() / records.ids.size();
  printer.Start({{"table", arguments.table}, {"dim", dim}});
  for (size_t row = 0; row < records.ids.size(); ++row) {
    printer.Add(records.ids[row], std::span(records.values).subspan(row * dim, dim),
                records.steps[row]);
  }
  return absl::OkStatus();
}

absl::Status PrintAllRows(TableCalls& calls, const Arguments& arguments, RowPrinter& printer) {
  const auto print = [&](const RowBatch& batch) {
    printer.Start({{"table", arguments.table},
                   {"dim", batch.dim},
                   {"global_step", batch.global_step},
                   {"generation", batch.generation}});
    for (size_t row = 0; row < batch.ids.size(); ++row) {
      printer.Add(batch.ids[row], batch.values.subspan(row * batch.dim, batch.dim));
    }
    return printer.Flush();
  };
  return calls.Scan(arguments.table, print, {}).status();
}

}  // namespace

std::optional<int64_t> ParseId(const std::string& text) {
  if (int64_t id = 0; absl::SimpleAtoi(text, &id)) return id;
  if (uint64_t id = 0; absl::SimpleAtoi(text, &id)) return static_cast<int64_t>(id);
  return std::nullopt;
}

Output ShowRows(const Client& client, const Arguments& arguments) {
  RETURN_IF_ERROR(CheckName("model", arguments.model));
  RETURN_IF_ERROR(CheckName("checkpoint", arguments.checkpoint));
  // A Reader would fetch all the model's tensors, and an Editor reads no checkpoint.
  ASSIGN_OR_RETURN(const auto connection, Connection::Open(client.address(), arguments.connect));
  TableCalls calls(connection, {.model = arguments.model, .checkpoint = arguments.checkpoint});
  RowPrinter printer(arguments.json);
  RETURN_IF_ERROR(arguments.ids.empty() ? PrintAllRows(calls, arguments, printer)
                                        : PrintNamedRows(calls, arguments, printer));
  return printer.Finish();
}

}  // namespace stepwell::cli
