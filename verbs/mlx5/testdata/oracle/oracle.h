/*
 * The oracle runs the system's libibverbs and libmlx5 with no card, under the
 * control of the Go tests in the package above. They talk in lines of a word
 * and decimal numbers:
 *
 *   test:   COMMAND ARG...           a verbs call; see commands.c
 *   oracle: ioctl ADDRESS            the library calls the kernel, and waits for
 *   test:   errno N                  the test's fake device to answer
 *   oracle: mmap OFFSET ADDRESS      the library has mapped a doorbell page
 *   oracle: ok RESULT...             the call has returned
 *
 * The oracle knows nothing of the device. The test reads and writes commands,
 * queues and doorbell pages through /proc/PID/mem, as a kernel and a card would.
 */
#ifndef ORACLE_H
#define ORACLE_H

#include <stdint.h>

/* Reads the next number from the test. */
uint64_t arg(void);

/* Reports a failure of the oracle itself, and exits. */
_Noreturn void die(const char *what);

#endif
