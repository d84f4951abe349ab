#pragma once

#include <type_traits>

namespace ampengine::kernels {

template <class... Types>
struct List {
  static constexpr int kSize = sizeof...(Types);

  /// A type that is not in the list is a compile error.
  template <class T>
  static constexpr int index_of() {
    static_assert((std::is_same_v<T, Types> || ...));
    int index = 0;
    static_cast<void>(((++index, std::is_same_v<T, Types>) || ...));
    return index - 1;
  }

  /// Calls `use.operator()<T>()` for each type, or for the type at `index`.
  static void for_each(const auto& use) { (use.template operator()<Types>(), ...); }
  static void visit(int index, const auto& use) {
    ((index-- == 0 ? use.template operator()<Types>() : void()), ...);
  }

  /// Joins lists, in `decltype`.
  template <class... More>
  List<Types..., More...> operator+(List<More...>) const;
};

}  // namespace ampengine::kernels
