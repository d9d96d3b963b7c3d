#include "tests/fakes/faulty_file_system.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <ranges>
#include <utility>
#include <vector>

#include "base/check.h"
#include "base/errors.h"
#include "base/status_macros.h"

namespace stepwell::storage {
namespace {

constexpr uint64_t kSectorBytes = 512;
using SectorBytes = std::array<std::byte, kSectorBytes>;
using Sector = std::shared_ptr<const SectorBytes>;  // Null is zeros.

absl::Status Missing(const FileSystem::Path& path) { return NotFound("no ", path.string()); }

absl::Status AsSyncError(const absl::Status& status) {
  return status.ok() ? status : Unavailable(status.message());
}

}  // namespace

// A file or a directory, with what it takes to undo the changes since its last sync.
struct FaultyFileSystem::Node {
  using Entries = std::map<std::string, std::shared_ptr<Node>>;
  // A creation has no `from`, and a removal no `to`.
  struct Move {
    std::string from;
    std::string to;
    std::shared_ptr<Node> node;

    void ApplyTo(Entries& target) const {
      if (auto it = target.find(from); it != target.end() && it->second == node) target.erase(it);
      if (!to.empty()) target[to] = node;
    }
  };

  explicit Node(bool directory) : is_directory(directory) {}

  void Change(Move move) {
    move.ApplyTo(entries);
    moves.push_back(std::move(move));
  }

  // One name at a time, so that a power cut can bring back any part of a tree.
  void Remove(const std::string& name) {
    const std::shared_ptr<Node> node = entries.at(name);
    while (!node->entries.empty()) node->Remove(std::string(node->entries.begin()->first));
    Change({name, "", node});
  }

  Sector Get(uint64_t index) const {
    const auto it = sectors.find(index);
    return it == sectors.end() ? nullptr : it->second;
  }

  void Put(uint64_t index, Sector sector) {
    if (sector == nullptr) {
      sectors.erase(index);
    } else {
      sectors[index] = std::move(sector);
    }
  }

  void Read(uint64_t offset, std::span<std::byte> out) const {
    while (!out.empty()) {
      const size_t at = offset % kSectorBytes;
      const size_t count = std::min(out.size(), kSectorBytes - at);
      if (const Sector sector = Get(offset / kSectorBytes)) {
        std::memcpy(out.data(), sector->data() + at, count);
      } else {
        std::memset(out.data(), 0, count);
      }
      offset += count;
      out = out.subspan(count);
    }
  }

  void Write(uint64_t offset, std::span<const std::byte> bytes) {
    static constexpr SectorBytes kZeros{};
    while (!bytes.empty()) {
      const size_t at = offset % kSectorBytes;
      const size_t count = std::min(bytes.size(), kSectorBytes - at);
      Sector old = Get(offset / kSectorBytes);
      SectorBytes fresh = old ? *old : kZeros;
      std::memcpy(fresh.data() + at, bytes.data(), count);
      const bool zeros = std::memcmp(fresh.data(), kZeros.data(), kSectorBytes) == 0;
      if (old != nullptr || !zeros) {
        Put(offset / kSectorBytes, zeros ? nullptr : std::make_shared<SectorBytes>(fresh));
        overwritten.emplace_back(offset / kSectorBytes, std::move(old));
      }
      offset += count;
      bytes = bytes.subspan(count);
      size = std::max(size, offset);
    }
  }

  void Resize(uint64_t bytes) {
    if (bytes < size && bytes % kSectorBytes != 0) {
      Write(bytes, std::vector<std::byte>(kSectorBytes - bytes % kSectorBytes));
    }
    const auto cut = sectors.lower_bound((bytes + kSectorBytes - 1) / kSectorBytes);
    overwritten.insert(overwritten.end(), cut, sectors.end());
    sectors.erase(cut, sectors.end());
    size = bytes;
  }

  void Sync() {
    for (const Move& move : std::exchange(moves, {})) move.ApplyTo(synced_entries);
    overwritten.clear();
    synced_size = size;
  }

  void CutPower(std::mt19937_64& random) {
    // Some cuts spare nearly everything, since a write that is all but whole is the hardest to
    // tell.
    const uint64_t percent = std::array{0, 3, 50, 100}[random() % 4];
    const auto lost = [&] { return random() % 100 < percent; };
    const bool zeroes = random() % 2 == 0;
    for (const auto& [place, before] : std::views::reverse(overwritten)) {
      if (lost()) Put(place, zeroes && random() % 2 == 0 ? nullptr : before);
    }
    Resize(lost() ? synced_size : size);
    std::erase_if(moves, [&](const Move&) { return lost(); });
    Sync();
    entries = synced_entries;
    for (const auto& [name, node] : entries) node->CutPower(random);
  }

  uint64_t UsedBytes() const {
    uint64_t bytes = RoundUpToBlocks(size);
    for (const auto& [name, node] : entries) bytes += node->UsedBytes();
    return bytes;
  }

  const bool is_directory;
  Entries entries;
  Entries synced_entries;
  std::vector<Move> moves;

