cmake_minimum_required(VERSION 3.16)
project(partita_examples CXX)

find_package(partita 0.1 REQUIRED)

foreach(example train new_operator)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE partita::partita)
endforeach()
