// Preloaded into a broker. The file that SICK_DISK names says what its syncs do: while it holds a
// number they take that many milliseconds longer, with "hang" they wait, and with "fail" they fail.

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static int sync_sickly(long call, int fd) {
    for (;;) {
        char state[16] = {0};
        int file = open(getenv("SICK_DISK"), O_RDONLY | O_CLOEXEC);
        if (file >= 0 && read(file, state, sizeof state - 1) >= 0) close(file);
        if (strcmp(state, "fail") == 0) return errno = EIO, -1;
        if (strcmp(state, "hang") != 0) {
            usleep(1000 * atoi(state));
            return syscall(call, fd);
        }
        usleep(10000);
    }
}

int fsync(int fd) { return sync_sickly(SYS_fsync, fd); }
int fdatasync(int fd) { return sync_sickly(SYS_fdatasync, fd); }
