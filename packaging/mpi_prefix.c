// Tells the archive's Open MPI where it was unpacked. The archive's libpmix needs this library, so
// it runs in each launcher and rank that uses that MPI, whoever started it, and in no other.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

__attribute__((constructor)) static void SetPrefixes(void) {
  Dl_info self;
  char path[PATH_MAX];
  if (dladdr((void*)SetPrefixes, &self) == 0 || realpath(self.dli_fname, path) == NULL) {
    perror("partita cannot tell where it was unpacked");
    exit(1);
  }
  const char* top = dirname(dirname(path));
  setenv("OPAL_PREFIX", top, /*replace=*/1);
  setenv("PMIX_PREFIX", top, /*replace=*/1);
  setenv("PRTE_PREFIX", top, /*replace=*/1);
  setenv("HOME", "", /*replace=*/0);  // MPI_Init fails without one.
}
