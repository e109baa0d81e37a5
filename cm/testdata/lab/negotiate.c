/*
 * negotiate client|server ADDRESS PORT RESPONDER_RESOURCES INITIATOR_DEPTH
 *
 * Makes one connection with librdmacm, prints the two values as its queue pair
 * has them, and ends with its standard input.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include <rdma/rdma_cma.h>

#define CHECK(call) do { if (call) { perror(#call); exit(1); } } while (0)

int main(int argc, char **argv)
{
	if (argc != 6)
		return 2;
	int server = !strcmp(argv[1], "server");
	struct rdma_addrinfo hints = { .ai_flags = server ? RAI_PASSIVE : 0, .ai_port_space = RDMA_PS_TCP }, *info;
	struct ibv_qp_init_attr init = { .cap = { 1, 1, 1, 1 }, .qp_type = IBV_QPT_RC };
	struct rdma_conn_param param = { .responder_resources = atoi(argv[4]), .initiator_depth = atoi(argv[5]) };
	struct rdma_cm_id *id;
	struct ibv_qp_attr attr;

	setlinebuf(stdout);
	CHECK(rdma_getaddrinfo(argv[2], argv[3], &hints, &info));
	CHECK(rdma_create_ep(&id, info, NULL, &init));
	if (server) {
		CHECK(rdma_listen(id, 0));
		printf("%d\n", be16toh(rdma_get_src_port(id)));
		CHECK(rdma_get_request(id, &id));
		CHECK(rdma_accept(id, &param));
	} else {
		CHECK(rdma_connect(id, &param));
	}
	CHECK(ibv_query_qp(id->qp, &attr, IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MAX_QP_RD_ATOMIC, &init));
	printf("%d %d\n", attr.max_dest_rd_atomic, attr.max_rd_atomic);
	getchar();
	return 0;
}
