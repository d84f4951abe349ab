#include "io/header.h"

#include <nlohmann/json.hpp>

#include <algorithm>
#include <set>
#include <stdexcept>
#include <tuple>

namespace ampengine::io {
namespace {

using Json = nlohmann::json;

constexpr std::string_view kMetadata = "__metadata__";

[[noreturn]] void refuse(const std::string& why) { throw DamagedFile("its header " + why); }

std::int64_t element_bits(const TensorInfo& tensor) {
  constexpr std::pair<std::string_view, std::int64_t> kBits[] = {
      {"F32", 32},    {"BF16", 16},   {"F16", 16},        {"F64", 64},        {"C64", 64},
      {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"U16", 16},        {"I16", 16},
      {"U32", 32},    {"I32", 32},    {"U64", 64},        {"I64", 64},        {"F8_E4M3", 8},
      {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8}, {"F6_E2M3", 6},
      {"F6_E3M2", 6}, {"F4", 4}};
  for (const auto& [name, bits] : kBits) {
    if (name == tensor.dtype) return bits;
  }
  refuse("gives " + quote(tensor.name) + " the unknown type " + quote(tensor.dtype));
}

void check_size(const TensorInfo& tensor) {
  // Sizes beside a 0 must not overflow either: strides are made from them.
  std::int64_t bits = element_bits(tensor);
  for (const std::int64_t size : tensor.shape) {
    if (__builtin_mul_overflow(bits, std::max<std::int64_t>(size, 1), &bits)) {
      refuse("gives " + quote(tensor.name) + " a shape too large to exist");
    }
  }
  if (std::ranges::count(tensor.shape, 0) > 0) bits = 0;
  if (bits % 8 != 0) refuse("gives " + quote(tensor.name) + " a shape that ends inside a byte");
  const auto bytes = static_cast<std::uint64_t>(bits / 8);
  if (tensor.end < tensor.begin || tensor.end - tensor.begin != bytes) {
    refuse("gives " + quote(tensor.name) + " offsets that do not span the " +
           std::to_string(bytes) + " bytes of its shape");
  }
}

/// Takes the parser's events, so that no tree is built and nothing outside the grammar is kept.
class Builder final : public nlohmann::json_sax<Json> {
 public:
  Header header;

  bool start_object(std::size_t /*size*/) override {
    if (skips(+1)) return true;
    if (place_ == Place::kStart) return go(Place::kTop);
    if (place_ != Place::kTop) unexpected("an object");
    if (key_ == kMetadata) return go(Place::kMetadata);
    if (header.tensors.size() == kMaxEntries)
      refuse("lists more than " + std::to_string(kMaxEntries) + " tensors");
    header.tensors.push_back({.name = key_, .dtype = {}, .shape = {}});
    fields_.clear();
    return go(Place::kTensor);
  }

  bool key(std::string& name) override {
    if (place_ == Place::kUnknown) return true;
    key_ = std::move(name);
    if (place_ == Place::kTensor && key_ != "dtype" && key_ != "shape" && key_ != "data_offsets")
      return go(Place::kUnknown);
    const bool is_new = place_ == Place::kMetadata
                            ? !header.metadata.contains(key_)
                            : (place_ == Place::kTop ? names_ : fields_).insert(key_).second;
    if (!is_new) refuse("has " + quote(key_) + " twice");
    return true;
  }

  bool end_object() override {
    if (skips(-1)) return true;
    if (place_ == Place::kTensor) {
      if (fields_.size() != 3)
        refuse("lacks the dtype, shape or data_offsets of " + quote(tensor().name));
      check_size(tensor());
    }
    return go(Place::kTop);
  }

  bool string(std::string& text) override {
    if (skips()) return true;
    if (place_ == Place::kTensor && key_ == "dtype") {
      tensor().dtype = std::move(text);
      return true;
    }
    if (place_ != Place::kMetadata) unexpected("a string");
    if (header.metadata.size() == kMaxEntries)
      refuse("has more than " + std::to_string(kMaxEntries) + " metadata entries");
    header.metadata.emplace(key_, std::move(text));
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (skips(+1)) return true;
    if (place_ != Place::kTensor || (key_ != "shape" && key_ != "data_offsets"))
      unexpected("a list");
    numbers_.clear();
    return go(Place::kNumbers);
  }

