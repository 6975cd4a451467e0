# Runs functions as checks, and counts them.
passed=0 failed=0

check() {
  if (set -x && "$1") >log 2>&1; then
    echo "ok    ${1//_/ }" && ((++passed))
  else
    echo "FAIL  ${1//_/ }" && tail -n 30 log && ((++failed))
  fi
}

finish() {
  echo "$passed passed, $failed failed"
  ((failed == 0))
}
