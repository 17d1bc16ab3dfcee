/* A verbs program with RU queue pairs, which the tests in tests/uet drive.
 *
 *     ru-driver ip|udp PEER_GID
 *
 * It answers each line of stdin with one line. Numbers are decimal and bytes are hexadecimal.
 * Its job is that of UET_JOB_FD, or else a new one with the id 1.
 */
#include <arpa/inet.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "../support/job.h"

enum { JOB_ID = 1, SOURCE_ID = 16, QUEUE_DEPTH = 512 };

static struct ibv_context *context;
static struct ibv_job *job;
static int gid_index;
static union ibv_gid peer_gid;
static struct endpoint endpoints[8];

static char *next_word(void)
{
	return MUST(strtok(NULL, " \n"));
}

static uint64_t next_number(void)
{
	return strtoull(next_word(), NULL, 10);
}

static struct ibv_sge next_range(const struct endpoint *endpoint)
{
	size_t offset = next_number(), length = next_number();
	CHECK(offset + length <= endpoint->buffer.length);
	return buffer_sge(&endpoint->buffer, offset, length);
}

/* QPN MTU ORDERED: makes a PD with 1 MiB of memory, one CQ and the queue pair. */
static void open_qp(struct endpoint *endpoint)
{
	static struct ibv_qp_semantics ordered = {
		.comp_mask = IBV_QP_SEMANTICS_MASK_MSG_ORDER,
		.msg_order = IBV_ORDER_SAS,
	};
	struct options *options = &endpoint->options;
	*options = default_options(IBV_QPT_RU);
	options->api = BUILDERS;
	options->more_send_ops = IBV_QP_EX_WITH_SEND_WITH_IMM64 |
				 IBV_QP_EX_WITH_RDMA_WRITE64_WITH_IMM64;
	options->gid_index = gid_index;
	options->cap.max_send_wr = options->cap.max_recv_wr = QUEUE_DEPTH;
	options->src_id = SOURCE_ID;
	options->qpn = next_number();
	options->attr.path_mtu = IBV_MTU_256 + __builtin_ctz(next_number() / 256);
	options->semantics = next_number() ? &ordered : NULL;

	struct ibv_cq_init_attr_ex cq_attr = {
		.cqe = 4 * QUEUE_DEPTH,
		.wc_flags = IBV_WC_EX_WITH_BYTE_LEN | IBV_WC_EX_WITH_IMM64 | IBV_WC_EX_WITH_SRC_ID |
			    IBV_WC_EX_WITH_JOB_ID,
	};
	endpoint->pd = MUST(ibv_alloc_pd(context));
	endpoint->buffer = buffer_new(endpoint->pd, MIB, IBV_ACCESS_LOCAL_WRITE);
	endpoint->job_key = MUST(ibv_create_jkey(endpoint->pd, job));
	endpoint->send_cq = ibv_cq_ex_to_cq(MUST(ibv_create_cq_ex(context, &cq_attr)));
	endpoint->recv_cq = endpoint->send_cq;
	struct ibv_qp_init_attr_ex attr = qp_init_attr(endpoint);
	endpoint->qp = MUST(ibv_create_qp_ex(context, &attr));
}

static void destroy_qp(struct endpoint *endpoint)
{
	CHECK_OK(ibv_destroy_qp(endpoint->qp));
}

/* RKEY: gives peers all the memory, as a zero-based region. */
static void register_region(struct endpoint *endpoint)
{
	struct ibv_mr_init_attr attr = region_attr(endpoint->buffer.data, endpoint->buffer.length);
	attr.comp_mask |= IBV_REG_MR_MASK_RKEY;
	attr.access |= IBV_ACCESS_REMOTE_ATOMIC | IBV_ACCESS_ZERO_BASED;
	attr.rkey = next_number();
	MUST(ibv_reg_mr_ex(endpoint->pd, &attr));
}

/* OFFSET LENGTH BYTES */
static void store(struct endpoint *endpoint)
{
	struct ibv_sge range = next_range(endpoint);
	uint8_t *data = (uint8_t *)(uintptr_t)range.addr;
	const char *digits = next_word();
	CHECK_EQ(strlen(digits), 2 * range.length);
	for (size_t i = 0; i < range.length; i++)
		data[i] = strtoul((char[]){ digits[2 * i], digits[2 * i + 1], 0 }, NULL, 16);
}

/* OFFSET LENGTH: answers with the bytes. */
static void load(struct endpoint *endpoint)
{
	struct ibv_sge range = next_range(endpoint);
	const uint8_t *data = (uint8_t *)(uintptr_t)range.addr;
	for (size_t i = 0; i < range.length; i++)
		printf("%02x", data[i]);
}

