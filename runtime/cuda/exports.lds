/* Everything but entry.h stays inside the library. */
{
  global: Partita*;
  local: *;
};
