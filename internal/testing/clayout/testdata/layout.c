/* Prints "name hex" for structures that the lab's kernel cannot produce or take. */
#include <endian.h>
#include <stddef.h>
#include <stdio.h>
#include <string.h>
#include <netinet/in.h>

#include <infiniband/ib.h>
#include <infiniband/sa.h>
#include <infiniband/umad_cm.h>
#include <infiniband/umad_sa.h>
#include <rdma/rdma_user_cm.h>

static void dump(const char *name, const void *p, size_t n)
{
	printf("%s ", name);
	for (size_t i = 0; i < n; i++)
		printf("%02x", ((const unsigned char *)p)[i]);
	printf("\n");
}

static void gid(void *p, int seed)
{
	unsigned char raw[16] = { 0xfe, 0x80, [8] = 0x02, [15] = seed };
	memcpy(p, raw, sizeof raw);
}

static struct ibv_path_record path(int i)
{
	struct ibv_path_record p = {
		.service_id = htobe64(0x0102030405060700 + i),
		.dlid = htobe16(0x1230 + i),
		.slid = htobe16(0x4560 + i),
		.flowlabel_hoplimit = htobe32((0xabcd0 + i) << 8 | (0x80 + i)),
		.tclass = 0x90 + i,
		.reversible_numpath = (i % 2 ? 0 : IBV_PATH_RECORD_REVERSIBLE) | (0x41 + i),
		.pkey = htobe16(0x8010 + i),
		.qosclass_sl = htobe16((0x9a0 + i) << 4 | (9 + i)),
		.mtu = umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_EXACTLY, IBV_MTU_256 + i % 5),
		.rate = umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_LESS_THAN, IBV_RATE_100_GBPS + i),
		.packetlifetime = umad_sa_set_rate_mtu_or_life(UMAD_SA_SELECTOR_SMALLEST_AVAIL, 0x21 + i),
		.preference = 0x70 + i,
	};
	gid(&p.dgid, 0x10 + i);
	gid(&p.sgid, 0x20 + i);
	return p;
}

static struct umad_sa_packet packet(int method, int attribute)
{
	return (struct umad_sa_packet){
		.mad_hdr = {
			.base_version = UMAD_BASE_VERSION,
			.mgmt_class = UMAD_CLASS_SUBN_ADM,
			.class_version = UMAD_SA_CLASS_VERSION,
			.method = method,
			.tid = htobe64(0x1122334455667788),
			.attr_id = htobe16(attribute),
		},
	};
}

static void subnet_administration(void)
{
	struct umad_sa_packet get = packet(UMAD_METHOD_GET, UMAD_SA_ATTR_PATH_REC);
	struct ibv_path_record query = path(0);
	get.mad_hdr.attr_mod = htobe32(0xa1a2a3a4);
	get.sm_key[7] = 1;
	get.comp_mask = htobe64(0x100c);
	memcpy(get.data, &query, sizeof query);
	dump("sa-get", &get, sizeof get);

	struct umad_sa_packet head = packet(UMAD_SA_METHOD_GET_TABLE_RESP, UMAD_SA_ATTR_PATH_REC);
	enum { header = offsetof(struct umad_sa_packet, data) };
	unsigned char table[header + 6 * sizeof query];
	head.rmpp_hdr = (struct umad_rmpp_hdr){ UMAD_RMPP_VERSION, 1, UMAD_RMPP_FLAG_ACTIVE };
	head.attr_offset = htobe16(sizeof query / 8);
	memcpy(table, &head, header);
	for (int i = 0; i < 6; i++) {
		struct ibv_path_record p = path(i);
		memcpy(table + header + i * sizeof p, &p, sizeof p);
	}
	dump("sa-table", table, sizeof table);

	struct umad_sa_packet redirect = packet(UMAD_METHOD_GET_RESP, UMAD_ATTR_CLASS_PORT_INFO);
	struct umad_class_port_info info = {
		.base_ver = 1,
		.class_ver = 2,
		.cap_mask = htobe16(0x2602),
		.cap_mask2_resp_time = htobe32(0x4abcdefu << 5 | 0x13),
		.redir_tc_sl_fl = htobe32(0x81u << 24 | 0xa << 20 | 0x92345),
		.redir_lid = htobe16(0x1234),
		.redir_pkey = htobe16(0x8001),
		.redir_qp = htobe32(0x856789),
		.redir_qkey = htobe32(UMAD_QKEY),
		.trap_tc_sl_fl = htobe32(0x82u << 24 | 0xb << 20 | 0xa3456),
		.trap_lid = htobe16(0x2345),
		.trap_pkey = htobe16(0x8002),
		.trap_hl_qp = htobe32(0xc3u << 24 | 0x96789a),
		.trap_qkey = htobe32(0x01020304),
	};
	gid(&info.redirgid, 1);
	gid(&info.trapgid, 2);
	redirect.mad_hdr.status = htobe16(UMAD_STATUS_REDIRECT);
	memcpy(redirect.data, &info, sizeof info);
	dump("sa-redirect", &redirect, sizeof redirect);

	unsigned char methods[] = {
		UMAD_METHOD_GET, UMAD_METHOD_SET, UMAD_METHOD_REPORT, UMAD_SA_METHOD_GET_TABLE,
		UMAD_SA_METHOD_GET_TRACE_TABLE, UMAD_SA_METHOD_GET_MULTI, UMAD_SA_METHOD_DELETE,
		UMAD_METHOD_GET_RESP, UMAD_METHOD_REPORT_RESP, UMAD_SA_METHOD_GET_TABLE_RESP,
		UMAD_SA_METHOD_GET_MULTI_RESP, UMAD_SA_METHOD_DELETE_RESP,
	};
	dump("sa-methods", methods, sizeof methods);

	unsigned char attributes[] = {
		UMAD_ATTR_CLASS_PORT_INFO, UMAD_ATTR_NOTICE, UMAD_ATTR_INFORM_INFO, UMAD_SA_ATTR_NODE_REC,
		UMAD_SA_ATTR_PORT_INFO_REC, UMAD_SA_ATTR_SLVL_REC, UMAD_SA_ATTR_SWITCH_INFO_REC,
		UMAD_SA_ATTR_LINEAR_FT_REC, UMAD_SA_ATTR_RANDOM_FT_REC, UMAD_SA_ATTR_MCAST_FT_REC,
		UMAD_SA_ATTR_SM_INFO_REC, UMAD_SA_ATTR_LINK_SPD_WIDTH_TABLE_REC, UMAD_SA_ATTR_LINK_REC,
		UMAD_SA_ATTR_GUID_INFO_REC, UMAD_SA_ATTR_SERVICE_REC, UMAD_SA_ATTR_PKEY_TABLE_REC,
		UMAD_SA_ATTR_PATH_REC, UMAD_SA_ATTR_VL_ARB_REC, UMAD_SA_ATTR_MCMEMBER_REC, UMAD_SA_ATTR_TRACE_REC,
		UMAD_SA_ATTR_MULTI_PATH_REC, UMAD_SA_ATTR_SERVICE_ASSOC_REC, UMAD_SA_ATTR_INFORM_INFO_REC,
	};
	dump("sa-attributes", attributes, sizeof attributes);
}

