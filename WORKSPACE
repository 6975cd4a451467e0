workspace(name = "partita")

load("//third_party:pip_headers.bzl", "pip_headers")

pip_headers(
    name = "cudnn_frontend",
    folder = "include",
)

pip_headers(
    name = "cutlass",
    folder = "cutlass_library/source/include",
    suffixes = [
        ".h",
        ".hpp",
        ".inl",
    ],
)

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
