add_subdirectory(gpt)

foreach(name gaussians scripted)
  add_executable(${name} ${name}/main.cpp)
  target_link_libraries(${name} PRIVATE ampengine::ampengine ampengine::cli11)
  target_compile_options(${name} PRIVATE -O0)  # the library does the work
  ampengine_warnings(${name})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/${name}")
endforeach()