/* Stores an address in the IB port space. */
static void native_address(void *p, int seed, int port)
{
	struct sockaddr_ib a = {
		.sib_family = AF_IB,
		.sib_pkey = htobe16(0x8001),
		.sib_flowinfo = htobe32(0x12345),
		.sib_sid = htobe64((uint64_t)RDMA_PS_IB << 16 | port),
		.sib_sid_mask = ~0ULL,
		.sib_scope_id = 7,
	};
	gid(&a.sib_addr, seed);
	memcpy(p, &a, sizeof a);
}

/* The commands are those of kernel id 0. */
static void connection_manager(void)
{
	static const unsigned flags[6] = {
		IB_PATH_GMP | IB_PATH_PRIMARY, IB_PATH_PRIMARY | IB_PATH_OUTBOUND, IB_PATH_PRIMARY | IB_PATH_INBOUND,
		IB_PATH_GMP | IB_PATH_ALTERNATE, IB_PATH_ALTERNATE | IB_PATH_OUTBOUND,
		IB_PATH_ALTERNATE | IB_PATH_INBOUND_REVERSE,
	};
	struct { struct rdma_ucm_query_path_resp head; struct ib_path_rec_data data[6]; } paths = { .head.num_paths = 6 };
	for (int i = 0; i < 6; i++) {
		struct ibv_path_record p = path(i);
		paths.data[i].flags = flags[i];
		memcpy(paths.data[i].path_rec, &p, sizeof p);
	}
	dump("cm-paths", &paths, sizeof paths);

	struct ibv_path_data set = {
		.flags = IBV_PATH_FLAG_GMP | IBV_PATH_FLAG_PRIMARY | IBV_PATH_FLAG_BIDIRECTIONAL,
		.path = path(3),
	};
	dump("cm-set-path", &set, sizeof set);

	struct rdma_ucm_bind bind = { .addr_size = sizeof(struct sockaddr_ib) };
	native_address(&bind.addr, 1, 100);
	dump("cm-bind", &bind, sizeof bind);

	struct rdma_ucm_resolve_addr resolve = {
		.timeout_ms = 5000, .src_size = sizeof(struct sockaddr_ib), .dst_size = sizeof(struct sockaddr_ib),
	};
	native_address(&resolve.src_addr, 1, 100);
	native_address(&resolve.dst_addr, 2, 200);
	dump("cm-resolve", &resolve, sizeof resolve);

	struct rdma_ucm_query_addr_resp addrs = { .src_size = resolve.src_size, .dst_size = resolve.dst_size };
	native_address(&addrs.src_addr, 1, 100);
	native_address(&addrs.dst_addr, 2, 200);
	dump("cm-addrs", &addrs, sizeof addrs);

	struct rdma_ucm_connect connect = {
		.conn_param = {
			.qp_num = 0x123456, .private_data_len = 92, .srq = 1, .responder_resources = 3,
			.initiator_depth = 5, .retry_count = 6, .rnr_retry_count = 7, .valid = 1,
		},
	};
	memset(connect.conn_param.private_data, 0x5a, 92);
	dump("cm-connect", &connect, sizeof connect);

	struct rdma_ucm_connect sidr = { .conn_param = { .qkey = 0x01234567, .private_data_len = 216, .valid = 1 } };
	memset(sidr.conn_param.private_data, 0x5a, 216);
	dump("cm-sidr", &sidr, sizeof sidr);
}

int main(void)
{
	subnet_administration();
	connection_manager();
	return 0;
}
