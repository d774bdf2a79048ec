# The package that find_package(waypost) finds.
include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/waypost)

install(TARGETS waypost EXPORT waypost)
install(EXPORT waypost NAMESPACE waypost:: FILE waypostTargets.cmake DESTINATION ${package_dir})
install(DIRECTORY include/waypost TYPE INCLUDE)

# Consumers link what our static library needs. One that was downloaded is not on their system, so
# it goes along, in a folder where it hides no other copy.
function(waypost_bundle target name result)
  get_target_property(imported ${target} IMPORTED)
  set(${result} OFF PARENT_SCOPE)
  if(NOT imported)
    install(FILES $<TARGET_FILE:${target}> DESTINATION ${CMAKE_INSTALL_LIBDIR}/waypost
            RENAME ${name})
    set(${result} ON PARENT_SCOPE)
  endif()
endfunction()
waypost_bundle(ZLIB::ZLIB libz.a zlib_is_bundled)
waypost_bundle(waypost::deflate libdeflate.a deflate_is_bundled)

configure_file(cmake/waypostConfig.cmake.in package/waypostConfig.cmake @ONLY)
# Every release keeps the API of those before it, so it also serves a request for one of them.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/package/waypostConfigVersion.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/package/waypostConfig.cmake
              ${PROJECT_BINARY_DIR}/package/waypostConfigVersion.cmake
              cmake/FindDeflate.cmake
        DESTINATION ${package_dir})
