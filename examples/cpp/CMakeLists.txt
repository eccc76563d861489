cmake_minimum_required(VERSION 3.16)
project(tensorsession_example CXX)
set(CMAKE_CXX_STANDARD 17)

find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND) # Debian's has no CMake files of its own
  find_package(Protobuf REQUIRED)
endif()
find_package(gRPC CONFIG REQUIRED)

get_filename_component(PROTO_ROOT ../../protos ABSOLUTE)
file(GLOB PROTOS CONFIGURE_DEPENDS "${PROTO_ROOT}/tensorsession/v1/*.proto")
set(GENERATED ${PROTOS})
list(TRANSFORM GENERATED REPLACE ".*/(.*)\\.proto$" "${CMAKE_CURRENT_BINARY_DIR}/tensorsession/v1/\\1.pb.cc")
list(APPEND GENERATED "${CMAKE_CURRENT_BINARY_DIR}/tensorsession/v1/service.grpc.pb.cc")
add_custom_command(
  OUTPUT ${GENERATED}
  COMMAND protobuf::protoc "-I${PROTO_ROOT}" --cpp_out=. --grpc_out=.
          "--plugin=protoc-gen-grpc=$<TARGET_FILE:gRPC::grpc_cpp_plugin>" ${PROTOS}
  DEPENDS ${PROTOS}
  VERBATIM)

add_executable(tour main.cc ${GENERATED})
target_include_directories(tour PRIVATE "${CMAKE_CURRENT_BINARY_DIR}")
target_link_libraries(tour PRIVATE gRPC::grpc++ protobuf::libprotobuf)
