// NATS for peer.c, through its C client. Round trips are sent at once, and one-way
// messages are buffered.

#include <stdio.h>
#include <stdlib.h>

#include <nats/nats.h>

static natsConnection *conn;
static natsSubscription *sub;
static natsMsg *taken;
static const char *subject;
static void *buffer;

static void fail(const char *why) {
	fprintf(stderr, "nats: %s\n", why);
	exit(1);
}

static void check(natsStatus status) {
	if (status != NATS_OK)
		fail(natsStatus_GetText(status));
}

static void join(const char *address, const char *out, const char *in, size_t size, int subscribers, int echoed) {
	natsOptions *options;
	check(natsOptions_Create(&options));
	check(natsOptions_SetURL(options, address));
	check(natsOptions_SetSendAsap(options, echoed));
	check(natsOptions_SetAllowReconnect(options, false));
	check(natsConnection_Connect(&conn, options));
	subject = out;
	if ((buffer = malloc(size)) == NULL)
		fail("out of memory");
	if (in != NULL) {
		check(natsConnection_SubscribeSync(&sub, conn, in));
		check(natsSubscription_SetPendingLimits(sub, -1, -1));
	}
	check(natsConnection_Flush(conn));
}

static void *loan(size_t size) { return buffer; }

static void publish(void *message, size_t size, int last) {
	check(natsConnection_Publish(conn, subject, message, size));
	if (last)
		check(natsConnection_Flush(conn));
}

static const void *take(void) {
	check(natsSubscription_NextMsg(&taken, sub, 24 * 3600 * 1000));
	return natsMsg_GetData(taken);
}

static void release(const void *message) { natsMsg_Destroy(taken); }
