# Warnings and options for every target of this project, and for none of its users'.
function(ampengine_warnings target)
  target_compile_options(${target} PRIVATE
    "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>"
    "$<$<COMPILE_LANGUAGE:CUDA>:-Xcompiler=-Wall,-Wextra;-Xptxas=--warn-on-spills>")
  # Messages name a source file from the project's folder on, so objects are the same in any checkout.
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CXX>:-fmacro-prefix-map=${PROJECT_SOURCE_DIR}/=>")
  set_target_properties(${target} PROPERTIES COMPILE_WARNING_AS_ERROR ${AMPENGINE_WERROR})
endfunction()

# LibTorch's headers cost each file some 20 s, of which a precompiled header saves a third. So the
# files of a folder are compiled as one, and their local names must differ. Call it after the last
# source is added. A file with options of its own stays apart.
function(ampengine_compile_by_folder target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cpp$")
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    string(MAKE_C_IDENTIFIER "${target}_${folder}" group)
    set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
  endforeach()
endfunction()