/* WR_ID OFFSET LENGTH */
static void post_receive(struct endpoint *endpoint)
{
	struct ibv_recv_wr wr = { .wr_id = next_number(), .num_sge = 1 }, *bad;
	struct ibv_sge sge = next_range(endpoint);
	wr.sg_list = &sge;
	CHECK_OK(ibv_post_recv(endpoint->qp, &wr, &bad));
}

/* PEER_QPN WR_ID OFFSET LENGTH send|write|read RKEY ADDRESS IMMEDIATE, which is 0 for none */
static void post_request(struct endpoint *endpoint)
{
	struct ibv_ah_attr_ex path = { path_to(endpoint, peer_gid), next_number() };
	struct ibv_ah *ah = MUST(ibv_create_ah_ex(endpoint->pd, &path));
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(endpoint->qp);

	ibv_wr_start(qp);
	qp->wr_id = next_number();
	qp->wr_flags = IBV_SEND_SIGNALED;
	struct ibv_sge sge = next_range(endpoint);
	const char *operation = next_word();
	uint64_t rkey = next_number(), address = next_number(), immediate = next_number();
	if (strcmp(operation, "read") == 0)
		ibv_wr_rdma_read64(qp, rkey, address);
	else if (strcmp(operation, "write") == 0 && immediate)
		ibv_wr_rdma_write64_imm64(qp, rkey, address, htobe64(immediate));
	else if (strcmp(operation, "write") == 0)
		ibv_wr_rdma_write64(qp, rkey, address);
	else if (immediate)
		ibv_wr_send_imm64(qp, htobe64(immediate));
	else
		ibv_wr_send(qp);
	ibv_wr_set_sge(qp, sge.lkey, sge.addr, sge.length);
	ibv_wr_set_ru_addr(qp, ibv_ah_to_ah_ex(ah), 0);
	ibv_wr_set_job_key(qp, endpoint->job_key->jkey);
	CHECK_OK(ibv_wr_complete(qp));
}

/* Answers with nothing, or WR_ID STATUS. An arrival adds OPCODE LENGTH IMMEDIATE SOURCE JOB. */
static void poll_once(struct endpoint *endpoint)
{
	struct ibv_cq_ex *cq = (struct ibv_cq_ex *)endpoint->send_cq;
	int error = ibv_start_poll(cq, &(struct ibv_poll_cq_attr){ 0 });
	if (error == ENOENT)
		return;
	CHECK_OK(error);
	printf("%" PRIu64 " %d", cq->wr_id, cq->status);
	if (cq->status == IBV_WC_SUCCESS && ibv_wc_read_opcode(cq) & IBV_WC_RECV) {
		bool has_immediate = ibv_wc_read_wc_flags(cq) & IBV_WC_WITH_IMM;
		printf(" %d %u %" PRIu64 " %u %u", ibv_wc_read_opcode(cq), ibv_wc_read_byte_len(cq),
		       has_immediate ? be64toh(ibv_wc_read_imm64_data(cq)) : 0,
		       ibv_wc_read_src_id(cq), ibv_wc_read_job_id(cq));
	}
	ibv_end_poll(cq);
}

/* A line has the command's name, an index into `endpoints`, and the command's arguments. */
static void execute(char *line)
{
	static const struct {
		const char *name;
		void (*run)(struct endpoint *endpoint);
	} commands[] = {
		{ "open", open_qp },
		{ "destroy", destroy_qp },
		{ "register", register_region },
		{ "store", store },
		{ "load", load },
		{ "receive", post_receive },
		{ "post", post_request },
		{ "poll", poll_once },
	};
	const char *name = MUST(strtok(line, " \n"));
	size_t index = next_number();
	CHECK(index < COUNT(endpoints));
	FOR_EACH(command, commands) {
		if (strcmp(command->name, name) == 0) {
			command->run(&endpoints[index]);
			return;
		}
	}
	FAIL("there is no command %s", name);
}

static int find_gid(uint32_t type)
{
	for (int index = 0;; index++) {
		struct ibv_gid_entry entry;
		CHECK_OK(ibv_query_gid_ex(context, PORT, index, &entry, 0));
		if (entry.gid_type == type)
			return index;
	}
}

int main(int argc, char **argv)
{
	CHECK_EQ(argc, 3);
	context = device_open(0);
	gid_index = find_gid(strcmp(argv[1], "udp") ? IBV_GID_TYPE_UET_IP : IBV_GID_TYPE_UET_UDP);
	CHECK_EQ(inet_pton(AF_INET6, argv[2], &peer_gid), 1);
	const char *job_fd = getenv("UET_JOB_FD");
	if (job_fd)
		CHECK_OK(ibv_import_job(context, atoi(job_fd), &job));
	else
		job = MUST(job_alloc(context, JOB_ID));

	char *line = NULL;
	for (size_t size = 0; getline(&line, &size, stdin) > 0;) {
		execute(line);
		putchar('\n');
		CHECK_OK(fflush(stdout));
	}
	free(line);
	return 0;
}
