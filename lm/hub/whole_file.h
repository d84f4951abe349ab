#pragma once

#include <filesystem>
#include <string>

namespace ampengine::lm {

/// Why `download` must not become the model's file `target`, such as "cut short". Empty if it may.
/// A proxy or a login page can send anything with a status of 200 and a length that agrees.
std::string fault_in(const std::filesystem::path& download, const std::filesystem::path& target);

}  // namespace ampengine::lm
