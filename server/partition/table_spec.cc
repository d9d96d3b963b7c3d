#include "server/partition/table_spec.h"

#include <algorithm>
#include <cmath>
#include <set>
#include <string>

#include "base/errors.h"
#include "base/status_macros.h"
#include "proto/tensors.h"
#include "server/optim/optimizers.h"
#include "server/partition/limits.h"
#include "server/tables/lifetime.h"

namespace stepwell::server {
namespace {

constexpr double kLargestStd = 1e9;

absl::Status CheckSlots(const v1::Tensor& table) {
  std::set<std::string> names;
  for (const v1::Table::Slot& slot : table.table().slots()) {
    RETURN_IF_ERROR(CheckName("slot of optimizer state", slot.name()));
    if (!names.insert(slot.name()).second || names.size() > kMaxSlots ||
        (slot.width() != 1 && slot.width() != DimOf(table)) ||
        !std::isfinite(slot.initial_value())) {
      return InvalidArgument("it takes up to ", kMaxSlots, " different slots, each of width 1 or ",
                             "dim and with a finite initial value");
    }
  }
  if (RecordWidth(table) > kMaxRecordWidth) {
    return InvalidArgument("a row has ", RecordWidth(table), " floats with its optimizer state, ",
                           "and the limit is ", kMaxRecordWidth, "; lower its dim");
  }
  if (names.empty() && table.table().optimizer().empty()) return absl::OkStatus();
  return CheckName("kind of optimizer", table.table().optimizer());
}

const v1::Optimizer& OptimizerFor(const std::string& name,
                                  const v1::Hyperparameters& hyperparameters) {
  for (const v1::Group& group : hyperparameters.groups()) {
    if (std::ranges::count(group.params(), name) > 0) return group.optimizer();
  }
  return hyperparameters.optimizer();
}

uint32_t SlotWidth(const v1::Tensor& table, const optim::SlotSpec& slot) {
  return slot.per_row ? 1 : DimOf(table);
}

}  // namespace

absl::Status CheckTable(const v1::Tensor& table) {
  if (table.shape_size() != 2 || table.shape(0) != 0) {
    return InvalidArgument(Describe(table), " has shape ", DescribeShape(table), ", not [0, dim]");
  }
  if (table.shape(1) == 0 || table.shape(1) > kMaxDim) {
    return InvalidArgument(Describe(table), " has dim ", table.shape(1), "; use 1 to ", kMaxDim);
  }
  if (const double std = table.table().init().std(); !(std >= 0 && std <= kLargestStd)) {
    return InvalidArgument(Describe(table), " has std ", std, "; use 0 to ", kLargestStd);
  }
  if (table.table().dense_rows() > kMaxTensorElements / table.shape(1)) {
    return InvalidArgument(Describe(table), " stands for more than ", kMaxTensorElements,
                           " elements");
  }
  if (table.table().admit_after() > kMaxAdmitAfter) {
    return InvalidArgument(Describe(table), " has an admit_after above ", kMaxAdmitAfter);
  }
  if (const v1::DType dtype = table.table().dtype();
      dtype != v1::DTYPE_F32 && dtype != v1::DTYPE_F16 && dtype != v1::DTYPE_BF16) {
    return InvalidArgument(Describe(table), " has an unknown dtype; use f32, f16 or bf16");
  }
  if (const v1::Table::Cutoff& cutoff = table.table().cutoff();
      std::min(cutoff.oldest(), cutoff.first()) < 0 || cutoff.first() > cutoff.end() ||
      std::max(cutoff.oldest(), cutoff.end()) > kLatestStep || cutoff.bins() > kBins) {
    return InvalidArgument(Describe(table), " has an impossible cutoff; leave that out");
  }
  return Annotate(CheckSlots(table), Describe(table));
}

absl::Status CheckSameOptions(const v1::Tensor& own, const v1::Tensor& declared) {
  const v1::Table& a = own.table();
  const v1::Table& b = declared.table();
  const auto fixed = [&](const char* option) {
    return InvalidArgument(Describe(own), " was created with another ", option,
                           ", which cannot change; match it, or leave the table out when you open");
  };
  if (a.init().std() != b.init().std() || a.init().seed() != b.init().seed()) return fixed("init");
  if (a.dtype() != b.dtype()) return fixed("dtype");
  for (const auto& [option, differs] :
       {std::pair("admit_after", b.admit_after() > 1 && a.admit_after() != b.admit_after()),
        {"expire_after", b.expire_after() != 0 && a.expire_after() != b.expire_after()},
        {"cache_bytes", b.cache_bytes() != 0 && a.cache_bytes() != b.cache_bytes()},
        {"max_rows", b.max_rows() != 0 && a.max_rows() != b.max_rows()},
        {"device", declared.device() == v1::DEVICE_DISK && own.device() != v1::DEVICE_DISK}}) {
    if (!differs) continue;
    return InvalidArgument(Describe(own), " has another ", option,
                           "; match it, or alter the table first");
  }
  return absl::OkStatus();
}

absl::Status LayOutTables(std::span<v1::Tensor> tensors,
                          const v1::Hyperparameters& hyperparameters) {
  for (v1::Tensor& tensor : tensors) {
    if (tensor.role() != v1::ROLE_TABLE || !tensor.table().optimizer().empty()) continue;
    const v1::Optimizer& config = OptimizerFor(tensor.name(), hyperparameters);
    const auto optimizer = optim::MakeOptimizer(config);
    RETURN_IF_ERROR(Annotate(optimizer.status(), Describe(tensor)));
    tensor.mutable_table()->set_optimizer(optim::OptimizerName(config));
    for (const optim::SlotSpec& spec : (*optimizer)->slots(tensor.shape().size())) {
      v1::Table::Slot& slot = *tensor.mutable_table()->add_slots();
      slot.set_name(std::string(spec.name));
      slot.set_width(SlotWidth(tensor, spec));
      slot.set_initial_value(spec.initial_value);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckLayout(const v1::Tensor& table, const v1::Optimizer& optimizer,
                         const optim::SlotSpecs& slots) {
  const v1::Table& layout = table.table();
  if (layout.optimizer().empty()) return absl::OkStatus();
  if (layout.optimizer() != optim::OptimizerName(optimizer)) {
    return InvalidArgument("the optimizer of ", Describe(table), " is ", Quoted(layout.optimizer()),
                           ", not ", Quoted(optim::OptimizerName(optimizer)),
                           "; keep to that kind, or use a new model name");
  }
  for (const optim::SlotSpec& spec : slots) {
    const auto fits = [&](const v1::Table::Slot& slot) {
      return slot.name() == spec.name && slot.width() == SlotWidth(table, spec);
    };
    if (std::ranges::any_of(layout.slots(), fits)) continue;
    return InvalidArgument("the rows of ", Describe(table), " have no room for the state ",
                           Quoted(std::string(spec.name)),
                           "; keep the options that the table was created with");
  }
  return absl::OkStatus();
}

}  // namespace stepwell::server
