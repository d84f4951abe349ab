#include "optim/blend.h"

namespace ampengine::test {

void blend_from_cuda_file(const std::vector<at::Tensor>& sums, const std::vector<at::Tensor>& terms,
                          const std::vector<at::Tensor>& visits) {
  multi_tensor_apply<float, const c10::BFloat16, std::int64_t>(Blend{2}, sums, terms, visits);
}

}  // namespace ampengine::test
