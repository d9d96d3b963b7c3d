// Feeds libcbor's events to a DocumentBuilder. A parser that builds its own tree would take the
// memory that a file claims to need, or recurse, before any limit could refuse it.

#include <cbor.h>

#include <optional>
#include <string_view>
#include <vector>

#include "base/errors.h"
#include "formats/models/document.h"

namespace stepwell::storage {
namespace {

// CBOR has no event for a key, or for the end of a container of known length. This supplies them.
class CborEvents {
 public:
  explicit CborEvents(DocumentBuilder& builder) : builder_(builder) {}

  bool ok() const { return ok_; }
  bool complete() const { return complete_; }

  void Unsigned(uint64_t value) { EndItem(!AtKey() && builder_.number_unsigned(value)); }
  void Negative(uint64_t value) {
    EndItem(!AtKey() && builder_.number_integer(static_cast<int64_t>(~value)));
  }
  // Also stands for flags and floats, of which a burnpack needs none.
  void Null() { EndItem(!AtKey() && builder_.null()); }
  void Text(std::string text) { EndItem(AtKey() ? builder_.key(text) : builder_.string(text)); }

  void Open(bool map, std::optional<uint64_t> entries) {
    ok_ = !AtKey() && (map ? builder_.start_object(0) : builder_.start_array(0));
    open_.push_back({.map = map, .entries = entries});
    if (ok_ && entries == 0) Close();
  }

  void Break() {
    ok_ = !open_.empty() && !open_.back().entries && AtKey() == open_.back().map;
    if (ok_) Close();
  }

  void Unsupported() { ok_ = false; }

 private:
  struct Container {
    bool map = false;
    std::optional<uint64_t> entries;  // Empty if a break ends it.
    uint64_t items = 0;               // So far. A map has two for each entry.
  };

  bool AtKey() const { return !open_.empty() && open_.back().map && open_.back().items % 2 == 0; }

  void Close() {
    const bool map = open_.back().map;
    open_.pop_back();
    EndItem(map ? builder_.end_object() : builder_.end_array());
  }

  // The builder limits the depth, and so this recursion.
  void EndItem(bool accepted) {
    ok_ = accepted;
    complete_ = open_.empty();
    if (!ok_ || complete_) return;
    Container& parent = open_.back();
    if (++parent.items / (parent.map ? 2 : 1) == parent.entries) Close();
  }

  DocumentBuilder& builder_;
  std::vector<Container> open_;
  bool ok_ = true;
  bool complete_ = false;
};

CborEvents& EventsAt(void* context) { return *static_cast<CborEvents*>(context); }

cbor_callbacks CborCallbacks() {
  cbor_callbacks on = cbor_empty_callbacks;
  const auto positive = [](void* to, auto value) { EventsAt(to).Unsigned(value); };
  on.uint8 = positive;
  on.uint16 = positive;
  on.uint32 = positive;
  on.uint64 = positive;
  const auto negative = [](void* to, auto value) { EventsAt(to).Negative(value); };
  on.negint8 = negative;
  on.negint16 = negative;
  on.negint32 = negative;
  on.negint64 = negative;
  const auto ignored = [](void* to, auto /*value*/) { EventsAt(to).Null(); };
  on.float2 = on.float4 = ignored;
  on.float8 = ignored;
  on.boolean = ignored;
  on.null = on.undefined = [](void* to) { EventsAt(to).Null(); };
  on.string = [](void* to, cbor_data text, auto size) { EventsAt(to).Text({text, text + size}); };
  on.array_start = [](void* to, auto size) { EventsAt(to).Open(/*map=*/false, size); };
  on.map_start = [](void* to, auto size) { EventsAt(to).Open(/*map=*/true, size); };
  on.indef_array_start = [](void* to) { EventsAt(to).Open(/*map=*/false, std::nullopt); };
  on.indef_map_start = [](void* to) { EventsAt(to).Open(/*map=*/true, std::nullopt); };
  on.indef_break = [](void* to) { EventsAt(to).Break(); };
  on.string_start = on.byte_string_start = [](void* to) { EventsAt(to).Unsupported(); };
  on.byte_string = [](void* to, cbor_data /*bytes*/, auto /*size*/) { EventsAt(to).Unsupported(); };
  on.tag = [](void* to, uint64_t /*tag*/) { EventsAt(to).Unsupported(); };
  return on;
}

}  // namespace

void ParseCbor(std::string_view bytes, DocumentBuilder& builder) {
  const cbor_callbacks callbacks = CborCallbacks();
  CborEvents events(builder);
  while (events.ok() && !events.complete() && !bytes.empty()) {
    const cbor_decoder_result result = cbor_stream_decode(reinterpret_cast<cbor_data>(bytes.data()),
                                                          bytes.size(), &callbacks, &events);
    if (result.status != CBOR_DECODER_FINISHED) break;
    bytes.remove_prefix(result.read);
  }
  if (!events.ok() || !events.complete() || !bytes.empty()) {
    builder.Fail(StateLost("its header is not well-formed CBOR"));
  }
}

}  // namespace stepwell::storage
