# Makes one program of a page's C++ blocks.
BEGIN {
  print "#undef NDEBUG\n#include <cassert>\n#include <cstdlib>\n#include <filesystem>"
  print "#include \"api/partita.h\"\nusing namespace partita;\nint main() {"
  print "std::filesystem::current_path(std::getenv(\"TEST_TMPDIR\"));"
}
/^```$/ { inside = 0 }
inside { print }
/^```cpp$/ { inside = 1; blocks++; printf "#line %d \"%s\"\n", FNR + 1, FILENAME }
END { print "}"; exit blocks == 0 }
