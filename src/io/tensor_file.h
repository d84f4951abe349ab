// Safetensors files as named tensors and texts.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <optional>
#include <string>

#include "ampengine/io/arguments.h"
#include "io/safetensors.h"

namespace ampengine::io {

using Tensors = std::map<std::string, at::Tensor>;
using Texts = std::map<std::string, std::string>;

/// Copies at most one tensor at a time, and none that is contiguous and on the CPU. `fetch` gives
/// the values of a stub (see distributed/sharding.h) when its turn comes.
void write_tensors(const detail::OutputFile& file, const Tensors& tensors, Texts metadata,
                   bool sealed, const std::function<at::Tensor(const std::string&)>& fetch = {});

std::unique_ptr<Source> open_source(const detail::InputFile& file);
/// Unset for the types of under 8 bits.
std::optional<c10::ScalarType> type_of(const TensorInfo& tensor);

/// Gets each tensor as it is read, and returns what to keep of it: undefined for nothing.
using Keep = std::function<at::Tensor(const std::string& name, const at::Tensor& tensor)>;
/// Reads all the data, and returns the tensors that `wanted` names, on the CPU.
Tensors read_tensors(Reader& reader, const std::function<bool(const std::string&)>& wanted,
                     const Keep& keep = {});

/// Run `work`, and put the call and the file in front of its errors. In `reading`, a value that is
/// refused came from the file, so the error becomes a `std::runtime_error`.
void reading(const char* call, const detail::InputFile& file, const std::function<void()>& work);
void writing(const char* call, const detail::OutputFile& file, const std::function<void()>& work);

}  // namespace ampengine::io
