#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace gpt {

/// Any bytes as the text of an HTML element or attribute.
std::string escaped(std::string_view text);

struct Series {
  std::string name;
  std::vector<std::pair<double, double>> points;  ///< Step and a finite value.
  bool dots = false;
};

/// A figure with a caption, a legend and inline SVG. With `powers_of_two` the values are above 0.
std::string plot(const std::string& title, const std::vector<Series>& all,
                 bool powers_of_two = false);

}  // namespace gpt
