workspace(name = "partita")

load("//third_party:cudnn_frontend.bzl", "cudnn_frontend")

cudnn_frontend(name = "cudnn_frontend")

# Bazel's built-in files load these three repositories. Stand-ins keep the build from downloading.

local_repository(
    name = "bazel_skylib",
    path = "third_party/bazel_skylib",
)

local_repository(
    name = "rules_cc",
    path = "third_party/rules_cc",
)

local_repository(
    name = "rules_python",
    path = "third_party/rules_python",
)
