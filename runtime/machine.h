#pragma once

// What Linux says of the machine that this process runs on. /proc and /sys are under `root`.

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

namespace partita {

std::string HostName();

// The folders of the process's cgroups, versions 1 and 2, and of their ancestors. Inside a
// container only some of them exist.
std::vector<std::filesystem::path> CgroupFolders(const std::filesystem::path& root = "/");

// The memory that could still be taken without swapping, within every cgroup's limit.
int64_t AvailableMemoryBytes(const std::filesystem::path& root = "/");

}  // namespace partita
