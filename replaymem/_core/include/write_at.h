/* Writing to several places in a file. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>
#ifdef __linux__
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/vfs.h>
#endif

/* Only a hint, and only where it takes no time: elsewhere it may fill the room with zeros. */
static inline void rm_reserve(int file, int64_t size) {
#ifdef __linux__
    struct statfs system;
    if (!fstatfs(file, &system) &&
        (system.f_type == EXT4_SUPER_MAGIC || system.f_type == 0x58465342 /* XFS */))
        (void)!fallocate(file, FALLOC_FL_KEEP_SIZE, 0, size);
#endif
}

/* It leaves the file's position alone. Returns a count, or -1 and errno. */
static inline int64_t rm_write_at(int file, const char *bytes, int64_t size, int64_t offset) {
    if (size > 1 << 30) size = 1 << 30; /* macOS and Windows refuse 2 GiB at once */
#ifdef _WIN32
    int64_t position = _telli64(file);
    if (position < 0 || _lseeki64(file, offset, SEEK_SET) < 0) return -1;
    int written = _write(file, bytes, (unsigned)size);
    return _lseeki64(file, position, SEEK_SET) < 0 ? -1 : written;
#else
    return pwrite(file, bytes, size, offset);
#endif
}
