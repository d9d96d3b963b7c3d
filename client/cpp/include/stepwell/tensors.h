// How tensors are handed to the client, and how it shows them. Values are flat and row-major.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <variant>
#include <vector>

// The inline namespace keeps these short names from colliding with the server's in one program.
namespace stepwell {
inline namespace client {

// Empty for a scalar.
using Shape = std::vector<uint64_t>;

// The elements of a tensor, borrowed. A std::vector converts to it. Only buffers hold integers.
using Values = std::variant<std::span<const float>, std::span<const int64_t>>;

// A tensor to create: {"w", {784, 256}, w0}.
struct Tensor {
  std::string name;
  Shape shape;
  Values values;
};

// Gradients for some rows of a table, borrowed: the table's dim of them for each id in turn.
struct Rows {
  std::span<const int64_t> ids;
  std::span<const float> grads;
  // If there are any, the ids are in bags that were summed, and these are where each bag starts
  // among them, from 0. `grads` then has a row for each bag, which each of its ids gets.
  std::span<const int64_t> offsets = {};
  // With `offsets`: none, or for each id a factor on its bag's gradient.
  std::span<const float> weights = {};
};

// Values, which have ids if they were made from Rows.
struct ValuesOrRows : Values {
  using Values::Values;
  // NOLINTNEXTLINE(google-explicit-constructor)
  ValuesOrRows(const Values& values) : Values(values) {}
  // NOLINTNEXTLINE(google-explicit-constructor)
  ValuesOrRows(const Rows& rows)
      : Values(rows.grads), ids(rows.ids), offsets(rows.offsets), weights(rows.weights) {}

  std::optional<std::span<const int64_t>> ids;
  std::span<const int64_t> offsets;
  std::span<const float> weights;
};

// The gradient of a parameter or of a table's rows, or the new value of a buffer: {"w", gw},
// {"users", Rows{ids, grads}}.
struct NamedValues {
  std::string name;
  ValuesOrRows values;
};

// A tensor of a published model, whose bytes are borrowed and travel exactly:
// {"w", "BF16", {784, 256}, std::as_bytes(std::span(w))}.
struct PublishedTensor {
  std::string name;
  // As safetensors spells it: "BF16", "F8_E4M3", "I64", "BOOL".
  std::string dtype;
  Shape shape;
  std::span<const std::byte> bytes;
  // Its other names, as a tied weight has.
  std::vector<std::string> aliases = {};
};

// Read-only views of a handle's own copy of a model, by name.
using ParamViews = std::map<std::string, std::span<const float>, std::less<>>;
using BufferViews = std::map<std::string, Values, std::less<>>;
using PublishedViews = std::map<std::string, PublishedTensor, std::less<>>;
using Shapes = std::map<std::string, Shape, std::less<>>;

// How gradients and parameters travel. Both sides hold float32, and round to nearest even.
enum class Wire : uint8_t {
  kF32,
  kBF16,
  kF16,
  kInt8,  // Gradients in blocks of 256 with a scale each, and parameters and rows as kBF16.
};

}  // namespace client
}  // namespace stepwell
