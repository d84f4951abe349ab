#include "io/tensor_file.h"

#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>

#include "base/huge_pages.h"
#include "base/require.h"
#include "distributed/sharding.h"
#include "runtime/layout.h"

namespace ampengine::io {
namespace {

using detail::require;

struct Type {
  const char* name;
  c10::ScalarType type;
};
constexpr std::array<Type, 19> kTypes = {{{"BOOL", at::kBool},
                                          {"U8", at::kByte},
                                          {"I8", at::kChar},
                                          {"F8_E4M3", at::kFloat8_e4m3fn},
                                          {"F8_E5M2", at::kFloat8_e5m2},
                                          {"F8_E8M0", at::kFloat8_e8m0fnu},
                                          {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
                                          {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz},
                                          {"U16", at::kUInt16},
                                          {"I16", at::kShort},
                                          {"F16", at::kHalf},
                                          {"BF16", at::kBFloat16},
                                          {"U32", at::kUInt32},
                                          {"I32", at::kInt},
                                          {"F32", at::kFloat},
                                          {"U64", at::kUInt64},
                                          {"I64", at::kLong},
                                          {"F64", at::kDouble},
                                          {"C64", at::kComplexFloat}}};

TensorInfo describe(const std::string& name, const at::Tensor& tensor) {
  require(tensor.defined() && (!tensor.is_meta() || distributed::is_stub(tensor)) &&
              !tensor.is_nested(),
          quote(name), " is undefined, nested or on the meta device; leave it out");
  if (tensor.scalar_type() == at::kFloat4_e2m1fn_x2 && tensor.dim() > 0) {
    TensorInfo info{
        .name = name, .dtype = "F4", .shape = tensor.sizes().vec(), .end = tensor.nbytes()};
    info.shape.back() *= 2;
    return info;
  }
  const auto* found = std::ranges::find(kTypes, tensor.scalar_type(), &Type::type);
  require(found != kTypes.end() && tensor.layout() == at::kStrided, quote(name), " is a ",
          tensor.layout(), " tensor of type ", tensor.scalar_type(),
          ", which safetensors cannot hold; convert it");
  return {
      .name = name, .dtype = found->name, .shape = tensor.sizes().vec(), .end = tensor.nbytes()};
}

at::Tensor host_copy(const at::Tensor& tensor) {
  if (tensor.is_cpu() && tensor.is_contiguous() && detail::is_plain(tensor) && !tensor.is_conj())
    return tensor;
  return at::empty(tensor.sizes(), tensor.scalar_type()).copy_(tensor.detach());
}

at::Tensor read_new(Reader& reader, at::IntArrayRef shape, c10::ScalarType type) {
  at::Tensor tensor = at::empty(shape, type);
  detail::ask_for_huge_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  reader.read({static_cast<std::byte*>(tensor.mutable_data_ptr()), tensor.nbytes()});
  return tensor;
}

at::Tensor read_tensor(Reader& reader, const TensorInfo& info) {
  constexpr std::int64_t kTrustedBytes = std::int64_t{16} << 20U;
  // LibTorch packs 4-bit values in pairs along the last dimension, and so does Python's reader.
  const bool in_pairs = info.dtype == "F4" && !info.shape.empty() && info.shape.back() % 2 == 0;
  require<std::runtime_error>(
      in_pairs || type_of(info).has_value(), quote(info.name), " has the type ", info.dtype,
      ", for which LibTorch has no tensors; load into a model that does not ask for it");
  const c10::ScalarType type = type_of(info).value_or(at::kFloat4_e2m1fn_x2);
  std::vector<std::int64_t> shape = info.shape;
  if (in_pairs) shape.back() /= 2;
  auto left = static_cast<std::int64_t>(info.end - info.begin);
  at::Tensor tensor;
  if (reader.complete() || left <= kTrustedBytes) {
    tensor = read_new(reader, shape, type);
  } else {  // a pipe's header could claim any size, so memory is taken as the bytes arrive
    std::vector<at::Tensor> pieces;
    for (; left > 0; left -= kTrustedBytes) {
      pieces.push_back(read_new(reader, {std::min(left, kTrustedBytes)}, at::kByte));
    }
    tensor = at::cat(pieces).view(type).view(shape);
  }
  return type == at::kBool ? tensor.view(at::kByte).ne(0) : tensor;  // a bool must be 0 or 1
}

std::string shell_word(const std::string& text) {
  std::string word = "'";
  for (const char c : text) word += c == '\'' ? std::string("'\\''") : std::string(1, c);
  return word + "'";
}

std::string conversion_advice(std::filesystem::path path) {
  if (path.empty()) path = "model.pt";
  const std::string from = shell_word(path.string());
  return ". If it holds a state_dict, convert it with: python -c 'import sys, torch, "
         "safetensors.torch as s; s.save_file({k: v.contiguous().clone() for k, v in "
         "torch.load(sys.argv[1], \"cpu\").items()}, sys.argv[2])' " +
         from + " " + shell_word(path.string() + ".safetensors");
}

std::string opening(const char* call, const auto& file) {
  return c10::str(call, ": ", file.stream != nullptr ? "the stream" : quote(file.path.string()),
                  ": ");
}

/// Rethrows the present exception with `start` before its message.
template <class ForBadValue>
[[noreturn]] void rethrow_with(const std::string& start, const char* call) {
  try {
    throw;
  } catch (const std::invalid_argument& error) {
    std::string_view text = error.what();
    if (const std::string own = c10::str(call, ": "); text.starts_with(own))
      text.remove_prefix(own.size());
    throw ForBadValue(start + std::string(text));
  } catch (const DamagedFile& error) {
    throw DamagedFile(start + error.what());
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(start + error.what());
  } catch (const c10::Error& error) {
    throw std::runtime_error(start + error.what_without_backtrace());
  }
}

}  // namespace

void write_tensors(const detail::OutputFile& file, const Tensors& tensors, Texts metadata,
                   bool sealed, const std::function<at::Tensor(const std::string&)>& fetch) {
  metadata["format"] = "pt";  // transformers asks for it
  Header header{.tensors = {}, .metadata = std::move(metadata)};
  for (const auto& [name, tensor] : tensors) header.tensors.push_back(describe(name, tensor));
  // Wide types first, so that every tensor is aligned for readers that map the file.
  std::ranges::stable_sort(header.tensors, std::greater(), [&](const TensorInfo& info) {
    return tensors.at(info.name).element_size();
  });
  Writer writer(file.stream != nullptr ? open_sink(*file.stream) : open_sink(file.path), header,
                sealed);
  for (const TensorInfo& info : header.tensors) {
    const at::Tensor& tensor = tensors.at(info.name);
    const at::Tensor values = host_copy(tensor.is_meta() ? fetch(info.name) : tensor);
    writer.write({static_cast<const std::byte*>(values.const_data_ptr()), values.nbytes()});
  }
  writer.finish();
}

std::unique_ptr<Source> open_source(const detail::InputFile& file) {
  return file.stream != nullptr ? open_source(*file.stream) : open_source(file.path);
}

std::optional<c10::ScalarType> type_of(const TensorInfo& tensor) {
  const auto* found = std::ranges::find(kTypes, tensor.dtype, &Type::name);
  return found != kTypes.end() ? std::optional(found->type) : std::nullopt;
}

Tensors read_tensors(Reader& reader, const std::function<bool(const std::string&)>& wanted,
                     const Keep& keep) {
  Tensors tensors;
  for (const TensorInfo& info : reader.header().tensors) {
    if (wanted(info.name)) {
      at::Tensor tensor = read_tensor(reader, info);
      if (keep) tensor = keep(info.name, tensor);
      if (tensor.defined()) tensors[info.name] = std::move(tensor);
    } else {
      reader.skip(info.end - info.begin);
    }
  }
  reader.finish();
  return tensors;
}

void reading(const char* call, const detail::InputFile& file, const std::function<void()>& work) {
  try {
    work();
  } catch (const PickleFile& error) {
    throw std::runtime_error(opening(call, file) + error.what() + conversion_advice(file.path));
  } catch (...) {
    rethrow_with<std::runtime_error>(opening(call, file), call);
  }
}

void writing(const char* call, const detail::OutputFile& file, const std::function<void()>& work) {
  try {
    work();
  } catch (...) {
    rethrow_with<std::invalid_argument>(opening(call, file), call);
  }
}

}  // namespace ampengine::io
