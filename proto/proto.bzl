"""Compiles a .proto file with the toolchain's own protoc."""

def proto_cc_library(name):
    native.genrule(
        name = name + "_sources",
        srcs = [name + ".proto"],
        outs = [name + ".pb.cc", name + ".pb.h"],
        cmd = "protoc --cpp_out=$(BINDIR) $<",
    )
    native.cc_library(
        name = name,
        srcs = [name + ".pb.cc"],
        hdrs = [name + ".pb.h"],
        copts = ["-w", "-O1"],
        deps = ["//third_party:protobuf"],
    )
