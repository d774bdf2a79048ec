# Defines waypost::deflate if libdeflate is installed. Debian's package has no CMake file.
find_path(WAYPOST_DEFLATE_INCLUDE libdeflate.h)
find_library(WAYPOST_DEFLATE_LIBRARY deflate)
if(WAYPOST_DEFLATE_INCLUDE AND WAYPOST_DEFLATE_LIBRARY AND NOT TARGET waypost::deflate)
  add_library(waypost::deflate UNKNOWN IMPORTED)
  set_target_properties(waypost::deflate PROPERTIES
    IMPORTED_LOCATION ${WAYPOST_DEFLATE_LIBRARY}
    INTERFACE_INCLUDE_DIRECTORIES ${WAYPOST_DEFLATE_INCLUDE})
endif()
