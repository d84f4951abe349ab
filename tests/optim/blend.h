#pragma once

#include <ampengine/optim/multi_tensor.h>

namespace ampengine::test {

/// A user's function, for both compilers.
struct Blend {
  C10_HOST_DEVICE void operator()(float& sum, const c10::BFloat16& term,
                                  std::int64_t& visits) const {
    sum += factor * static_cast<float>(term);
    ++visits;
  }
  float factor;
};

/// The call as it is made from a user's .cu file.
void blend_from_cuda_file(const std::vector<at::Tensor>& sums, const std::vector<at::Tensor>& terms,
                          const std::vector<at::Tensor>& visits);

}  // namespace ampengine::test
