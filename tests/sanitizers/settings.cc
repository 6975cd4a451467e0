// The sanitizers call these as a program starts.

extern "C" {

// What Open MPI never frees. It is also the only caller of vasprintf, whose callers are not seen.
const char* __lsan_default_suppressions() {
  return "leak:libmpi.so\nleak:libopen-pal.so\nleak:libpmix.so\nleak:libevent\nleak:libhwloc."
         "so\nleak:vasprintf\n";
}
const char* __lsan_default_options() { return "print_suppressions=0"; }

// Protobuf's headers mark their containers' ends, and its library, which is not instrumented, does
// not.
const char* __asan_default_options() {
  return "detect_container_overflow=0:quarantine_size_mb=16:malloc_context_size=8:allocator_may_"
         "return_null=1:check_initialization_order=1";
}
const char* __ubsan_default_options() { return "print_stacktrace=1"; }

// Libraries that are not instrumented synchronise in ways that it cannot see.
const char* __tsan_default_options() { return "halt_on_error=1"; }
const char* __tsan_default_suppressions() {
  return "called_from_lib:libprotobuf.so\n"
         "called_from_lib:libdnnl.so\ncalled_from_lib:libmpi.so\ncalled_from_lib:libopen-pal.so\n"
         "called_from_lib:libpmix.so\ncalled_from_lib:libevent_core\n";
}
}
