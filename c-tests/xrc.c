/* XRC in one process: its objects, and the SRQ that a request names. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

#include "support/outside.h"
#include "support/stress.h"

#define XRC IBV_QPT_XRC_SEND

enum { LENGTH = 100, SLOT_BIT = 1 << 22 };

static uint32_t number_of_srq(struct ibv_srq *srq)
{
	uint32_t number;
	CHECK_OK(ibv_get_srq_num(srq, &number));
	return number;
}

/* Another SRQ beside the endpoint's, with a PD, a CQ and a buffer of its own. */
static struct endpoint *other_srq(const struct endpoint *beside, struct ibv_xrcd *xrcd)
{
	struct endpoint *other = shared_new(sizeof(*other));
	*other = *beside;
	other->xrcd = xrcd;
	other->pd = MUST(ibv_alloc_pd(other->context));
	other->recv_cq = MUST(ibv_create_cq(other->context, 64, NULL, NULL, 0));
	other->buffer = buffer_new(other->pd, beside->buffer.length, FULL_ACCESS);
	struct ibv_srq_init_attr_ex attr = xrc_srq_attr(other);
	other->srq = MUST(ibv_create_srq_ex(other->context, &attr));
	return other;
}

TEST(every_operation_and_length)
{
	static const size_t lengths[] = { 0, 1, 256, KIB, KIB + 1, 40 * KIB, 3 * MIB };
	FOR_EACH(api, APIS) {
		struct options options = default_options(XRC);
		options.api = *api;
		options.buffer_size = 4 * MIB;
		struct pair pair = pair_open(&options);
		CHECK(device_attr(pair.a->context).orig_attr.device_cap_flags & IBV_DEVICE_XRC);
		FOR_EACH(opcode, DATA_OPCODES) {
			FOR_EACH(length, lengths) {
				note("%s of %zu bytes", opcode_name(*opcode), *length);
				transfer(pair, *opcode, *length);
			}
		}
		transfer_with((struct pair){ pair.b, pair.a }, IBV_WR_SEND, 8, IBV_SEND_INLINE);
		EXPECT_EVENT(pair.b->context, IBV_EVENT_COMM_EST);
		EXPECT_NO_EVENT(pair.b->context);
		pair_close(pair);
	}
}

/* For a capture. */
TEST(one_of_each_packet)
{
	struct pair pair = pair_of(XRC);
	printf("target: 0x%06x 0x%016lx 0x%08lx \n", pair.a->peer.srqn, pair.a->peer.buffer,
	       pair.a->peer.rkey);
	FOR_EACH(opcode, DATA_OPCODES) {
		transfer(pair, *opcode, 5);
		transfer(pair, *opcode, 2 * KIB + 1);
	}
	struct request request = request_new(pair.a, IBV_WR_ATOMIC_CMP_AND_SWP, 8);
	*(uint64_t *)pair.b->buffer.data = request.compare_add = 7;
	request.swap = 9;
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	request.opcode = IBV_WR_ATOMIC_FETCH_AND_ADD;
	request.compare_add = 2;
	COMPLETE(pair.a, &request, IBV_WC_SUCCESS);
	CHECK_EQ(*(uint64_t *)pair.b->buffer.data, 11);
}

TEST(one_batch_for_several_srqs)
{
	enum { SRQS = 3, REQUESTS = 30 };
	struct pair pair = pair_of(XRC);
	struct endpoint *targets[SRQS] = { pair.b, other_srq(pair.b, pair.b->xrcd),
					   other_srq(pair.b, pair.b->xrcd) };
	struct request requests[REQUESTS];
	struct ibv_send_wr wrs[REQUESTS], *bad;
	for (int i = 0; i < REQUESTS; i++) {
		struct endpoint *target = targets[i / 2 % SRQS];
		post_recv_at(target, i, i * 2 * KIB, 2 * KIB);
		fill_pattern(pair.a->buffer.data + i * 2 * KIB, 2 * KIB, i);
		requests[i] = request_new(pair.a, IBV_WR_SEND, 0);
		requests[i].wr_id = i;
		requests[i].sge[requests[i].num_sge++] =
			buffer_sge(&pair.a->buffer, i * 2 * KIB, 2 * KIB);
		requests[i].srqn = number_of_srq(target->srq);
		wrs[i] = to_send_wr(pair.a, &requests[i]);
		wrs[i].next = i + 1 < REQUESTS ? &wrs[i + 1] : NULL;
	}
	CHECK_OK(ibv_post_send(pair.a->qp, wrs, &bad));
	for (int i = 0; i < REQUESTS; i++) {
		struct endpoint *target = targets[i / 2 % SRQS];
		CHECK_EQ(EXPECT_OK(pair.a->send_cq).wr_id, i);
		CHECK_EQ(EXPECT_OK(target->recv_cq).wr_id, i);
		CHECK_PATTERN(target->buffer.data + i * 2 * KIB, 2 * KIB, i);
	}
}