  std::map<uint64_t, Sector> sectors;
  std::vector<std::pair<uint64_t, Sector>> overwritten;  // Oldest first.
  uint64_t size = 0;
  uint64_t synced_size = 0;
};

class FaultyFileSystem::OpenFile final : public File {
 public:
  OpenFile(FaultyFileSystem& disk, Path path, std::shared_ptr<Node> node, bool writable)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(disk.mu_)
      : disk_(disk),
        path_(std::move(path)),
        node_(std::move(node)),
        writable_(writable),
        crashes_(disk.crashes_) {
    ++disk.open_files_;
  }

  ~OpenFile() override {
    const absl::MutexLock lock(&disk_.mu_);
    --disk_.open_files_;
  }

  absl::StatusOr<uint64_t> Size() override {
    const absl::MutexLock lock(&disk_.mu_);
    RETURN_IF_ERROR(CheckAlive());
    return node_->size;
  }

  absl::Status Read(uint64_t offset, std::span<std::byte> out) override {
    RETURN_IF_ERROR(disk_.Ask(Operation::kRead, path_));
    const absl::MutexLock lock(&disk_.mu_);
    RETURN_IF_ERROR(CheckAlive());
    if (!out.empty() && (offset > node_->size || out.size() > node_->size - offset)) {
      return StateLost(path_.string(), " ends early");
    }
    node_->Read(offset, out);
    return absl::OkStatus();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
    STEPWELL_CHECK(writable_);
    absl::Status status = disk_.Ask(Operation::kWrite, path_);
    const absl::MutexLock lock(&disk_.mu_);
    RETURN_IF_ERROR(CheckAlive());
    if (!status.ok() && !bytes.empty()) {
      bytes = bytes.first(disk_.random_() % bytes.size() / kBlockBytes * kBlockBytes);
    }
    if (const uint64_t end = offset + bytes.size(); end > node_->size && end > Limit()) {
      bytes = bytes.first(std::max(Limit(), offset) - offset);
      status.Update(Full());
    }
    node_->Write(offset, bytes);
    return status;
  }

  absl::Status Resize(uint64_t size) override {
    STEPWELL_CHECK(writable_);
    RETURN_IF_ERROR(disk_.Ask(Operation::kResize, path_));
    const absl::MutexLock lock(&disk_.mu_);
    RETURN_IF_ERROR(CheckAlive());
    if (size > Limit()) return Full();
    node_->Resize(size);
    return absl::OkStatus();
  }

  absl::Status Sync() override {
    RETURN_IF_ERROR(AsSyncError(disk_.Ask(Operation::kSync, path_)));
    const absl::MutexLock lock(&disk_.mu_);
    RETURN_IF_ERROR(CheckAlive());
    node_->Sync();
    return absl::OkStatus();
  }

 private:
  absl::Status CheckAlive() const ABSL_SHARED_LOCKS_REQUIRED(disk_.mu_) {
    return crashes_ == disk_.crashes_ ? absl::OkStatus() : Unavailable("the process has died");
  }
  // The size that the file can reach.
  uint64_t Limit() const ABSL_SHARED_LOCKS_REQUIRED(disk_.mu_) {
    return RoundUpToBlocks(node_->size) + disk_.FreeBytes() / kBlockBytes * kBlockBytes;
  }
  absl::Status Full() const { return ResourceExhausted("no room for ", path_.string()); }

