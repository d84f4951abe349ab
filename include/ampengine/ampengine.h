// All of ampengine, and LibTorch with it.
#pragma once

#if __cplusplus < 202002L
#error "ampengine needs C++20: compile with -std=c++20, or set CMAKE_CXX_STANDARD to 20"
#else

#include <torch/torch.h>

#include "ampengine/amp/autocast.h"
#include "ampengine/amp/grad_scaler.h"
#include "ampengine/amp/initialize.h"
#include "ampengine/amp/naive_amp.h"
#include "ampengine/base/logging.h"
#include "ampengine/data/loader.h"
#include "ampengine/diagnostics/devices.h"
#include "ampengine/diagnostics/memory.h"
#include "ampengine/diagnostics/memory_monitor.h"
#include "ampengine/diagnostics/profiler.h"
#include "ampengine/diagnostics/timer.h"
#include "ampengine/distributed/collectives.h"
#include "ampengine/distributed/replicas.h"
#include "ampengine/io/checkpoint_file.h"
#include "ampengine/io/weights.h"
#include "ampengine/ops/attention.h"
#include "ampengine/ops/dropout.h"
#include "ampengine/ops/gelu.h"
#include "ampengine/ops/linear_cross_entropy.h"
#include "ampengine/ops/lora.h"
#include "ampengine/ops/norm.h"
#include "ampengine/ops/quantized.h"
#include "ampengine/ops/rotary.h"
#include "ampengine/ops/swiglu.h"
#include "ampengine/optim/clip.h"
#include "ampengine/optim/factory.h"
#include "ampengine/optim/fused.h"
#include "ampengine/optim/multi_tensor.h"
#include "ampengine/optim/schedule.h"
#include "ampengine/recompute/checkpoint.h"
#include "ampengine/runtime/kernel_info.h"

#endif