TEST(a_local_operation_between_two_srqs)
{
	struct pair pair = pair_of(XRC);
	struct endpoint *other = other_srq(pair.b, pair.b->xrcd);
	struct ibv_mw *window = MUST(ibv_alloc_mw(pair.a->pd, IBV_MW_TYPE_1));
	struct ibv_mw_bind bind = {
		.bind_info = { pair.a->buffer.mr, (uintptr_t)pair.a->buffer.data, 8, REMOTE_ACCESS },
	};
	post_recv(pair.b);
	post_new(pair.a, IBV_WR_SEND, LENGTH);
	CHECK_OK(ibv_bind_mw(pair.a->qp, window, &bind));
	pair.a->peer = endpoint_address(other);
	post_new(pair.a, IBV_WR_RDMA_WRITE, LENGTH);
	EXPECT_OK(pair.a->send_cq);
	EXPECT_OK(pair.a->send_cq);

	struct request request = request_new(pair.b, IBV_WR_RDMA_READ, 8);
	request.rkey = window->rkey;
	COMPLETE(pair.b, &request, IBV_WC_SUCCESS);
}

static void check_failed(struct endpoint *target, enum ibv_event_type event)
{
	EXPECT_EVENT(target->context, IBV_EVENT_COMM_EST);
	CHECK(EXPECT_EVENT(target->context, event).element.qp == target->recv_qp);
	EXPECT_EVENT(target->context, IBV_EVENT_QP_LAST_WQE_REACHED);
	CHECK_EQ(query_qp(target->recv_qp).qp_state, IBV_QPS_ERR);
}

TEST(keys_are_of_the_pd_of_the_srq)
{
	use_setting("LOG", "off");
	struct pair pair = pair_of(XRC);
	struct endpoint *other = other_srq(pair.b, pair.b->xrcd);
	pair.a->peer = endpoint_address(other);
	transfer((struct pair){ pair.a, other }, IBV_WR_RDMA_WRITE, LENGTH);
	pair.a->peer.srqn = number_of_srq(pair.b->srq);
	COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_REM_ACCESS_ERR);
	check_failed(pair.b, IBV_EVENT_QP_ACCESS_ERR);
}

TEST(an_srq_of_another_domain_is_refused)
{
	use_setting("LOG", "off");
	FOR_EACH(opcode, DATA_OPCODES) {
		note("%s", opcode_name(*opcode));
		struct pair pair = pair_of(XRC);
		struct endpoint *other =
			other_srq(pair.b, MUST(try_open_xrcd(pair.b->context, -1, O_CREAT)));
		pair.a->peer = endpoint_address(other);
		fill_pattern(pair.a->buffer.data, 8 * KIB, 1);
		post_recv(other);
		COMPLETE_NEW(pair.a, *opcode, 8 * KIB, IBV_WC_REM_INV_RD_REQ_ERR);
		check_failed(pair.b, IBV_EVENT_QP_ACCESS_ERR);
		CHECK_STATE(pair.a, IBV_QPS_ERR);
		EXPECT_NOTHING(other->recv_cq);
		CHECK_BLANK(other->buffer.data, 8 * KIB);
	}
}