  bool number_unsigned(std::uint64_t number) override {
    if (skips()) return true;
    if (place_ != Place::kNumbers || number > INT64_MAX)
      unexpected("the number " + std::to_string(number));
    if (numbers_.size() == kMaxDimensions)
      unexpected("more than " + std::to_string(kMaxDimensions) + " numbers");
    numbers_.push_back(static_cast<std::int64_t>(number));
    return true;
  }

  bool end_array() override {
    if (skips(-1)) return true;
    if (key_ == "shape") {
      tensor().shape = numbers_;
    } else {
      if (numbers_.size() != 2) unexpected("other than two numbers");
      tensor().begin = static_cast<std::uint64_t>(numbers_[0]);
      tensor().end = static_cast<std::uint64_t>(numbers_[1]);
    }
    return go(Place::kTensor);
  }

  bool null() override {
    if (skips()) return true;
    if (place_ != Place::kTop || key_ != kMetadata) unexpected("null");
    return true;
  }
  bool boolean(bool /*value*/) override { return skips() || unexpected("true or false"); }
  bool number_integer(std::int64_t /*value*/) override {
    return skips() || unexpected("a negative number");
  }
  bool number_float(double /*value*/, const std::string& text) override {
    return skips() || unexpected("the number " + quote(text));
  }
  bool binary(Json::binary_t& /*value*/) override { unexpected("binary data"); }
  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    refuse("is not valid JSON at byte " + std::to_string(position));
  }

 private:
  enum class Place : std::uint8_t { kStart, kTop, kMetadata, kTensor, kNumbers, kUnknown };

  bool go(Place place) {
    place_ = place;
    return true;
  }
  /// Whether this event is part of an unknown field's value. `brackets` opens or closes one.
  bool skips(int brackets = 0) {
    if (place_ != Place::kUnknown) return false;
    unknown_depth_ += brackets;
    if (2 + unknown_depth_ > kMaxNesting)
      unexpected("more than " + std::to_string(kMaxNesting) + " levels of brackets");
    return unknown_depth_ > 0 || go(Place::kTensor);
  }
  TensorInfo& tensor() { return header.tensors.back(); }
  [[noreturn]] bool unexpected(const std::string& what) const {
    refuse("has " + what + " under " + quote(key_));
  }

  Place place_ = Place::kStart;
  int unknown_depth_ = 0;
  std::string key_;
  std::set<std::string> names_;
  std::set<std::string> fields_;
  std::vector<std::int64_t> numbers_;
};

}  // namespace

Header parse_header(std::string_view json) {
  if (json.size() > kMaxHeaderBytes)
    refuse("is larger than " + std::to_string(kMaxHeaderBytes) + " bytes");
  if (json.find('\0') != std::string_view::npos)
    refuse("has a zero byte");  // the parser would stop there
  Builder builder;
  Json::sax_parse(json, &builder);
  std::vector<TensorInfo>& tensors = builder.header.tensors;
  std::ranges::sort(tensors, [](const TensorInfo& a, const TensorInfo& b) {
    return std::tie(a.begin, a.end) < std::tie(b.begin, b.end);
  });
  std::uint64_t reached = 0;
  for (const TensorInfo& tensor : tensors) {
    if (tensor.begin < reached) refuse("lets " + quote(tensor.name) + " overlap another tensor");
    if (tensor.begin > reached) refuse("leaves a gap before " + quote(tensor.name));
    reached = tensor.end;
  }
  return std::move(builder.header);
}

std::string format_header(const Header& header) {
  Json json = {{kMetadata, header.metadata}};
  for (const TensorInfo& tensor : header.tensors) {
    if (json.contains(tensor.name))
      throw std::invalid_argument("the name " + quote(tensor.name) + " is taken; choose another");
    json[tensor.name] = {{"dtype", tensor.dtype},
                         {"shape", tensor.shape},
                         {"data_offsets", {tensor.begin, tensor.end}}};
  }
  try {
    std::string text = json.dump();
    text.append((8 - text.size() % 8) % 8, ' ');
    parse_header(text);
    return text;
  } catch (const Json::exception&) {
    throw std::invalid_argument("a name or a text is not UTF-8; store other bytes as a tensor");
  } catch (const std::runtime_error& error) {
    throw std::invalid_argument(std::string("it could not be read back: ") + error.what());
  }
}

std::string quote(std::string_view text) {
  constexpr std::size_t kLongest = 200;
  const std::string shown =
      std::string(text.substr(0, kLongest)) + (text.size() > kLongest ? "..." : "");
  return Json(shown).dump(-1, ' ', /*ensure_ascii=*/false, Json::error_handler_t::replace);
}

}  // namespace ampengine::io
