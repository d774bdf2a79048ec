# The stable ABI is used only if scikit-build-core asks for it, as it does for `make dist`.
find_package(Python 3.10 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
execute_process(COMMAND ${Python_EXECUTABLE} -m nanobind --cmake_dir
                OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE)
find_package(nanobind CONFIG REQUIRED)

file(GLOB sources CONFIGURE_DEPENDS *.cpp)
# A wheel has a libstdc++ of its own, so the extension shares neither nanobind's state nor any C++
# symbol with others in the process, such as torch and jaxlib.
nanobind_add_module(_core STABLE_ABI NB_STATIC NB_DOMAIN waypost NB_SUPPRESS_WARNINGS NOMINSIZE ${sources})
target_link_options(_core PRIVATE LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
waypost_internal(_core)
target_link_libraries(_core PRIVATE waypost)

# Linking the extension also writes its stubs beside it, so that the two cannot differ.
set(patterns ${CMAKE_CURRENT_SOURCE_DIR}/stub_patterns.txt)
set(stubs $<TARGET_FILE_DIR:_core>/_core.pyi)
set_property(TARGET _core APPEND PROPERTY LINK_DEPENDS ${patterns} ${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
add_custom_command(TARGET _core POST_BUILD VERBATIM
  COMMAND ${Python_EXECUTABLE} -m nanobind.stubgen --quiet --module _core --import $<TARGET_FILE_DIR:_core>
          --pattern-file ${patterns} --output-file ${stubs})

if(SKBUILD)
  install(TARGETS _core LIBRARY DESTINATION waypost)
  install(FILES ${stubs} DESTINATION waypost)
else()
  # A development build lies beside the Python sources, and is imported from there.
  set_target_properties(_core PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_SOURCE_DIR}/python/waypost)
endif()
