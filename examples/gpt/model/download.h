#pragma once

#include <filesystem>
#include <string>

namespace gpt {

/// `file` appears only once it is whole. `token`, unless empty, is sent to the first host alone.
void download(const std::string& url, const std::string& token, const std::filesystem::path& file);

}  // namespace gpt
