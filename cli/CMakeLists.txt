file(GLOB sources CONFIGURE_DEPENDS *.cpp)
add_executable(waypost_cli ${sources})
set_target_properties(waypost_cli PROPERTIES OUTPUT_NAME waypost
                                             RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
waypost_internal(waypost_cli)
target_compile_definitions(waypost_cli PRIVATE WAYPOST_VERSION="${PROJECT_VERSION}")
target_link_libraries(waypost_cli PRIVATE waypost CLI11::CLI11 nlohmann_json::nlohmann_json)

if(SKBUILD)
  install(TARGETS waypost_cli RUNTIME DESTINATION ${SKBUILD_SCRIPTS_DIR})
else()
  install(TARGETS waypost_cli)
endif()
