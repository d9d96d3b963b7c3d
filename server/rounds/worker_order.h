#pragma once

#include <algorithm>
#include <string>
#include <tuple>

namespace stepwell::server {

// The order in which workers' pushes are added up: names that are numbers by value, then the others
// by their bytes. Results depend on it, so it never changes.
struct WorkerOrder {
  bool operator()(const std::string& a, const std::string& b) const {
    return std::tuple<size_t, const std::string&>(Rank(a), a) <
           std::tuple<size_t, const std::string&>(Rank(b), b);
  }

  // Decimal digits, without a leading zero.
  static bool IsNumber(const std::string& name) {
    return !name.empty() && (name[0] != '0' || name.size() == 1) &&
           std::all_of(name.begin(), name.end(), [](char c) { return c >= '0' && c <= '9'; });
  }

 private:
  static size_t Rank(const std::string& name) {
    return IsNumber(name) ? name.size() : std::string::npos;
  }
};

}  // namespace stepwell::server
