// The conformance suite that every Recorder passes.

#include "storage/recorder.h"

#include <array>
#include <functional>
#include <limits>
#include <thread>

#include "absl/strings/str_replace.h"
#include "formats/models/file_recorder.h"
#include "storage/format_version.h"
#include "storage/rocksdb/rocks_stores.h"
#include "tensor/cpu_device.h"
#include "tests/fakes/memory_record_store.h"
#include "tests/storage/samples.h"
#include "tests/support/status_matchers.h"
#include "tests/support/temp_dir.h"

namespace stepwell::testing {
namespace {

using absl::StatusCode;
using storage::FileFormat;
using storage::Precision;
using storage::Recorder;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

struct Adapter {
  const char* format;
  std::shared_ptr<Recorder> (*open)(const std::filesystem::path& directory);
};

void PrintTo(const Adapter& adapter, std::ostream* out) { *out << adapter.format; }

std::shared_ptr<Recorder> OpenIn(const std::shared_ptr<storage::RecordStores>& stores,
                                 const std::filesystem::path& directory) {
  return {stores->Open(directory).release(), [stores](Recorder* store) { delete store; }};
}

std::shared_ptr<Recorder> OpenMemory(const std::filesystem::path& directory) {
  return OpenIn(std::make_shared<storage::MemoryRecordStores>(), directory);
}

std::shared_ptr<Recorder> OpenRocks(const std::filesystem::path& directory) {
  return OpenIn(storage::NewRocksStores(), directory);
}

template <storage::FileFormat kFormat>
std::shared_ptr<Recorder> OpenFiles(const std::filesystem::path& directory) {
  return std::make_shared<storage::FileRecorder>(directory, kFormat);
}

std::string NameOf(const ::testing::TestParamInfo<Adapter>& info) {
  return absl::StrReplaceAll(info.param.format, {{".", "_"}});
}

class AnyRecorder : public ::testing::TestWithParam<Adapter> {
 protected:
  Recorder& recorder() { return *recorder_; }

