/*
 * One command per verbs call. Each reads its arguments in the order that the
 * comment above it gives, and answers with errno followed by any results.
 * Objects are named by small numbers that the test chooses; 0 means none.
 */
#define _GNU_SOURCE
#include <endian.h>
#include <errno.h>
#include <infiniband/verbs.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#include "oracle.h"

enum { MAX_OBJECTS = 4096, MAX_BATCH = 256, MAX_SGE = 64, MAX_RESULTS = 4096 };

static struct ibv_context *context;
static struct ibv_pd *pd;
static struct ibv_comp_channel *channel;
static void *objects[MAX_OBJECTS];

static int async_pipe[2], channel_pipe[2]; /* the fake device hands out the read ends */
static uint8_t payload[4096];              /* the test fills it with the source of inline data */

static uint64_t results[MAX_RESULTS];
static size_t result_count;

/* The last batch read by read_sends, which the timed loop posts again. */
static struct ibv_send_wr sends[MAX_BATCH];
static struct ibv_sge lists[MAX_BATCH][MAX_SGE];

_Noreturn void die(const char *what)
{
	fprintf(stderr, "oracle: %s (errno %d)\n", what, errno);
	exit(1);
}

uint64_t arg(void)
{
	uint64_t value;
	if (scanf("%" SCNu64, &value) != 1)
		die("missing argument");
	return value;
}

static uint64_t arg_up_to(uint64_t limit)
{
	uint64_t value = arg();
	if (value > limit)
		die("argument out of range");
	return value;
}

static void **slot(void)
{
	return &objects[arg_up_to(MAX_OBJECTS - 1)];
}

static void *object(void)
{
	return *slot();
}

static void result(uint64_t value)
{
	if (result_count == MAX_RESULTS)
		die("too many results");
	results[result_count++] = value;
}

/* Stores a new object, and returns the errno of the call that made it. */
static int keep(void **name, void *made)
{
	*name = made;
	return made ? 0 : errno ? errno : EINVAL;
}

/* -> async descriptor, channel descriptor, payload address */
static int cmd_hello(void)
{
	if (pipe(async_pipe) || pipe(channel_pipe))
		die("pipe");
	result(async_pipe[0]);
	result(channel_pipe[0]);
	result((uintptr_t)payload);
	return 0;
}

/* Opens the device, with one protection domain and one completion channel. */
static int cmd_open(void)
{
	struct ibv_device **devices = ibv_get_device_list(NULL);
	if (!devices || !devices[0])
		die("libibverbs found no device; is ibverbs-providers installed?");
	if (!(context = ibv_open_device(devices[0])) || !(pd = ibv_alloc_pd(context)) ||
	    !(channel = ibv_create_comp_channel(context)))
		return errno;
	return 0;
}

/* name, address, length, access -> lkey, rkey */
static int cmd_reg_mr(void)
{
	void **name = slot();
	void *addr = (void *)(uintptr_t)arg();
	size_t length = arg();
	struct ibv_mr *mr = ibv_reg_mr(pd, addr, length, arg());
	if (mr) {
		result(mr->lkey);
		result(mr->rkey);
	}
	return keep(name, mr);
}

/* name, depth, whether to use the channel -> depth */
static int cmd_create_cq(void)
{
	void **name = slot();
	int depth = arg();
	struct ibv_cq *cq = ibv_create_cq(context, depth, NULL, arg() ? channel : NULL, 0);
	if (cq)
		result(cq->cqe);
	return keep(name, cq);
}

/* name, depth, SGEs -> depth, SGEs */
static int cmd_create_srq(void)
{
	void **name = slot();
	struct ibv_srq_init_attr init = { 0 };
	init.attr.max_wr = arg();
	init.attr.max_sge = arg();
	struct ibv_srq *srq = ibv_create_srq(pd, &init);
	result(init.attr.max_wr);
	result(init.attr.max_sge);
	return keep(name, srq);
}

/* name, type, send CQ, receive CQ, SRQ, signal all, 5 capacities -> QPN, 5 capacities */
static int cmd_create_qp(void)
{
	void **name = slot();
	struct ibv_qp_init_attr_ex init = {
		.comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
		.pd = pd,
		/* Naming the operations stops libmlx5 reserving room for memory windows. */
		.send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_SEND_WITH_IMM,
	};
	init.qp_type = arg();
	if (init.qp_type != IBV_QPT_UD)
		init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_WRITE_WITH_IMM;
	if (init.qp_type == IBV_QPT_RC)
		init.send_ops_flags |= IBV_QP_EX_WITH_RDMA_READ | IBV_QP_EX_WITH_ATOMIC_CMP_AND_SWP |
				       IBV_QP_EX_WITH_ATOMIC_FETCH_AND_ADD;
	init.send_cq = object();
	init.recv_cq = object();
	init.srq = object();
	init.sq_sig_all = arg();
	uint32_t *caps[] = { &init.cap.max_send_wr, &init.cap.max_recv_wr, &init.cap.max_send_sge,
			     &init.cap.max_recv_sge, &init.cap.max_inline_data };
	for (int i = 0; i < 5; i++)
		*caps[i] = arg();
	struct ibv_qp *qp = ibv_create_qp_ex(context, &init);
	result(qp ? qp->qp_num : 0);
	for (int i = 0; i < 5; i++)
		result(*caps[i]);
	return keep(name, qp);
}