  FaultyFileSystem& disk_;
  const Path path_;
  const std::shared_ptr<Node> node_;
  const bool writable_;
  const uint64_t crashes_;
};

FaultyFileSystem::FaultyFileSystem(uint64_t seed)
    : root_(std::make_shared<Node>(true)), random_(seed) {}

FaultyFileSystem::~FaultyFileSystem() = default;

void FaultyFileSystem::SetHook(Hook hook) {
  const absl::MutexLock lock(&mu_);
  hook_ = hook ? std::make_shared<Hook>(std::move(hook)) : nullptr;
}

void FaultyFileSystem::SetCapacity(uint64_t bytes) {
  const absl::MutexLock lock(&mu_);
  capacity_ = bytes;
}

uint64_t FaultyFileSystem::used_bytes() const {
  const absl::MutexLock lock(&mu_);
  return root_->UsedBytes();
}

int FaultyFileSystem::open_files() const {
  const absl::MutexLock lock(&mu_);
  return open_files_;
}

void FaultyFileSystem::Crash() {
  const absl::MutexLock lock(&mu_);
  ++crashes_;
}

void FaultyFileSystem::CutPower() {
  const absl::MutexLock lock(&mu_);
  ++crashes_;
  root_->CutPower(random_);
}

std::string FaultyFileSystem::Contents(const Path& path) const {
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Node> node = Find(path);
  STEPWELL_CHECK(node != nullptr);
  std::string contents(node->size, '\0');
  node->Read(0, std::as_writable_bytes(std::span(contents)));
  return contents;
}

void FaultyFileSystem::SetContents(const Path& path, const std::string& contents) {
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Node> parent = Find(path.parent_path());
  STEPWELL_CHECK(parent != nullptr);
  std::shared_ptr<Node>& node = parent->entries[path.filename()];
  if (node == nullptr) node = std::make_shared<Node>(false);
  parent->synced_entries[path.filename()] = node;
  node->Resize(0);
  node->Write(0, std::as_bytes(std::span(contents)));
  node->Sync();
}

void FaultyFileSystem::FlipBit(const Path& path, uint64_t bit) {
  std::string contents = Contents(path);
  contents.at(bit / 8) ^= static_cast<char>(1 << bit % 8);
  SetContents(path, contents);
}

absl::StatusOr<std::unique_ptr<File>> FaultyFileSystem::Open(const Path& path, Mode mode) {
  RETURN_IF_ERROR(Ask(mode == Mode::kCreate ? Operation::kCreate : Operation::kOpen, path));
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<Node> node = Find(path);
  if (node == nullptr) {
    const std::shared_ptr<Node> parent = Find(path.parent_path());
    if (mode != Mode::kCreate || parent == nullptr || !parent->is_directory) return Missing(path);
    node = std::make_shared<Node>(false);
    parent->Change({"", path.filename(), node});
  }
  if (node->is_directory) return Unavailable(path.string(), " is a directory");
  if (mode == Mode::kCreate) node->Resize(0);
  return std::make_unique<OpenFile>(*this, path, node, mode != Mode::kRead);
}

absl::Status FaultyFileSystem::Rename(const Path& from, const Path& to) {
  STEPWELL_CHECK(from.parent_path() == to.parent_path());
  RETURN_IF_ERROR(Ask(Operation::kRename, from));
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Node> node = Find(from);
  if (node == nullptr) return Missing(from);
  if (const auto old = Find(to);
      old != nullptr && (old->is_directory != node->is_directory || !old->entries.empty())) {
    return Unavailable("cannot replace ", to.string());
  }
  Find(from.parent_path())->Change({from.filename(), to.filename(), node});
  return absl::OkStatus();
}

absl::Status FaultyFileSystem::MakeDirectory(const Path& path) {
  RETURN_IF_ERROR(Ask(Operation::kMakeDirectory, path));
  const absl::MutexLock lock(&mu_);
  std::shared_ptr<Node> node = root_;
  for (const Path& name : path.relative_path()) {
    if (name.empty()) continue;
    if (!node->entries.contains(name)) node->Change({"", name, std::make_shared<Node>(true)});
    // Only this name becomes durable, so that a missing sync of the others is not covered up.
    const std::shared_ptr<Node> child = node->entries.at(name);
    if (!child->is_directory) return Unavailable(name.string(), " is not a directory");
    if (node->synced_entries[name] != child) {
      node->synced_entries[name] = child;
      for (Node::Move& move : node->moves) {
        if (move.to == name) move.to.clear();
        if (move.from == name) move.from.clear();
      }
    }
    node = child;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> FaultyFileSystem::List(const Path& directory) {
  RETURN_IF_ERROR(Ask(Operation::kList, directory));
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Node> node = Find(directory);
  if (node == nullptr) return Missing(directory);
  if (!node->is_directory) return Unavailable(directory.string(), " is not a directory");
  std::vector<std::string> names;
  for (const auto& [name, child] : node->entries) names.push_back(name);
  return names;
}

absl::Status FaultyFileSystem::Remove(const Path& path) {
  RETURN_IF_ERROR(Ask(Operation::kRemove, path));
  const absl::MutexLock lock(&mu_);
  if (Find(path) != nullptr) Find(path.parent_path())->Remove(path.filename());
  return absl::OkStatus();
}

absl::Status FaultyFileSystem::SyncDirectory(const Path& directory) {
  RETURN_IF_ERROR(AsSyncError(Ask(Operation::kSyncDirectory, directory)));
  const absl::MutexLock lock(&mu_);
  const std::shared_ptr<Node> node = Find(directory);
  if (node == nullptr) return Missing(directory);
  node->Sync();
  return absl::OkStatus();
}

FileSystem::Space FaultyFileSystem::SpaceOf(const Path& /*directory*/) {
  const absl::MutexLock lock(&mu_);
  return {.capacity = capacity_, .free = FreeBytes()};
}

absl::Status FaultyFileSystem::Ask(Operation operation, const Path& path) {
  std::shared_ptr<const Hook> hook;
  {
    const absl::MutexLock lock(&mu_);
    hook = hook_;
  }
  return hook ? (*hook)(operation, path) : absl::OkStatus();
}

std::shared_ptr<FaultyFileSystem::Node> FaultyFileSystem::Find(const Path& path) const {
  std::shared_ptr<Node> node = root_;
  for (const Path& name : path) {
    if (name.empty() || name.native() == "/") continue;
    const auto it = node->entries.find(name.native());
    if (it == node->entries.end()) return nullptr;
    node = it->second;
  }
  return node;
}

uint64_t FaultyFileSystem::FreeBytes() const {
  return capacity_ - std::min(capacity_, root_->UsedBytes());
}

}  // namespace stepwell::storage
