include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ampengine")
set_target_properties(ampengine PROPERTIES INSTALL_RPATH "${AMPENGINE_TORCH}/lib")
install(TARGETS ampengine EXPORT ampengine-targets)
if(TARGET ampengine_lm)
  set_target_properties(ampengine_lm PROPERTIES INSTALL_RPATH "$ORIGIN" INSTALL_RPATH_USE_LINK_PATH ON)
  # CMake leaves out the folders that lie inside the project, as .deps/ does.
  get_target_property(libraries ampengine_lm LINK_LIBRARIES)
  list(FILTER libraries INCLUDE REGEX "^/")
  foreach(library IN LISTS libraries)
    cmake_path(IS_PREFIX PROJECT_SOURCE_DIR "${library}" is_inside)
    cmake_path(GET library PARENT_PATH folder)
    if(is_inside)
      set_property(TARGET ampengine_lm APPEND PROPERTY INSTALL_RPATH "${folder}")
    endif()
  endforeach()
  set_property(TARGET ampengine_lm APPEND PROPERTY INSTALL_RPATH "${AMPENGINE_TORCH}/lib")
  install(TARGETS ampengine_lm EXPORT ampengine-targets)
endif()
install(DIRECTORY "${PROJECT_SOURCE_DIR}/include/ampengine" TYPE INCLUDE)
install(FILES "${PROJECT_SOURCE_DIR}/LICENSE" DESTINATION "${CMAKE_INSTALL_DOCDIR}")
install(EXPORT ampengine-targets NAMESPACE ampengine:: DESTINATION "${package_folder}")

configure_file("${CMAKE_CURRENT_LIST_DIR}/ampengine-config.cmake.in" ampengine-config.cmake @ONLY)
write_basic_package_version_file("${PROJECT_BINARY_DIR}/ampengine-config-version.cmake"
                                 COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/ampengine-config.cmake"
              "${PROJECT_BINARY_DIR}/ampengine-config-version.cmake"
              "${CMAKE_CURRENT_LIST_DIR}/libtorch.cmake"
        DESTINATION "${package_folder}")
