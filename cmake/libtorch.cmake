# Finds LibTorch and defines the target ampengine::torch. The installed package uses this too.
#
# LibTorch's own TorchConfig.cmake is not loaded: for a CUDA build of LibTorch, which is what the
# Python wheel holds, it fails on a machine without the CUDA toolkit.

set(AMPENGINE_TORCH_ROOT "" CACHE PATH "LibTorch: the folder that holds its include/ and lib/")

# Sets `out` to the LibTorch that the user named or CMake can find, or else to Python's.
function(ampengine_locate_torch out)
  if(AMPENGINE_TORCH_ROOT)
    set(root "${AMPENGINE_TORCH_ROOT}")
  elseif(DEFINED ENV{AMPENGINE_TORCH_ROOT})
    set(root "$ENV{AMPENGINE_TORCH_ROOT}")
  elseif(Torch_DIR)
    set(root "${Torch_DIR}/../../..")
  elseif(ARGV1)
    set(root "${ARGV1}")
  else()
    set(root root-NOTFOUND)  # or a variable of the calling project would stop the search
    # ../.. serves a prefix path set to Python's torch.utils.cmake_prefix_path.
    find_path(root NAMES include/torch/csrc/api/include/torch/torch.h
              PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH ENV CONDA_PREFIX /usr/local /usr
              PATH_SUFFIXES . ../.. NO_DEFAULT_PATH NO_CACHE)
    if(NOT root)
      execute_process(
        COMMAND python3 -c "import importlib.util as u; print(u.find_spec('torch').origin)"
        OUTPUT_VARIABLE origin OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
      cmake_path(GET origin PARENT_PATH root)
    endif()
  endif()
  if(NOT EXISTS "${root}/include/torch/csrc/api/include/torch/torch.h")
    message(FATAL_ERROR "ampengine: no LibTorch at \"${root}\". Set AMPENGINE_TORCH_ROOT to the "
                        "folder that holds LibTorch's include/ and lib/.")
  endif()
  file(REAL_PATH "${root}" root)
  set(${out} "${root}" PARENT_SCOPE)
endfunction()

function(ampengine_read_torch_version root out)
  set(version "")
  foreach(header torch/headeronly/version.h torch/csrc/api/include/torch/version.h)
    if(NOT version AND EXISTS "${root}/include/${header}")
      file(READ "${root}/include/${header}" text)
      if(text MATCHES "define TORCH_VERSION_MAJOR ([0-9]+).*define TORCH_VERSION_MINOR ([0-9]+)")
        set(version "${CMAKE_MATCH_1}.${CMAKE_MATCH_2}")
      endif()
    endif()
  endforeach()
  if(NOT version OR version VERSION_LESS 2.11)
    message(FATAL_ERROR "ampengine needs LibTorch 2.11 or newer; ${root} holds \"${version}\".")
  endif()
  set(${out} "${version}" PARENT_SCOPE)
endfunction()

# With `cpu_only`, programs do not load LibTorch's CUDA half, so it need not be installed.
function(ampengine_define_torch root cpu_only)
  if(TARGET ampengine::torch)
    return()
  endif()
  add_library(ampengine::torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(ampengine::torch INTERFACE
                             "${root}/include" "${root}/include/torch/csrc/api/include")
  target_link_libraries(ampengine::torch INTERFACE
                        "${root}/lib/libtorch_cpu.so" "${root}/lib/libc10.so")
  # conda-forge's LibTorch needs the libstdc++ that lies beside it.
  target_link_directories(ampengine::torch INTERFACE "${root}/lib")
  if(NOT cpu_only)
    # Nothing is called in libtorch.so, but loading it registers the CUDA operators.
    # It goes by name, as CMake does not quote a path inside a flag.
    target_link_libraries(ampengine::torch INTERFACE
                          "-Wl,--push-state,--no-as-needed,-ltorch,--pop-state")
  endif()
endfunction()
