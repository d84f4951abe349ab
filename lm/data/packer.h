#pragma once

#include <algorithm>
#include <vector>

#include "ampengine/lm/tokenizer/tokenizer.h"
#include "data/token_file.h"

namespace ampengine::lm {

/// Packs samples into rows of `context` + 1 tokens with flags: the inputs and, one further on, the
/// targets. The padding is a sample in which nothing counts.
class Packer {
 public:
  explicit Packer(std::int64_t context)
      : length_(static_cast<std::size_t>(context + 1)), file_(kCountsInLoss) {}

  /// A sample that is longer than a row goes on in another, and then this returns true.
  bool add(std::span<const std::int32_t> sample) {
    for (std::size_t first = 0; first + 1 < sample.size(); first += length_ - 1) {
      const auto part = sample.subspan(first, std::min(length_, sample.size() - first));
      Tokens piece(part.begin(), part.end());
      piece[0] = (piece[0] & ~kCountsInLoss) | kStartsSample;
      if (std::ranges::any_of(piece, counts)) place(piece);
    }
    return sample.size() > length_;
  }

  TokenSpan finish() {
    while (!open_.empty()) close_fullest();
    return file_.map();
  }

  static bool counts(std::int32_t token) { return (token & kCountsInLoss) != 0; }

 private:
  /// Into the fullest of a few open rows that has room.
  void place(const Tokens& piece) {
    constexpr std::size_t kMostOpenRows = 32;
    auto row = std::ranges::find_if(
        open_, [&](const Tokens& each) { return each.size() + piece.size() <= length_; });
    if (row == open_.end()) row = open_.emplace(row);
    row->insert(row->end(), piece.begin(), piece.end());
    for (; row != open_.begin() && row[-1].size() < row->size(); --row) std::swap(row[-1], *row);
    if (open_.size() > kMostOpenRows) close_fullest();
  }

  void close_fullest() {
    Tokens& row = open_.front();
    row.push_back(kStartsSample);
    row.resize(length_);
    file_.append(row);
    open_.erase(open_.begin());
  }

  std::size_t length_;
  TokenFile file_;
  std::vector<Tokens> open_;  ///< The fullest first.
};

}  // namespace ampengine::lm