static void read_ah_attr(struct ibv_ah_attr *attr)
{
	attr->port_num = arg();
	attr->dlid = arg();
	attr->sl = arg();
	attr->src_path_bits = arg();
	attr->static_rate = arg();
	attr->is_global = arg();
	attr->grh.sgid_index = arg();
	attr->grh.flow_label = arg();
	attr->grh.hop_limit = arg();
	attr->grh.traffic_class = arg();
	attr->grh.dgid.global.subnet_prefix = htobe64(arg());
	attr->grh.dgid.global.interface_id = htobe64(arg());
}

/* name, address */
static int cmd_create_ah(void)
{
	void **name = slot();
	struct ibv_ah_attr attr = { 0 };
	read_ah_attr(&attr);
	return keep(name, ibv_create_ah(pd, &attr));
}

/* QP, mask, the attributes below, address */
static int cmd_modify_qp(void)
{
	struct ibv_qp *qp = object();
	int mask = arg();
	struct ibv_qp_attr attr = { 0 };
	attr.qp_state = arg();
	attr.port_num = arg();
	attr.pkey_index = arg();
	attr.qkey = arg();
	attr.qp_access_flags = arg();
	attr.path_mtu = arg();
	attr.dest_qp_num = arg();
	attr.rq_psn = arg();
	attr.sq_psn = arg();
	attr.max_dest_rd_atomic = arg();
	attr.max_rd_atomic = arg();
	attr.min_rnr_timer = arg();
	attr.timeout = arg();
	attr.retry_cnt = arg();
	attr.rnr_retry = arg();
	read_ah_attr(&attr.ah_attr);
	return ibv_modify_qp(qp, &attr, mask);
}

static int cmd_dereg_mr(void) { return ibv_dereg_mr(object()); }
static int cmd_destroy_cq(void) { return ibv_destroy_cq(object()); }
static int cmd_destroy_srq(void) { return ibv_destroy_srq(object()); }
static int cmd_destroy_qp(void) { return ibv_destroy_qp(object()); }
static int cmd_destroy_ah(void) { return ibv_destroy_ah(object()); }

/* count, then that many of: address, length, lkey */
static int read_list(struct ibv_sge *list)
{
	int count = arg_up_to(MAX_SGE);
	for (int i = 0; i < count; i++) {
		list[i].addr = arg();
		list[i].length = arg();
		list[i].lkey = arg();
	}
	return count;
}

/* id, opcode, flags, immediate, remote address, rkey, compare or add, swap, AH, QPN, Q_Key, list */
static void read_send(struct ibv_send_wr *wr, struct ibv_sge *list)
{
	*wr = (struct ibv_send_wr){ .sg_list = list };
	wr->wr_id = arg();
	wr->opcode = arg();
	wr->send_flags = arg();
	wr->imm_data = htobe32(arg());
	uint64_t remote_addr = arg();
	uint32_t rkey = arg();
	uint64_t compare_add = arg();
	uint64_t swap = arg();
	struct ibv_ah *ah = object();
	uint32_t qpn = arg();
	uint32_t qkey = arg();
	wr->num_sge = read_list(list);

	if (ah) {
		wr->wr.ud.ah = ah;
		wr->wr.ud.remote_qpn = qpn;
		wr->wr.ud.remote_qkey = qkey;
	} else if (wr->opcode == IBV_WR_ATOMIC_CMP_AND_SWP || wr->opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) {
		wr->wr.atomic.remote_addr = remote_addr;
		wr->wr.atomic.rkey = rkey;
		wr->wr.atomic.compare_add = compare_add;
		wr->wr.atomic.swap = swap;
	} else {
		wr->wr.rdma.remote_addr = remote_addr;
		wr->wr.rdma.rkey = rkey;
	}
}

static int read_sends(void)
{
	int count = arg_up_to(MAX_BATCH);
	for (int i = 0; i < count; i++) {
		read_send(&sends[i], lists[i]);
		sends[i].next = i + 1 < count ? &sends[i + 1] : NULL;
	}
	return count;
}

/* QP, count, requests -> how many were posted */
static int cmd_post_send(void)
{
	struct ibv_qp *qp = object();
	int count = read_sends();
	struct ibv_send_wr *bad;
	int err = ibv_post_send(qp, sends, &bad);
	result(err ? bad - sends : count);
	return err;
}

