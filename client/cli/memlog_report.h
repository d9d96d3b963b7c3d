// What `stepwell memlog` prints, for people and for programs.

#pragma once

#include <string>

#include "formats/memory_ledger.h"
#include "formats/memory_reader.h"

namespace stepwell::cli {

std::string MemoryReport(const formats::MemorySummary& summary,
                         const formats::MemoryLogDamage& damage);
std::string MemoryJson(const formats::MemorySummary& summary,
                       const formats::MemoryLogDamage& damage);

}  // namespace stepwell::cli
