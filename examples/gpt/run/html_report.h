#pragma once

#include <ampengine/diagnostics/precision_report.h>

#include <filesystem>
#include <string>

namespace gpt {

/// Writes the folder's report.html, from its metrics.jsonl. `summary` is lines of plain text.
void write_html_report(const std::filesystem::path& folder, const std::string& summary,
                       const ampengine::PrecisionReport& precision);

}  // namespace gpt