/* QP or 0, SRQ or 0, count, then that many of: id, list -> how many were posted */
static int cmd_post_recv(void)
{
	static struct ibv_recv_wr recvs[MAX_BATCH];
	struct ibv_qp *qp = object();
	struct ibv_srq *srq = object();
	int count = arg_up_to(MAX_BATCH);
	for (int i = 0; i < count; i++) {
		recvs[i].wr_id = arg();
		recvs[i].sg_list = lists[i];
		recvs[i].num_sge = read_list(lists[i]);
		recvs[i].next = i + 1 < count ? &recvs[i + 1] : NULL;
	}
	struct ibv_recv_wr *bad;
	int err = srq ? ibv_post_srq_recv(srq, recvs, &bad) : ibv_post_recv(qp, recvs, &bad);
	result(err ? bad - recvs : count);
	return err;
}

/* CQ, most completions -> the 13 fields below for each. Those that libmlx5 leaves alone are 0. */
static int cmd_poll(void)
{
	struct ibv_cq *cq = object();
	struct ibv_wc wcs[MAX_BATCH] = { 0 };
	int count = ibv_poll_cq(cq, arg_up_to(MAX_BATCH), wcs);
	for (struct ibv_wc *wc = wcs; wc < wcs + count; wc++) {
		result(wc->wr_id);
		result(wc->status);
		result(wc->opcode);
		result(wc->vendor_err);
		result(wc->byte_len);
		result(be32toh(wc->imm_data));
		result(wc->qp_num);
		result(wc->src_qp);
		result(wc->wc_flags);
		result(wc->pkey_index);
		result(wc->slid);
		result(wc->sl);
		result(wc->dlid_path_bits);
	}
	return count < 0 ? EIO : 0;
}

/* CQ, solicited only */
static int cmd_arm(void)
{
	struct ibv_cq *cq = object();
	return ibv_req_notify_cq(cq, arg());
}

/* The user handle from CREATE_CQ. Delivers a completion event, and lets the library read it. */
static int cmd_event(void)
{
	uint64_t handle = arg();
	struct ibv_cq *cq;
	void *cq_context;
	if (write(channel_pipe[1], &handle, sizeof(handle)) < 0 || ibv_get_cq_event(channel, &cq, &cq_context))
		return errno;
	/* No acknowledgement: DESTROY_CQ on the fake device reports no events to wait for. */
	return 0;
}

/*
 * CQ, its buffer, entries, laps. Polls the same completions lap after lap,
 * flipping their owner bits between laps, to run the consumer index up quickly.
 */
static int cmd_laps(void)
{
	struct ibv_cq *cq = object();
	uint8_t *buffer = (uint8_t *)(uintptr_t)arg();
	int entries = arg_up_to(MAX_BATCH);
	struct ibv_wc wcs[MAX_BATCH];
	for (uint64_t laps = arg(); laps > 0; laps--) {
		for (int i = 0; i < entries; i++)
			buffer[64 * i + 63] ^= 1;
		if (ibv_poll_cq(cq, entries, wcs) != entries)
			return EIO;
	}
	return 0;
}

static uint64_t cpu_nanoseconds(void)
{
	struct timespec now;
	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

/*
 * QP, CQ, rounds, completions per round, count, requests -> CPU nanoseconds.
 * Each round posts the batch and polls completions that are already in the CQ.
 */
static int cmd_time(void)
{
	struct ibv_qp *qp = object();
	struct ibv_cq *cq = object();
	int rounds = arg();
	int completions = arg_up_to(MAX_BATCH);
	read_sends();
	struct ibv_send_wr *bad;
	struct ibv_wc wcs[MAX_BATCH];

	uint64_t start = cpu_nanoseconds();
	for (int i = 0; i < rounds; i++)
		if (ibv_post_send(qp, sends, &bad) || ibv_poll_cq(cq, completions, wcs) != completions)
			return EIO;
	result(cpu_nanoseconds() - start);
	return 0;
}

#define COMMAND(name) { #name, cmd_##name }

static const struct command {
	const char *name;
	int (*run)(void);
} commands[] = {
	COMMAND(hello), COMMAND(open), COMMAND(reg_mr), COMMAND(dereg_mr),
	COMMAND(create_cq), COMMAND(destroy_cq), COMMAND(create_srq), COMMAND(destroy_srq),
	COMMAND(create_qp), COMMAND(modify_qp), COMMAND(destroy_qp),
	COMMAND(create_ah), COMMAND(destroy_ah),
	COMMAND(post_send), COMMAND(post_recv), COMMAND(poll), COMMAND(arm), COMMAND(event),
	COMMAND(laps), COMMAND(time), { NULL, NULL },
};

int main(void)
{
	prctl(PR_SET_PDEATHSIG, SIGKILL); /* in case the test dies while a call is blocked */
	char name[32];
	while (scanf("%31s", name) == 1) {
		const struct command *command = commands;
		while (command->name && strcmp(command->name, name) != 0)
			command++;
		if (!command->name)
			die("unknown command");

		result_count = 0;
		errno = 0;
		printf("ok %d", command->run());
		for (size_t i = 0; i < result_count; i++)
			printf(" %" PRIu64, results[i]);
		putchar('\n');
		fflush(stdout);
	}
	return 0;
}
