// LibTorch compiles some CUDA kernels at run time, with NVRTC. That opens its other half by name,
// and the Python wheel keeps both in a folder that the loader does not search. Python's `import
// torch` loads it beforehand, and so does this file.
#include <c10/core/CPUAllocator.h>
#include <dlfcn.h>

#include <filesystem>

namespace ampengine::detail {
namespace {

__attribute__((constructor)) void preload_nvrtc_builtins() {
  namespace fs = std::filesystem;
  Dl_info libc10{};
  // The default allocator is a static object of that library.
  if (dladdr(c10::GetDefaultCPUAllocator(), &libc10) == 0) return;
  std::error_code missing;
  const fs::path packages = fs::path(libc10.dli_fname).parent_path() / "../../nvidia";
  for (const fs::directory_entry& package : fs::directory_iterator(packages, missing)) {
    for (const fs::directory_entry& file :
         fs::directory_iterator(package.path() / "lib", missing)) {
      if (file.path().filename().native().starts_with("libnvrtc-builtins.so"))
        dlopen(file.path().c_str(), RTLD_LAZY);
    }
  }
}

}  // namespace
}  // namespace ampengine::detail