 private:
  TempDir directory_;
  std::shared_ptr<Recorder> recorder_ = GetParam().open(directory_.path());
};

// The adapters whose keys users choose. Only the server makes RocksDB's.
class AnyKeyRecorder : public AnyRecorder {};

const auto kAnyKeyAdapters = ::testing::Values(
    Adapter{"memory", OpenMemory}, Adapter{"safetensors", OpenFiles<FileFormat::kSafetensors>},
    Adapter{"bpk", OpenFiles<FileFormat::kBurnpack>},
    Adapter{"mpk", OpenFiles<FileFormat::kMessagePack>},
    Adapter{"mpk.gz", OpenFiles<FileFormat::kMessagePackGz>},
    Adapter{"json", OpenFiles<FileFormat::kJson>},
    Adapter{"json.gz", OpenFiles<FileFormat::kJsonGz>});

INSTANTIATE_TEST_SUITE_P(Adapters, AnyKeyRecorder, kAnyKeyAdapters, NameOf);
INSTANTIATE_TEST_SUITE_P(Adapters, AnyRecorder, kAnyKeyAdapters, NameOf);
INSTANTIATE_TEST_SUITE_P(Rocks, AnyRecorder, ::testing::Values(Adapter{"rocksdb", OpenRocks}),
                         NameOf);

SampleRecord Floats(const std::vector<float>& values) {
  SampleRecord record = Sample(1, values.size() * sizeof(float));
  std::ranges::copy(values, record.chunks[0]->as<float>().begin());
  return record;
}

TEST_P(AnyRecorder, FullAndDoublePrecisionKeepEveryBit) {
  SampleRecord record;
  record.Add("empty first", {3, 0});
  record.Add("scalar", {});
  record.Add("one chunk", {kChunkElements});
  record.Add("counts", {kChunkElements + 1}, v1::DTYPE_I64);
  record.Add("matrix", {3, kChunkElements - 1});
  record.Add("empty last", {0});
  for (const Precision precision : {Precision::kFull, Precision::kDouble}) {
    ASSERT_OK(record.Save(recorder(), "key", precision));
    EXPECT_OK(record.Compare(recorder(), "key"));
  }
}

TEST_P(AnyRecorder, HalfPrecisionRoundsFloatsAndKeepsIntegers) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  SampleRecord saved = Floats({1.0001F, 2049, -65519, kInfinity});
  SampleRecord expected = Floats({1, 2048, -65504, kInfinity});
  saved.Add("counts", {5}, v1::DTYPE_I64);
  expected.Add("counts", {5}, v1::DTYPE_I64);
  ASSERT_OK(saved.Save(recorder(), "key", Precision::kHalf));
  EXPECT_OK(expected.Compare(recorder(), "key"));
}

TEST_P(AnyRecorder, HalfPrecisionRefusesAValueThatOverflows) {
  EXPECT_THAT(Floats({1, -65520}).Save(recorder(), "key", Precision::kHalf),
              FailsWith(StatusCode::kOutOfRange, "parameter \"w\" holds -65520"));
  EXPECT_THAT(recorder().List("").value(), IsEmpty());
}

TEST_P(AnyRecorder, FillsInMetadata) {
  ASSERT_OK(Sample(1).Save(recorder(), "key", Precision::kDouble));
  ASSERT_OK_AND_ASSIGN(const stored::Manifest manifest, recorder().Describe("key"));
  EXPECT_EQ(manifest.metadata().format_version(), storage::kFormatVersion);
  EXPECT_EQ(manifest.metadata().float_type(), v1::DTYPE_F64);
  EXPECT_EQ(manifest.metadata().format(), GetParam().format);
  EXPECT_EQ(manifest.metadata().version(), STEPWELL_VERSION);
}

TEST_P(AnyRecorder, LoadsOntoTheGivenDeviceAndStopsAfterTheLastChunk) {
  CpuDevice device;
  ASSERT_OK(Sample(1, 16).Save(recorder(), "key"));
  ASSERT_OK_AND_ASSIGN(const auto loaded, recorder().Load("key", device));
  ASSERT_OK_AND_ASSIGN(const BufferRef chunk, loaded.chunks->Next());
  EXPECT_EQ(&chunk->device(), &device);
  EXPECT_THAT(loaded.chunks->Next(), FailsWith(StatusCode::kInternal, "past its last chunk"));
}

TEST_P(AnyRecorder, LoadsEachTensorOntoTheDeviceChosenForIt) {
  CpuDevice other;
  SampleRecord record = Sample(1, 16);
  record.Add("elsewhere", {4});
  ASSERT_OK(record.Save(recorder(), "key"));
  const auto choose = [&](const v1::Tensor& tensor) -> Device& {
    return tensor.name() == "elsewhere" ? other : Cpu();
  };
  ASSERT_OK_AND_ASSIGN(const auto loaded, recorder().Load("key", choose));
  EXPECT_EQ(&loaded.chunks->Next().value()->device(), &Cpu());
  EXPECT_EQ(&loaded.chunks->Next().value()->device(), &other);
}

TEST_P(AnyRecorder, StoresARecordWithoutTensors) {
  ASSERT_OK(SampleRecord().Save(recorder(), "key"));
  EXPECT_OK(SampleRecord().Compare(recorder(), "key"));
  EXPECT_OK(recorder().Remove("key"));
}

TEST_P(AnyRecorder, DoesNotSeeLaterWritesToTheChunks) {
  const SampleRecord record = Sample(1);
  ASSERT_OK(record.Save(recorder(), "key"));
  record.chunks[0]->as<float>()[0] = 42;
  EXPECT_OK(Sample(1).Compare(recorder(), "key"));
}

TEST_P(AnyRecorder, ARemovedRecordIsNotFound) {
  ASSERT_OK(Sample(1).Save(recorder(), "gone"));
  ASSERT_OK(Sample(2).Save(recorder(), "kept"));
  ASSERT_OK(recorder().Remove("gone"));
  const auto not_found = FailsWith(StatusCode::kNotFound, "record \"gone\"");
  EXPECT_THAT(recorder().Load("gone", Cpu()), not_found);
  EXPECT_THAT(recorder().Describe("gone"), not_found);
  EXPECT_THAT(recorder().Remove("gone"), not_found);
  EXPECT_OK(Sample(2).Compare(recorder(), "kept"));
}

TEST_P(AnyRecorder, ListsByPrefixInByteOrder) {
  for (const char* key : {"b", "a/2", "aZ", "a/10", "a", "a0"}) {
    ASSERT_OK(SampleRecord().Save(recorder(), key));
  }
  EXPECT_THAT(recorder().List("").value(), ElementsAre("a", "a/10", "a/2", "a0", "aZ", "b"));
  EXPECT_THAT(recorder().List("a/").value(), ElementsAre("a/10", "a/2"));
  EXPECT_THAT(recorder().List("aZ").value(), ElementsAre("aZ"));
  EXPECT_THAT(recorder().List("c").value(), IsEmpty());
}

TEST_P(AnyKeyRecorder, AnyBytesMakeAKey) {
  const std::array<std::string, 6> keys = {
      "", "a/../b", "a", std::string("a\0b", 3), "\xff\n", std::string(5000, 'k')};
  for (size_t i = 0; i < keys.size(); ++i) ASSERT_OK(Sample(i, 64).Save(recorder(), keys[i]));
  for (size_t i = 0; i < keys.size(); ++i) EXPECT_OK(Sample(i, 64).Compare(recorder(), keys[i]));
}

TEST_P(AnyRecorder, AFailedRecordLeavesTheOldOne) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  SampleRecord broken = Sample(2);
  broken.chunks.pop_back();
  EXPECT_THAT(broken.Save(recorder(), "key"), FailsWith(StatusCode::kCancelled, "ran dry"));
  broken.chunks.push_back(RandomChunk(8, 0));
  EXPECT_THAT(broken.Save(recorder(), "key"),
              FailsWith(StatusCode::kInvalidArgument, "chunk 2 of parameter \"w\" has 8 bytes"));
  EXPECT_OK(Sample(1).Compare(recorder(), "key"));
}

