#!/usr/bin/env bash
# The command line is a client of the library like any other, so it includes only api/.
set -euo pipefail

grep -q '#include "api/' cli/main.cc
! grep '#include "' cli/*.cc cli/*.h | grep -v -E '#include "(api|cli)/'
