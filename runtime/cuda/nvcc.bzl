"""Rules for the parts that need the CUDA toolkit."""

visibility([
    "//runtime/cuda/...",
    "//tests/runtime/cuda/...",
])

# For target_compatible_with: such targets are skipped in a build without the toolkit.
NEEDS_CUDA = select({
    "//third_party:with_cuda": [],
    "//conditions:default": ["//runtime/cuda:toolkit_found"],
})

# One pass of the front end serves Ampere, Hopper and, through PTX, whatever comes later.
_FOR_EVERY_GPU = [
    "--extended-lambda",
    "--generate-code=arch=compute_80,code=[sm_80,sm_90,compute_80]",
]

def _context(library):
    # buildifier: disable=native-cc-info
    return library[CcInfo].compilation_context

def _nvcc_objects(ctx):
    flags = ["-std=c++20", "-O2"] + ctx.attr.flags + ["--compiler-options=-fPIC", "--Werror=all-warnings", "-I."]
    headers = [_context(ctx.attr.library).headers]
    if ctx.attr.headers_from:
        foreign = _context(ctx.attr.headers_from)
        headers.append(foreign.headers)
        flags += ["--system-include=" + folder for folder in foreign.system_includes.to_list()]
    objects = []
    for source in ctx.files.srcs:
        output = ctx.actions.declare_file(source.basename + ".pic.o")
        ctx.actions.run_shell(
            inputs = depset([source], transitive = headers),
            outputs = [output],
            command = '"$1" -ccbin "$CC" "${@:2}"',
            arguments = [ctx.var["CUDA_HOME"] + "/bin/nvcc"] + flags + ["-c", source.path, "-o", output.path],
            use_default_shell_env = True,
            mnemonic = "Nvcc",
            progress_message = "Compiling {} with nvcc".format(source.short_path),
        )
        objects.append(output)
    return [DefaultInfo(files = depset(objects))]

nvcc_objects = rule(
    doc = "Compiles .cu files to objects, for the srcs of a cc_binary.",
    implementation = _nvcc_objects,
    attrs = {
        "srcs": attr.label_list(allow_files = [".cu"]),
        "library": attr.label(mandatory = True, doc = "The cc_library whose headers they include."),
        "headers_from": attr.label(doc = "A third party's cc_library that they include too."),
        "flags": attr.string_list(default = _FOR_EVERY_GPU, doc = "They must name the GPUs."),
    },
)
