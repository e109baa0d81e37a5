// One end of a pubsub test, for another project's library. bench compiles it when it
// runs, after iceoryx.c or nats.c. It does what pubsub_peer.go does; see there.

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { ORDINARY = 1, PHASE_END, QUIT };

static size_t size;

static long long now(void) {
	struct timespec t;
	clock_gettime(CLOCK_MONOTONIC, &t);
	return t.tv_sec * 1000000000LL + t.tv_nsec;
}

static void put(int kind) {
	unsigned char *message = loan(size);
	memset(message, 0, size);
	message[0] = kind;
	publish(message, size, kind != ORDINARY);
}

// get waits for a message, reads every byte of it, and returns its kind.
static int get(void) {
	const unsigned char *message = take();
	unsigned char rest = 0;
	for (size_t i = 1; i < size; i++)
		rest |= message[i];
	int kind = message[0];
	release(message);
	if (rest != 0)
		fail("a message is damaged");
	return kind;
}

static int ascending(const void *a, const void *b) {
	long long x = *(const long long *)a, y = *(const long long *)b;
	return (x > y) - (x < y);
}

static void lead(int echoed) {
	enum { MOST = 1 << 24 };
	long long *times = calloc(MOST, sizeof *times), duration;
	if (times == NULL)
		fail("out of memory");
	while (scanf("%lld", &duration) == 1) {
		long long sent = 0, last = now(), end = last + duration;
		do {
			put(ORDINARY);
			if (echoed) {
				get();
				long long t = now();
				times[sent] = t - last;
				last = t;
			} else if (size > 4096 || sent % 256 == 0) {
				last = now();
			}
		} while (++sent != (echoed ? MOST : -1) && last < end);
		put(PHASE_END);
		long long n = echoed ? sent : 1;
		qsort(times, n, sizeof *times, ascending);
		printf("%lld %lld %lld %lld %lld\n", sent, times[n / 2], times[n * 99 / 100], times[n * 999 / 1000], times[n - 1]);
	}
	put(QUIT);
}

static void follow(int echoed) {
	long long received = 0;
	for (int kind; (kind = get()) != QUIT;) {
		if (kind == PHASE_END) {
			printf("%lld\n", received);
			received = 0;
			continue;
		}
		if (echoed)
			put(ORDINARY);
		received++;
	}
}

// The arguments are the role, the address, the size, the number of subscribers, and 1 if
// messages are echoed.
int main(int argc, char **argv) {
	if (argc != 6)
		fail("wrong arguments");
	int leads = strcmp(argv[1], "lead") == 0, echoed = atoi(argv[5]);
	size = atol(argv[3]);
	setvbuf(stdout, NULL, _IOLBF, 0);
	const char *out = leads ? "out" : echoed ? "back" : NULL, *in = !leads ? "out" : echoed ? "back" : NULL;
	join(argv[2], out, in, size, atoi(argv[4]), echoed);
	puts("ready");
	if (leads)
		lead(echoed);
	else
		follow(echoed);
	return 0;
}
