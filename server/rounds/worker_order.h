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

 private:
  // The length of a number, which is decimal digits without a leading zero. Other names come last.
  static size_t Rank(const std::string& name) {
    const bool number = !name.empty() && (name[0] != '0' || name.size() == 1) &&
                        std::ranges::all_of(name, [](char c) { return c >= '0' && c <= '9'; });
    return number ? name.size() : std::string::npos;
  }
};

}  // namespace stepwell::server
