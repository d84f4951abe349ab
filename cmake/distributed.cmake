# Sets AMPENGINE_GLOO and AMPENGINE_NCCL to the folders of the back ends' headers, or to false.

# LibTorch says in no header whether it has a back end, so each is looked for among its symbols.
function(ampengine_find_back_end name header library class)
  set(folder folder-NOTFOUND)
  if(AMPENGINE_DISTRIBUTED AND EXISTS "${AMPENGINE_TORCH}/lib/${library}")
    execute_process(COMMAND "${CMAKE_NM}" -D --defined-only "${AMPENGINE_TORCH}/lib/${library}"
                    COMMAND grep -c "${class}C" OUTPUT_VARIABLE constructors ERROR_QUIET)
    if(constructors GREATER 0)
      find_path(folder "${header}" HINTS ${ARGN} NO_CACHE)
    endif()
  endif()
  set(AMPENGINE_${name} "${folder}" PARENT_SCOPE)
  if(folder)
    message(STATUS "ampengine: ${name} ON")
  else()
    message(STATUS "ampengine: ${name} OFF: it needs ${class} in LibTorch, and ${header}")
  endif()
endfunction()

option(AMPENGINE_DISTRIBUTED "Use Gloo and NCCL where LibTorch has them" ON)
ampengine_find_back_end(GLOO gloo/rendezvous/store.h libtorch_cpu.so ProcessGroupGloo
                        "${AMPENGINE_TORCH}/include" "${AMPENGINE_DEPENDENCY_ROOT}/include")
set(AMPENGINE_NCCL OFF)
if(AMPENGINE_WITH_CUDA)
  ampengine_find_back_end(NCCL nccl.h libtorch_cuda.so ProcessGroupNCCL
                          "${AMPENGINE_TORCH}/../nvidia/nccl/include" "${AMPENGINE_TORCH}/include")
endif()