TEST(so_is_one_that_does_not_exist)
{
	record_messages();
	for (int way = 0; way < 3; way++) {
		note("way %d", way);
		struct pair pair = pair_of(XRC);
		transfer(pair, IBV_WR_SEND, LENGTH);
		if (way == 0)
			CHECK_OK(ibv_destroy_srq(pair.b->srq));
		/* With this bit, it would be another process's. */
		pair.a->peer.srqn ^= way == 1 ? 0x1000 : way == 2 ? SLOT_BIT : 0;
		COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_REM_INV_RD_REQ_ERR);
		check_failed(pair.b, IBV_EVENT_QP_ACCESS_ERR);
		if (way == 0) {
			EXPECT_MESSAGE("QP %#x refuses *: its XRC domain has no SRQ %#x",
				       pair.b->recv_qp->qp_num, pair.a->peer.srqn);
			EXPECT_MESSAGE("REM_INV_RD_REQ_ERR: * has no SRQ %#x", pair.a->peer.srqn);
		}
	}
}

TEST(a_receive_that_is_too_short)
{
	use_setting("LOG", "off");
	struct pair pair = pair_of(XRC);
	post_recv_at(pair.b, 1, 0, LENGTH - 1);
	post_recv_at(pair.b, 2, 0, LENGTH);
	COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_REM_INV_REQ_ERR);
	CHECK_EQ(EXPECT(pair.b->recv_cq, IBV_WC_LOC_LEN_ERR).qp_num, pair.b->recv_qp->qp_num);
	CHECK_EQ(query_qp(pair.b->recv_qp).qp_state, IBV_QPS_ERR);

	/* The SRQ serves other connections. */
	COMPLETE_NEW(pair_sibling(pair).a, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 2);
}

TEST(an_empty_srq_and_its_limit)
{
	struct pair pair = pair_of(XRC);
	post_new(pair.a, IBV_WR_SEND, LENGTH);
	EXPECT_NOTHING(pair.a->send_cq);
	EXPECT_EVENT(pair.b->context, IBV_EVENT_COMM_EST);
	CHECK_OK(ibv_modify_srq(pair.b->srq, &(struct ibv_srq_attr){ .srq_limit = 1 },
				IBV_SRQ_LIMIT));
	post_recv(pair.b);
	EXPECT_OK(pair.a->send_cq);
	CHECK(EXPECT_EVENT(pair.b->context, IBV_EVENT_SRQ_LIMIT_REACHED).element.srq ==
	      pair.b->srq);
}

TEST(attributes_take_effect_and_a_reset_ends_them)
{
	use_setting("LOG", "off");
	struct pair pair = pair_of(XRC);
	for (int round = 0; round < 3; round++) {
		transfer(pair, IBV_WR_RDMA_WRITE, 3 * KIB);
		struct ibv_qp_attr attr = query_qp(pair.b->recv_qp);
		CHECK_EQ(attr.qp_state, IBV_QPS_RTR);
		CHECK_EQ(attr.rq_psn, (pair.b->options.attr.rq_psn + 3) & 0xffffff);
		CHECK_EQ(attr.rq_psn, query_qp(pair.a->qp).sq_psn);
		CHECK_EQ(attr.dest_qp_num, pair.a->qp->qp_num);
		CHECK_EQ(attr.max_dest_rd_atomic, 16);

		attr = (struct ibv_qp_attr){ .qp_state = IBV_QPS_RTS };
		int mask = IBV_QP_STATE | IBV_QP_SQ_PSN | IBV_QP_ACCESS_FLAGS;
		CHECK_EQ(ibv_modify_qp(pair.b->recv_qp, &attr, mask), EINVAL);
		CHECK_OK(ibv_modify_qp(pair.b->recv_qp, &attr, mask | IBV_QP_TIMEOUT));
		transfer(pair, IBV_WR_SEND, LENGTH);
		COMPLETE_NEW(pair.a, IBV_WR_RDMA_WRITE, LENGTH, IBV_WC_REM_INV_REQ_ERR);
		check_failed(pair.b, IBV_EVENT_QP_REQ_ERR);

		CHECK_OK(set_state(pair.a->qp, IBV_QPS_RESET));
		CHECK_OK(set_state(pair.b->recv_qp, IBV_QPS_RESET));
		pair.a->options.attr.sq_psn = pair.b->options.attr.rq_psn = 1000 * round;
		connect_recv_qp(pair.b, pair.b->recv_qp);
		advance_to(pair.a, IBV_QPS_RTS);
	}
}

