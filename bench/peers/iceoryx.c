// iceoryx for peer.c, through its C binding. Subscribers poll, and the publisher waits for them.

#define _GNU_SOURCE
#include <sched.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include <iceoryx_binding_c/log.h>
#include <iceoryx_binding_c/publisher.h>
#include <iceoryx_binding_c/runtime.h>
#include <iceoryx_binding_c/subscriber.h>

static iox_pub_storage_t pub_storage;
static iox_sub_storage_t sub_storage;
static iox_pub_t pub;
static iox_sub_t sub;
static bool crowded; // there are fewer cores than processes, so polling must give way

static void fail(const char *why) {
	fprintf(stderr, "iceoryx: %s\n", why);
	exit(1);
}

// The address is the length of a subscriber's queue.
static void join(const char *address, const char *out, const char *in, size_t size, int subscribers, int echoed) {
	cpu_set_t cores;
	crowded = sched_getaffinity(0, sizeof cores, &cores) == 0 && CPU_COUNT(&cores) <= subscribers;
	char name[32];
	snprintf(name, sizeof name, "ringlane-bench-%d", getpid());
	iox_set_loglevel(Iceoryx_LogLevel_Error);
	iox_runtime_init(name);
	if (out != NULL) {
		iox_pub_options_t options;
		iox_pub_options_init(&options);
		options.subscriberTooSlowPolicy = ConsumerTooSlowPolicy_WAIT_FOR_CONSUMER;
		pub = iox_pub_init(&pub_storage, "bench", "bench", out, &options);
	}
	if (in != NULL) {
		iox_sub_options_t options;
		iox_sub_options_init(&options);
		options.queueCapacity = atoi(address);
		options.queueFullPolicy = QueueFullPolicy_BLOCK_PRODUCER;
		sub = iox_sub_init(&sub_storage, "bench", "bench", in, &options);
	}
	while ((pub != NULL && !iox_pub_has_subscribers(pub)) || (sub != NULL && iox_sub_get_subscription_state(sub) != SubscribeState_SUBSCRIBED))
		usleep(1000);
	usleep(150000); // RouDi connects ports every 100 ms, and shows that a little before it is done
}

static void *loan(size_t size) {
	void *chunk;
	if (iox_pub_loan_chunk(pub, &chunk, size) != AllocationResult_SUCCESS)
		fail("no chunk is free");
	return chunk;
}

static void publish(void *chunk, size_t size, int last) { iox_pub_publish_chunk(pub, chunk); }

static const void *take(void) {
	const void *chunk;
	while (iox_sub_take_chunk(sub, &chunk) != ChunkReceiveResult_SUCCESS)
		if (crowded)
			sched_yield();
	return chunk;
}

static void release(const void *chunk) { iox_sub_release_chunk(sub, chunk); }
