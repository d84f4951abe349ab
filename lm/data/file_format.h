#pragma once

#include <cstdint>

#include "ampengine/lm/data/corpus.h"

namespace ampengine::lm {

enum class FileFormat : std::uint8_t { kEmpty, kText, kTokenIds, kJson, kTable, kParquet };

/// By the file's `name` or, where that tells nothing, as for a pipe, by how it starts. Throws for
/// an archive, or another format that is not read.
FileFormat format_of(const std::filesystem::path& file, const std::filesystem::path& name,
                     const DataOptions& options);

}  // namespace ampengine::lm