TEST_P(AnyRecorder, AnOpenRecordSurvivesReplacementAndRemoval) {
  ASSERT_OK(Sample(1).Save(recorder(), "key"));
  ASSERT_OK_AND_ASSIGN(const auto replaced, recorder().Load("key", Cpu()));
  ASSERT_OK(Sample(2).Save(recorder(), "key"));
  ASSERT_OK_AND_ASSIGN(const auto removed, recorder().Load("key", Cpu()));
  ASSERT_OK(recorder().Remove("key"));
  EXPECT_OK(Sample(1).Compare(replaced));
  EXPECT_OK(Sample(2).Compare(removed));
}

TEST_P(AnyRecorder, RacingWritersAndReadersSeeWholeRecords) {
  const auto race = [&](uint64_t first_seed) {
    for (uint64_t seed = first_seed; seed < first_seed + 10; ++seed) {
      ASSERT_OK(Sample(seed).Save(recorder(), "key"));
      ASSERT_OK_AND_ASSIGN(const auto loaded, recorder().Load("key", Cpu()));
      EXPECT_OK(Sample(loaded.manifest.request_id()).Compare(loaded));
    }
  };
  const std::array racers = {std::jthread(race, 100), std::jthread(race, 200),
                             std::jthread(race, 300)};
}

// Stores records that Record would never write.
class Forger : public Recorder {
 public:
  absl::StatusOr<std::vector<std::string>> List(const std::string& /*prefix*/) override {
    return std::vector<std::string>();
  }
  absl::Status Remove(const std::string& /*key*/) override { return absl::OkStatus(); }

  // Stores one 16-byte item under a sound manifest that `edit` has changed, and reads it back.
  absl::Status LoadAfter(const std::function<void(stored::Manifest&)>& edit) {
    manifest_ = Sample(1, 16).manifest;
    manifest_.mutable_metadata()->set_format_version(storage::kFormatVersion);
    edit(manifest_);
    ASSIGN_OR_RETURN(const auto loaded, Load("key", Cpu()));
    for (int i = 0; i < manifest_.tensors_size(); ++i) {
      RETURN_IF_ERROR(loaded.chunks->Next().status());
    }
    return absl::OkStatus();
  }

 private:
  struct Reader final : ItemReader {
    explicit Reader(stored::Manifest forged) : forged(std::move(forged)) {}
    const stored::Manifest& manifest() const override { return forged; }
    absl::StatusOr<std::span<const std::byte>> Next() override { return item; }

    stored::Manifest forged;
    std::array<std::byte, 16> item{};
  };

  std::string format() const override { return "forged"; }
  absl::StatusOr<std::unique_ptr<ItemWriter>> SaveItems(const std::string& /*key*/) override {
    return absl::UnimplementedError("it only reads");
  }
  absl::StatusOr<std::unique_ptr<ItemReader>> LoadItems(const std::string& /*key*/) override {
    return std::make_unique<Reader>(manifest_);
  }

  stored::Manifest manifest_;
};

TEST(Guarded, ARecordInANewerFormatIsRefused) {
  Forger forger;
  const auto newer = FailsWith(StatusCode::kUnimplemented, "upgrade Stepwell");
  EXPECT_THAT(forger.LoadAfter([](auto& manifest) {
    manifest.mutable_metadata()->set_format_version(storage::kFormatVersion + 1);
  }),
              newer);
  EXPECT_THAT(forger.Describe("key"), newer);
}

TEST(Guarded, ARecordThatContradictsItsManifestIsDataLoss) {
  const auto expect_lost = [](const std::string& text, const auto& edit) {
    EXPECT_THAT(Forger().LoadAfter(edit), FailsWith(StatusCode::kDataLoss, text));
  };
  expect_lost("16 bytes instead of 20", [](auto& m) { m.mutable_tensors(0)->set_shape(0, 5); });
  expect_lost("impossible", [](auto& m) { m.mutable_tensors(0)->add_shape(uint64_t{1} << 62); });
  expect_lost("impossible", [](auto& m) { m.mutable_tensors(0)->set_dtype(v1::DTYPE_BF16); });
  expect_lost("metadata", [](auto& m) { m.mutable_metadata()->set_float_type(v1::DTYPE_I64); });
  expect_lost("metadata", [](auto& m) { m.clear_metadata(); });
}

}  // namespace
}  // namespace stepwell::testing