TEST(completions_go_with_their_srq)
{
	struct pair pair = pair_of(XRC);
	struct ibv_srq_init_attr_ex attr = xrc_srq_attr(pair.b);
	struct ibv_srq *srqs[] = { pair.b->srq, MUST(ibv_create_srq_ex(pair.b->context, &attr)) };
	for (int i = 0; i < 2; i++) {
		pair.b->srq = srqs[i];
		pair.a->peer.srqn = number_of_srq(srqs[i]);
		post_recv_at(pair.b, i, 0, LENGTH);
		COMPLETE_NEW(pair.a, IBV_WR_SEND, LENGTH, IBV_WC_SUCCESS);
	}
	CHECK_OK(ibv_destroy_qp(pair.b->recv_qp));
	CHECK_OK(ibv_destroy_srq(srqs[0]));
	CHECK_EQ(EXPECT_OK(pair.b->recv_cq).wr_id, 1);
	EXPECT_NOTHING(pair.b->recv_cq);
}

TEST(what_each_half_lacks)
{
	use_setting("LOG", "off");
	struct options options = default_options(XRC);
	options.api = BUILDERS;
	struct pair pair = pair_open(&options);
	struct endpoint *end = pair.a;
	struct request request = request_new(end, IBV_WR_SEND, 0);
	struct ibv_send_wr send = to_send_wr(end, &request), *bad_send;
	struct ibv_recv_wr receive = { 0 }, *bad_receive;
	CHECK_EQ(ibv_post_recv(end->qp, &receive, &bad_receive), EINVAL);
	CHECK_EQ(ibv_post_recv(end->recv_qp, &receive, &bad_receive), EINVAL);
	struct ibv_qp_attr ready = transition_attr(end, IBV_QPS_RTS);
	CHECK_OK(ibv_modify_qp(end->recv_qp, &ready, RC_RTS_MASK));
	CHECK_EQ(ibv_post_send(end->recv_qp, &send, &bad_send), EINVAL);
	CHECK_EQ(query_qp(end->qp).cap.max_recv_wr, 0);

	struct ibv_qp_ex *builder = MUST(ibv_qp_to_qp_ex(end->qp));
	ibv_wr_start(builder);
	ibv_wr_send(builder);
	CHECK_EQ(ibv_wr_complete(builder), EINVAL);

	CHECK_BAD_QP(end, qp_type, IBV_QPT_RC, EINVAL);
	end->options.api = POST_SEND;
	CHECK_BAD_QP(end, qp_type, IBV_QPT_XRC_RECV, EINVAL);
	struct ibv_srq_init_attr_ex attr = xrc_srq_attr(end);
	attr.comp_mask &= ~IBV_SRQ_INIT_ATTR_CQ;
	CHECK_REFUSED(ibv_create_srq_ex(end->context, &attr), EINVAL);
	attr.srq_type = IBV_SRQT_BASIC;
	uint32_t number;
	CHECK_EQ(ibv_get_srq_num(MUST(ibv_create_srq_ex(end->context, &attr)), &number),
		 EOPNOTSUPP);
}

TEST(objects_in_use)
{
	struct pair pair = pair_of(XRC);
	struct endpoint *end = pair.b;
	transfer(pair, IBV_WR_SEND, LENGTH);
	record_messages();
	CHECK_EQ(ibv_close_xrcd(end->xrcd), EBUSY);
	EXPECT_MESSAGE("2 other objects still use the XRC domain*QP %#x, SRQ",
		       end->recv_qp->qp_num);
	CHECK_EQ(ibv_destroy_cq(end->recv_cq), EBUSY);
	EXPECT_MESSAGE("another object still uses the CQ; destroy it first: SRQ");
	pair_close(pair);
}

TEST(a_domain_lasts_while_its_file_has_it_open)
{
	use_setting("LOG", "off");
	struct ibv_context *context = device_open(0), *second = device_open(0);
	int fd = memfd_create("domain", 0);
	CHECK_REFUSED(try_open_xrcd(context, fd, 0), EAGAIN);
	struct ibv_xrcd *first = MUST(try_open_xrcd(context, fd, O_CREAT | O_EXCL));
	CHECK_REFUSED(try_open_xrcd(second, fd, O_CREAT | O_EXCL), EINVAL);
	MUST(try_open_xrcd(second, dup(fd), 0));
	CHECK_OK(ibv_close_xrcd(first));
	CHECK_OK(ibv_close_xrcd(MUST(try_open_xrcd(context, fd, 0))));
	CHECK_OK(ibv_close_device(second));
	CHECK_REFUSED(try_open_xrcd(context, fd, 0), EAGAIN);

	CHECK_REFUSED(try_open_xrcd(context, 999, O_CREAT), EBADF);
	CHECK_REFUSED(try_open_xrcd(context, -2, O_CREAT), EBADF);
	CHECK_REFUSED(ibv_open_xrcd(context, &(struct ibv_xrcd_init_attr){ .fd = -1 }), EINVAL);
}

