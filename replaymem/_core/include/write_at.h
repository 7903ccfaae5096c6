/* Writes at an offset, and leaves the file's position alone. Returns a count, or -1 and errno. */
#pragma once

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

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
