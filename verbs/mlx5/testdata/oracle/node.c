/*
 * A stand-in for /dev/infiniband/uverbs0. The program defines these C library
 * functions itself, so the dynamic linker binds libibverbs and libmlx5 to them.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>

#include "oracle.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char node_path[] = "/dev/infiniband/uverbs0";
static int node_fd = -1;

static int is_node(int fd)
{
	return fd >= 0 && fd == node_fd;
}

/* The numbers match uverbs0/dev in the test's sysfs tree. */
static int describe_node(struct stat *st)
{
	*st = (struct stat){ .st_mode = S_IFCHR | 0666, .st_rdev = makedev(231, 192) };
	return 0;
}

/* Without netlink, libibverbs looks for devices under $SYSFS_PATH alone. */
int socket(int domain, int type, int protocol)
{
	errno = EAFNOSUPPORT;
	return -1;
}

int stat(const char *path, struct stat *st)
{
	return strcmp(path, node_path) == 0 ? describe_node(st) : REAL(stat)(path, st);
}

int fstat(int fd, struct stat *st)
{
	return is_node(fd) ? describe_node(st) : REAL(fstat)(fd, st);
}

int open(const char *path, int flags, ...)
{
	if (strcmp(path, node_path) == 0)
		return node_fd = memfd_create("uverbs", MFD_CLOEXEC);

	va_list args;
	va_start(args, flags);
	mode_t mode = flags & O_CREAT ? va_arg(args, mode_t) : 0;
	va_end(args);
	return REAL(open)(path, flags, mode);
}

int ioctl(int fd, unsigned long request, ...)
{
	va_list args;
	va_start(args, request);
	void *call = va_arg(args, void *);
	va_end(args);
	if (!is_node(fd))
		return REAL(ioctl)(fd, request, call);

	printf("ioctl %" PRIuPTR "\n", (uintptr_t)call);
	fflush(stdout);
	int answer;
	if (scanf(" errno %d", &answer) != 1)
		die("no answer to an ioctl");
	errno = answer;
	return answer ? -1 : 0;
}

/* Doorbell pages are ordinary memory, where the test finds what was stored. */
void *mmap(void *addr, size_t length, int prot, int flags, int fd, off_t offset)
{
	if (!is_node(fd))
		return REAL(mmap)(addr, length, prot, flags, fd, offset);

	void *page = REAL(mmap)(NULL, length, PROT_READ | PROT_WRITE,
				MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	printf("mmap %jd %" PRIuPTR "\n", (intmax_t)offset, (uintptr_t)page);
	return page;
}