TEST(the_locks_on_its_file_are_the_programs)
{
	char path[64];
	int fd = memfd_create("domain", 0);
	snprintf(path, sizeof(path), "/proc/self/fd/%d", fd);
	int other = open(path, O_RDWR);
	struct ibv_context *context = device_open(0);
	struct flock lock = { .l_type = F_WRLCK };
	CHECK_OK(fcntl(fd, F_SETLK, &lock) || flock(fd, LOCK_EX));
	CHECK_OK(ibv_close_xrcd(MUST(try_open_xrcd(context, fd, O_CREAT))));
	CHECK_OK(fcntl(other, F_OFD_GETLK, &lock));
	CHECK_EQ(lock.l_type, F_WRLCK);

	MUST(try_open_xrcd(context, fd, O_CREAT));
	CHECK_OK(close(fd));
	CHECK_OK(flock(other, LOCK_EX | LOCK_NB));
}

TEST(as_many_receive_qps_as_the_limit)
{
	enum { MOST = 16384 };
	static struct ibv_qp *qps[MOST];
	use_setting("LOG", "off");
	struct pair pair = pair_of(XRC);
	int before = open_descriptors();
	for (int i = 2; i < MOST; i++)
		qps[i] = MUST(try_create_recv_qp(pair.b->xrcd));
	CHECK_REFUSED(try_create_recv_qp(pair.b->xrcd), ENOMEM);
	CHECK_EQ(open_descriptors(), before);
	transfer(pair, IBV_WR_SEND, LENGTH);

	uint32_t number = qps[77]->qp_num;
	CHECK_OK(ibv_destroy_qp(qps[77]) || ibv_destroy_qp(qps[78]));
	pair = pair_sibling(pair);
	CHECK(pair.a->recv_qp->qp_num != number && pair.b->recv_qp->qp_num != number);
	transfer(pair, IBV_WR_SEND, LENGTH);
}

TEST(a_receive_qp_can_be_changed_with_no_descriptor_to_spare)
{
	struct pair pair = pair_of(XRC);
	CHECK_OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){ 0, 0 }));
	CHECK_OK(set_state(pair.b->recv_qp, IBV_QPS_ERR));
	CHECK_OK(set_state(pair.b->recv_qp, IBV_QPS_RESET));
	CHECK_EQ(query_qp(pair.b->recv_qp).qp_state, IBV_QPS_RESET);
}

static bool has_in_name(int fd, const char *part)
{
	char name[128];
	socklen_t length = sizeof(name);
	return getsockname(fd, (struct sockaddr *)name, &length) == 0 &&
	       length > sizeof(sa_family_t) && memmem(name, length, part, strlen(part));
}

/* If it `frees_slot`, the next device gets that while the claims of XRC are still open. */
static void close_sockets_and_reopen(int channel, int frees_slot)
{
	(void)channel;
	struct options options = default_options(XRC);
	options.xrcd_fd = memfd_create("domain", 0);
	struct endpoint *end = pair_open(&options).b;
	for (int fd = options.xrcd_fd; fd < 100; fd++) {
		if (has_in_name(fd, frees_slot ? "" : "/version/") && !has_in_name(fd, "/xrc/"))
			close(fd);
	}
	EXPECT_EVENT(end->context, IBV_EVENT_DEVICE_FATAL);
	CHECK(EXPECT_EVENT(end->context, IBV_EVENT_QP_LAST_WQE_REACHED).element.qp == end->recv_qp);
	transfer(pair_open(&options), IBV_WR_SEND, LENGTH);
}

TEST(a_device_that_has_failed_can_be_opened_again)
{
	use_setting("LOG", "off");
	for (int frees_slot = 0; frees_slot < 2; frees_slot++)
		child_join(child_start(close_sockets_and_reopen, frees_slot));
}
