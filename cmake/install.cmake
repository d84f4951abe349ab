include(CMakePackageConfigHelpers)

set(package_folder "${CMAKE_INSTALL_LIBDIR}/cmake/ampengine")
set_target_properties(ampengine PROPERTIES INSTALL_RPATH "${AMPENGINE_TORCH}/lib")
install(TARGETS ampengine EXPORT ampengine-targets)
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
