#pragma once

namespace ampengine::lm {}

namespace gpt {
namespace lm = ampengine::lm;
}
