# Warnings for every target of this project, and for none of its users'.
function(ampengine_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Xptxas=--warn-on-spills>")
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${AMPENGINE_WERROR})
endfunction()

# LibTorch's headers take 10 to 25 s to parse, so targets with many files precompile them.
function(ampengine_precompile target)
  target_precompile_headers(${target} PRIVATE ${ARGN})
  if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${target} PRIVATE -fpch-preprocess)  # lets ccache cache its users
  endif()
endfunction()
