// The calls of CUDA's runtime and driver that LibTorch makes. LibTorch's own allocators, streams,
// events and graphs run on them unchanged. Any other call reaches the real runtime, and fails.
#include <c10/util/env.h>
#include <cuda.h>

#include <array>
#include <atomic>
#include <string_view>
#include <utility>

#include "cuda/stand_in/device.h"

using stand_in::Device;
using stand_in::Graph;
using stand_in::Locked;

struct CUstream_st {};
struct CUevent_st {
  stand_in::Position position;
  stand_in::Clock::time_point time;
  std::shared_ptr<Graph> capture;
};
struct CUgraph_st {
  std::shared_ptr<Graph> graph;
};
struct CUgraphExec_st : CUgraph_st {};

namespace {

constexpr std::size_t kMemoryBytes = std::size_t{80} << 30U;

thread_local int current_device = 0;
thread_local cudaStreamCaptureMode thread_mode = cudaStreamCaptureModeGlobal;
thread_local cudaError_t last_error = cudaSuccess;
std::array<std::atomic<bool>, stand_in::kDevices> has_context;

cudaError_t noted(cudaError_t status) {
  return status == cudaSuccess ? status : last_error = status;
}

template <class T, class Value>
cudaError_t give(T* to, Value value) {
  if (to != nullptr) *to = static_cast<T>(value);
  return cudaSuccess;
}

cudaError_t wait_for_all() {
  const Locked device;
  return noted(device->wait_for(device->queued));
}

/// CUDA's rule for calls that are unsafe during a capture.
bool forbids_queries(const Graph& graph) {
  if (thread_mode == cudaStreamCaptureModeRelaxed || graph.mode == cudaStreamCaptureModeRelaxed)
    return false;
  return graph.owner == std::this_thread::get_id() ||
         (thread_mode == cudaStreamCaptureModeGlobal && graph.mode == cudaStreamCaptureModeGlobal);
}

}  // namespace

// NOLINTBEGIN(readability-*,bugprone-reserved-identifier,misc-use-internal-linkage): CUDA's names
extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }

/// What `<<<...>>>` calls first. A kernel of LibTorch's that operators.cpp has not replaced fails.
unsigned __cudaPushCallConfiguration(dim3, dim3, size_t, CUstream_st*) {
  return noted(cudaErrorInvalidDeviceFunction);
}

// Devices

cudaError_t cudaGetDeviceCount(int* count) {
  return give(count, c10::utils::get_env("CUDA_VISIBLE_DEVICES") == "0" ? 1 : stand_in::kDevices);
}
cudaError_t cudaGetDevice(int* device) { return give(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= stand_in::kDevices) return noted(cudaErrorInvalidDevice);
  has_context.at(device) = true;
  return give(&current_device, device);
}
CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* /*flags*/, int* active) {
  *active = has_context.at(device) ? 1 : 0;
  return CUDA_SUCCESS;
}
/// LibTorch chooses its attention as on an H100.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  std::string_view("stand-in for a GPU").copy(properties->name, sizeof(properties->name));
  properties->major = 9;
  properties->totalGlobalMem = kMemoryBytes;
  return cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 0); }
cudaError_t cudaDeviceSynchronize() { return wait_for_all(); }

// Memory

cudaError_t cudaMalloc(void** to, size_t size) {
  has_context.at(current_device) = true;
  return give(to, Locked()->memory.allocate(size));
}
cudaError_t cudaHostAlloc(void** to, size_t size, unsigned) {
  return give(to, Locked()->pinned.allocate(size));
}
cudaError_t cudaFree(void* address) {
  const cudaError_t status = wait_for_all();
  Locked()->memory.free(address);
  return status;
}
cudaError_t cudaFreeHost(void* address) {
  const cudaError_t status = wait_for_all();
  Locked()->pinned.free(address);
  return status;
}
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *free = *total = kMemoryBytes;
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* attributes, const void* address) {
  *attributes = {};
  if (Device::get().memory.contains(address)) attributes->type = cudaMemoryTypeDevice;
  if (Device::get().pinned.contains(address)) attributes->type = cudaMemoryTypeHost;
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t size, cudaMemcpyKind,
                            cudaStream_t stream) {
  return noted(Locked()->copy(to, from, size, stream));
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, size, kind, nullptr);
}

// Streams and events

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -1);
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned, int) {
  return give(stream, new CUstream_st);
}
cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for_all(); }
cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned) {
  const Locked device;
  if (!event->capture) return cudaSuccess;
  if (stream == nullptr) return noted(cudaErrorStreamCaptureImplicit);
  device->captures[stream] = event->capture;
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned) {
  return give(event, new CUevent_st);
}
cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}
cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const Locked device;
  *event = {.position = device->queued,
            .time = stand_in::Clock::now(),
            .capture = device->capture_of(stream)};
  return cudaSuccess;
}
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
cudaError_t cudaEventQuery(cudaEvent_t event) {
  const Locked device;
  if (event->capture) return noted(cudaErrorCapturedEvent);
  for (const auto& [stream, graph] : device->captures) {
    if (forbids_queries(*graph)) return noted(cudaErrorStreamCaptureUnsupported);
  }
  return device->has_reached(event->position) ? cudaSuccess : cudaErrorNotReady;
}
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  const Locked device;
  if (event->capture) return noted(cudaErrorCapturedEvent);
  return device->has_reached(event->position) ? cudaSuccess
                                              : noted(device->wait_for(event->position));
}
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  return give(ms, std::chrono::duration<float, std::milli>(end->time - start->time).count());
}

// Graphs

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, thread_mode);
  return cudaSuccess;
}
cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
  static unsigned long long ids = 0;
  const Locked device;
  device->captures[stream] = std::make_shared<Graph>(Graph{.id = ++ids, .mode = mode});
  return cudaSuccess;
}
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t*, const cudaGraphNode_t**,
                                     const cudaGraphEdgeData**, size_t*) {
  const auto graph = Locked()->capture_of(stream);
  *status = graph ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return give(id, graph ? graph->id : 0);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  return cudaStreamGetCaptureInfo(stream, status);
}
cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* result) {
  const Locked device;
  const auto graph = device->capture_of(stream);
  std::erase_if(device->captures, [&](const auto& item) { return item.second == graph; });
  for (; !graph->undo.empty(); graph->undo.pop_back()) graph->undo.back()();
  return graph->invalid ? noted(cudaErrorStreamCaptureInvalidated)
                        : give(result, new CUgraph_st{graph});
}
cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t*, size_t* count) {
  return give(count, graph->graph->nodes.size());
}
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* result, cudaGraph_t graph,
                                          unsigned long long) {
  return give(result, new CUgraphExec_st{*graph});
}
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) {
  const Locked device;
  for (const stand_in::Work& node : graph->graph->nodes) device->enqueue(stream, node);
  return cudaSuccess;
}
cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
cudaError_t cudaGraphExecDestroy(cudaGraphExec_t graph) {
  delete graph;
  return cudaSuccess;
}

}  // extern "C"
// NOLINTEND(readability-*,bugprone-reserved-identifier,misc-use-internal-linkage)
