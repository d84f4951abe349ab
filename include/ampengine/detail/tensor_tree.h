// Finds the tensors in arguments and results: alone, or at any depth in tuples, pairs, optionals,
// vectors, maps and other containers.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/ordered_dict.h>

#include <concepts>
#include <optional>
#include <ranges>
#include <tuple>
#include <type_traits>
#include <utility>

#include "ampengine/detail/cxx20.h"
#include "ampengine/detail/scripted_module.h"

namespace ampengine::detail {

template <class T>
struct TensorTree {
  static constexpr bool kHasTensors = false;
  static void visit(const T& /*value*/, const auto& /*use*/) {}
};

/// Calls `use(at::Tensor&)` on each defined or undefined tensor in `value`, in a fixed order.
template <class T>
void for_each_tensor(T& value, const auto& use) {
  if constexpr (TensorTree<T>::kHasTensors) TensorTree<T>::visit(value, use);
}

template <>
struct TensorTree<at::Tensor> {
  static constexpr bool kHasTensors = true;
  static void visit(at::Tensor& tensor, const auto& use) { use(tensor); }
};

template <>
struct TensorTree<c10::IValue> {
  static constexpr bool kHasTensors = true;
  static void visit(c10::IValue& value, const auto& use) { value = with_each_tensor(value, use); }
};

template <class... Parts>
struct TensorTree<std::tuple<Parts...>> {
  static constexpr bool kHasTensors = (TensorTree<Parts>::kHasTensors || ...);
  static void visit(std::tuple<Parts...>& tuple, const auto& use) {
    // A reference among the parts leads to the caller's tensor, and is not followed.
    [&]<std::size_t... Place>(std::index_sequence<Place...>) {
      (TensorTree<Parts>::visit(std::get<Place>(tuple), use), ...);
    }(std::index_sequence_for<Parts...>());
  }
};

template <class First, class Second>
struct TensorTree<std::pair<First, Second>> {
  static constexpr bool kHasTensors =
      TensorTree<First>::kHasTensors || TensorTree<Second>::kHasTensors;
  static void visit(std::pair<First, Second>& pair, const auto& use) {
    TensorTree<First>::visit(pair.first, use);
    TensorTree<Second>::visit(pair.second, use);
  }
};

template <class T>
struct TensorTree<std::optional<T>> {
  static constexpr bool kHasTensors = TensorTree<T>::kHasTensors;
  static void visit(std::optional<T>& value, const auto& use) {
    if (value) for_each_tensor(*value, use);
  }
};

template <class Key, class Value>
struct TensorTree<torch::OrderedDict<Key, Value>> {
  static constexpr bool kHasTensors = TensorTree<Value>::kHasTensors;
  static void visit(torch::OrderedDict<Key, Value>& dict, const auto& use) {
    for (auto& item : dict) for_each_tensor(item.value(), use);
  }
};

/// A container whose copies own their elements, as the standard ones do and a view does not.
template <class T>
concept OwningContainer =
    std::ranges::range<T> && !std::ranges::view<T> && requires { typename T::value_type; } &&
    !std::same_as<typename T::value_type, T> &&
    std::same_as<std::ranges::range_reference_t<T>, typename T::value_type&> &&
    std::same_as<std::ranges::range_reference_t<const T>, const typename T::value_type&>;

template <OwningContainer T>
struct TensorTree<T> {
  static constexpr bool kHasTensors = TensorTree<typename T::value_type>::kHasTensors;
  static void visit(T& container, const auto& use) {
    for (auto& element : container) for_each_tensor(element, use);
  }
};

}  // namespace ampengine::detail
